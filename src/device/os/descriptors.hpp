#pragma once

// The device's file descriptors, and a reserve of them for the links that it has promised.
//
// Links are made long after the calls that could report a shortage. So those calls make a
// reservation, and the reserve holds that many descriptors open, to close one when it is needed.

#include <cerrno>
#include <cstddef>
#include <cstdint>
#include <functional>

#include "device/os/fork.hpp"

namespace verbena::device {

// All eventfds have the same inode, so an open file is known as ours by its F_SETSIG. That has no
// effect without O_ASYNC, and no program asks for this signal, which glibc keeps for itself.
inline constexpr int kOwnershipMark = 32;

// A descriptor that a child does not share, so that it never keeps a dead parent's links open.
// If the program closes it and uses the number for something else, that is left alone.
class PrivateFd {
 public:
  enum class InChild { kClose, kRenewCounter };

  PrivateFd() = default;
  // Calls `open` with forks held off. If that fails, the result is empty and errno says why.
  explicit PrivateFd(const std::function<int()>& open, InChild in_child = InChild::kClose);
  // The same, but at the process's limit it takes the place of a reserved descriptor, unless
  // `most_missing` of those are missing already. The caller soon closes it, or ends a reservation.
  static PrivateFd using_reserve(const std::function<int()>& open,
                                 std::size_t most_missing = SIZE_MAX);
  PrivateFd(PrivateFd&& other) noexcept { *this = std::move(other); }
  PrivateFd& operator=(PrivateFd&& other) noexcept;
  ~PrivateFd() { reset(); }

  [[nodiscard]] int get() const { return fd_; }
  explicit operator bool() const { return fd_ >= 0; }
  // For one whose number the program knows, and may have closed.
  [[nodiscard]] bool is_still_ours() const;
  void reset();

 private:
  int fd_ = -1;
  std::uint64_t serial_ = 0;
};

// Keeps some descriptors in the reserve for as long as it lives.
class DescriptorReservation {
 public:
  DescriptorReservation() = default;
  // Refuses if the process cannot have so many more.
  explicit DescriptorReservation(std::size_t count);
  // Takes the place of a descriptor that the caller is closing, and so does not refuse.
  static DescriptorReservation replacing_one();
  DescriptorReservation(DescriptorReservation&& other) noexcept { *this = std::move(other); }
  DescriptorReservation& operator=(DescriptorReservation&& other) noexcept;
  ~DescriptorReservation() { reset(); }

  explicit operator bool() const { return count_ != 0; }
  void reset();

 private:
  std::size_t count_ = 0;
  Origin origin_;
};

// Zero if the reserve is complete. Otherwise the error that keeps it from being, and a descriptor
// that came from the reserve without a reservation must be closed.
int reserve_shortage();

inline bool is_descriptor_shortage(int error) { return error == EMFILE || error == ENFILE; }

}  // namespace verbena::device
