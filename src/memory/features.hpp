#pragma once

#include <string>

namespace verbena::memory {

// What this kernel allows this process, found by trying.
struct Features {
  bool userfaultfd = false;    // At least for faults in user mode.
  bool kernel_faults = false;  // Also for faults inside system calls and KVM.
  bool asynchronous_protection = false;
  bool synchronous_protection = false;
  bool page_moves = false;             // Postcopy can keep huge pages.
  std::string vector_instructions;     // "AVX-512", "AVX2", "NEON" or "portable".
  std::string transparent_huge_pages;  // "always", "madvise" or "never".
};

Features probe_features();

}  // namespace verbena::memory
