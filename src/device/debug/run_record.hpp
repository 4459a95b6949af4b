#pragma once

// What all the processes of one `verbena run` have done. The command makes a file with this in it,
// and each process that uses the device maps that file. So the counts survive a kill.

#include <fcntl.h>
#include <sys/mman.h>
#include <sys/stat.h>

#include <array>
#include <atomic>
#include <cstdint>
#include <cstdlib>

#include "base/unique_fd.hpp"
#include "device/debug/fault_spec.hpp"

namespace verbena::device {

struct RunRecord {
  static constexpr const char* kVariable = "VERBENA_RUN_RECORD";

  // Maps the one that the environment names, for good. Null if there is none, or its run has ended.
  static RunRecord* map() {
    const char* path = secure_getenv(kVariable);
    if (path == nullptr) return nullptr;
    const UniqueFd file(open(path, O_RDWR | O_CLOEXEC | O_NOFOLLOW));
    struct stat status{};
    if (!file || fstat(file.get(), &status) != 0 || status.st_size != sizeof(RunRecord)) {
      return nullptr;
    }
    void* at = mmap(nullptr, sizeof(RunRecord), PROT_READ | PROT_WRITE, MAP_SHARED, file.get(), 0);
    return at != MAP_FAILED ? static_cast<RunRecord*>(at) : nullptr;
  }

  // For the device: the same, but once in each process, which it then counts.
  static RunRecord* of_this_process();

  std::atomic<std::uint64_t> processes;
  std::atomic<std::uint64_t> queue_pairs;
  std::atomic<std::uint64_t> operations;  // Requests of send queues that have succeeded.
  std::atomic<std::uint64_t> bytes;
  std::atomic<std::uint64_t> dropped_packets;
  std::atomic<bool> reports_faults;  // Or else each process reports on its own.
  std::array<std::atomic<bool>, faults::kMaxFaults> has_fired;
};

}  // namespace verbena::device
