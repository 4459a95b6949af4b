#pragma once

#include <cstddef>
#include <cstdint>
#include <span>
#include <tuple>

#include "base/unique_fd.hpp"
#include "errors/failure.hpp"

namespace verbena::memory {

// A userfaultfd. Closing it lifts its protection and wakes every thread that waits on it.
// Spans are whole pages.
class Userfault {
 public:
  // Takes faults in the kernel too where that is allowed, and otherwise those in user mode.
  static Expected<Userfault> open(std::uint64_t features);

  [[nodiscard]] int fd() const { return fd_.get(); }
  [[nodiscard]] bool sees_kernel_faults() const { return sees_kernel_faults_; }
  // Every feature that the kernel has, asked for or not.
  [[nodiscard]] std::uint64_t available_features() const { return available_features_; }

  // `modes` are UFFDIO_REGISTER_MODE_*.
  Expected<> watch(std::span<std::byte> pages, std::uint64_t modes) const;
  void unwatch(std::span<std::byte> pages) const;
  // These return zero or an errno value, which is EAGAIN while an event waits to be read.
  [[nodiscard]] int protect(std::span<std::byte> pages) const;
  [[nodiscard]] int unprotect(std::span<std::byte> pages) const;  // Also wakes.
  // Lets the threads that faulted there try again.
  void wake(std::span<std::byte> pages) const;

  // These fill missing pages, and wake. One that stops part of the way gives EAGAIN too.
  struct Filled {
    std::size_t bytes;
    int error;
  };
  [[nodiscard]] Filled copy(std::span<std::byte> pages, std::span<const std::byte> from) const;
  [[nodiscard]] Filled move(std::span<std::byte> pages, std::span<std::byte> from) const;
  [[nodiscard]] Filled zero(std::span<std::byte> pages) const;

  // Whether a thread is announcing a discard, or has yet to wake from having done so.
  [[nodiscard]] bool is_discard_pending() const;

  // Leaves the descriptor open for as long as the process lives.
  void keep_open() { std::ignore = fd_.release(); }

 private:
  Userfault() = default;
  [[nodiscard]] int set_protection(std::span<std::byte> pages, std::uint64_t mode) const;

  UniqueFd fd_;
  bool sees_kernel_faults_ = true;
  std::uint64_t available_features_ = 0;
};

}  // namespace verbena::memory
