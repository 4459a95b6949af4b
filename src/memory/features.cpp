#include "memory/features.hpp"

#include <linux/userfaultfd.h>

#include <fstream>

#include "memory/kernel.hpp"
#include "memory/userfault.hpp"
#include "memory/zero.hpp"

namespace verbena::memory {
namespace {

// The file lists the modes, with the current one in brackets.
std::string huge_page_mode() {
  std::ifstream file("/sys/kernel/mm/transparent_hugepage/enabled");
  for (std::string word; file >> word;) {
    if (word.starts_with('[')) return word.substr(1, word.size() - 2);
  }
  return "never";
}

}  // namespace

Features probe_features() {
  Features features{.vector_instructions = std::string(zero_detectors().front().name),
                    .transparent_huge_pages = huge_page_mode()};
  if (const Expected<Userfault> userfault = Userfault::open(0)) {
    const std::uint64_t available = userfault->available_features();
    features.userfaultfd = true;
    features.kernel_faults = userfault->sees_kernel_faults();
    features.asynchronous_protection = (available & UFFD_FEATURE_WP_ASYNC) != 0;
    features.page_moves = (available & UFFD_FEATURE_MOVE) != 0;
    features.synchronous_protection = (available & UFFD_FEATURE_PAGEFAULT_FLAG_WP) != 0;
  }
  return features;
}

}  // namespace verbena::memory
