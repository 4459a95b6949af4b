#pragma once

#include <fcntl.h>

namespace verbena::cli {

// Keeps a standard stream from blocking. Other processes share it, so it is put back at the end.
class Nonblocking {
 public:
  explicit Nonblocking(int fd) : fd_(fd), flags_(fcntl(fd, F_GETFL)) {
    constexpr int kPipeSize = 1 << 20;  // The usual 64 KiB would make for short chunks.
    if (fcntl(fd, F_GETPIPE_SZ) < kPipeSize) fcntl(fd, F_SETPIPE_SZ, kPipeSize);
    fcntl(fd, F_SETFL, flags_ | O_NONBLOCK);
  }
  Nonblocking(const Nonblocking&) = delete;
  Nonblocking& operator=(const Nonblocking&) = delete;
  ~Nonblocking() { fcntl(fd_, F_SETFL, flags_); }

 private:
  const int fd_;
  const int flags_;
};

}  // namespace verbena::cli
