#pragma once

// How the processes that append to a trace, and `verbena run`, agree on its brackets. No event may
// follow the closing one, and a command's processes can outlive it.

#include <fcntl.h>
#include <unistd.h>

#include <cerrno>
#include <string>
#include <string_view>

#include "device/os/append_file.hpp"

namespace verbena::device::trace {

inline constexpr std::string_view kOpening = "[\n";
// Each event ends in a comma, so JSON needs one more.
inline constexpr std::string_view kClosing = R"({"ph":"M","name":"trace_end","pid":0,"args":{}}])"
                                             "\n";

// Bytes of the file that serve as locks: one for changing the brackets, and one that every writer
// shares until it closes the file.
enum class Lock : off_t { kBrackets, kWriters };

// False only if another holds it, since a file system may have no locks.
inline bool set_lock(int file, Lock which, short type, int command = F_OFD_SETLKW) {
  const struct flock range = {
      .l_type = type, .l_whence = SEEK_SET, .l_start = static_cast<off_t>(which), .l_len = 1};
  while (fcntl(file, command, &range) != 0) {
    if (errno != EINTR) return errno != EAGAIN;
  }
  return true;
}

// Makes the file, which is open to read and append, ready for events. If false, errno says why.
inline bool join_writers(int file) {
  set_lock(file, Lock::kBrackets, F_WRLCK);
  set_lock(file, Lock::kWriters, F_RDLCK);
  const off_t size = lseek(file, 0, SEEK_END);
  std::string tail(kClosing.size(), '\0');
  const off_t tail_start = size - std::ssize(tail);
  const bool is_closed = pread(file, tail.data(), tail.size(), tail_start) > 0 && tail == kClosing;
  const bool is_ready =
      size == 0 ? write_whole(file, kOpening) : !is_closed || ftruncate(file, tail_start) == 0;
  set_lock(file, Lock::kBrackets, F_UNLCK);
  return is_ready;
}

// The caller then closes the descriptor. If false, errno says why.
inline bool close_unless_in_use(int file) {
  const bool is_in_use = !set_lock(file, Lock::kBrackets, F_WRLCK, F_OFD_SETLK) ||
                         !set_lock(file, Lock::kWriters, F_WRLCK, F_OFD_SETLK);
  return is_in_use || write_whole(file, kClosing);
}

}  // namespace verbena::device::trace
