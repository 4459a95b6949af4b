#pragma once

#include <cerrno>

namespace verbena::device {

// Thrown by a call that cannot be carried out. The exported functions turn it into their own error
// convention, so it never leaves the library.
struct Refusal {
  int error;
  const char* reason;
};

[[noreturn]] inline void refuse(int error, const char* reason) { throw Refusal{error, reason}; }

inline void require(bool condition, int error, const char* reason) {
  if (!condition) refuse(error, reason);
}

// Passes on the result of a system call, unless it failed.
template <class T>
T checked(T result, const char* reason) {
  if (result < 0) refuse(errno, reason);
  return result;
}

}  // namespace verbena::device
