#pragma once

#include <sys/resource.h>
#include <unistd.h>

#include <cerrno>
#include <string_view>

namespace verbena::device {

// Appends with one write, so that several processes can share the file. If false, errno says why.
inline bool write_whole(int file, std::string_view text) {
  const ssize_t written = write(file, text.data(), text.size());
  if (written < 0 || written == std::ssize(text)) return written >= 0;
  // A short write sets no errno, and another could raise SIGXFSZ.
  rlimit limit{};
  getrlimit(RLIMIT_FSIZE, &limit);
  errno = static_cast<rlim_t>(lseek(file, 0, SEEK_END)) == limit.rlim_cur ? EFBIG : ENOSPC;
  return false;
}

}  // namespace verbena::device
