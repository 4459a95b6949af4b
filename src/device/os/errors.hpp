#pragma once

#include <cerrno>
#include <string>
#include <string_view>

namespace verbena::device {

// Thrown by a call that cannot be carried out. The exported functions turn it into their own error
// convention, so it never leaves the library.
struct VerbsError {
  int error;
  std::string reason;
};

// The same for the data path, which returns it. An error of zero is none.
struct PostError {
  int error = 0;
  const char* reason = "";
};

[[noreturn, gnu::cold]] inline void refuse(int error, std::string_view reason) {
  throw VerbsError{error, std::string(reason)};
}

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
