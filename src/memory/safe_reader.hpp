#pragma once

#include <sys/uio.h>

#include <atomic>
#include <memory>
#include <mutex>
#include <span>

#include "base/unique_fd.hpp"
#include "memory/region.hpp"

namespace verbena::memory {

// Reads the source's regions. The workload may make any page unreadable at any moment, and the
// library installs no handler for the signal that touching it would raise. So the kernel does
// every copy, and a bad page is only an error. Any thread may call.
class SafeReader {
 public:
  static Expected<std::unique_ptr<SafeReader>> create();
  SafeReader(UniqueFd pipe_out, UniqueFd pipe_in)
      : pipe_out_(std::move(pipe_out)), pipe_in_(std::move(pipe_in)) {}

  // Reads a file at rest too, and pages that the workload itself may not read.
  Expected<> read(const Region& region, std::uint64_t offset, std::span<std::byte> to) const;

  // These give false at a page that the workload could not read.
  [[nodiscard]] bool copy(std::span<const std::byte> from, std::span<std::byte> to) const;
  // For many short pieces, which fill `to` exactly.
  [[nodiscard]] bool gather(std::span<iovec> from, std::span<std::byte> to) const;

 private:
  mutable std::atomic<bool> has_process_vm_ = true;  // Containers forbid it.
  mutable std::mutex mutex_;                         // Guards the pipe, which is left empty.
  const UniqueFd pipe_out_;
  const UniqueFd pipe_in_;
};

}  // namespace verbena::memory
