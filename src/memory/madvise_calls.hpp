#pragma once

#include <cstdint>
#include <optional>
#include <vector>

#include "verbena/error.hpp"

namespace verbena::memory {

// The calls of madvise in which this process's threads are blocked.
//
// userfaultfd reports MADV_DONTNEED and MADV_REMOVE alike, although shared memory keeps its data
// through the first. The caller stays blocked until its event is read, and /proc shows its advice.
class MadviseCalls {
 public:
  static Result<MadviseCalls> find();

  // Whether the call that announced this range removes the data. Nothing if no thread made it, as
  // with io_uring, or /proc hides it, as in a process that is not dumpable.
  [[nodiscard]] std::optional<bool> removes(std::uintptr_t start, std::uintptr_t end) const;

 private:
  struct Call {
    std::uintptr_t start;
    std::uintptr_t end;
    std::uint64_t advice;
  };
  std::vector<Call> calls_;
};

}  // namespace verbena::memory
