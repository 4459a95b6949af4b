#pragma once

#include <fcntl.h>

#include <array>
#include <string>

#include "base/system_error.hpp"
#include "base/unique_fd.hpp"
#include "errors/failure.hpp"

namespace verbena::memory {

// The text of a file in /proc or /sys, which is empty if there is no such file or it is forbidden.
// It fails only for a shortage, which must not pass for either.
inline Expected<std::string> read_proc(const std::string& path) {
  const UniqueFd file(open(path.c_str(), O_RDONLY | O_CLOEXEC));
  std::string text;
  std::array<char, 4096> part;
  ssize_t size = file ? 1 : -1;
  while (size > 0 && (size = TEMP_FAILURE_RETRY(read(file.get(), part.data(), part.size()))) > 0) {
    text.append(part.data(), size);
  }
  if (const int error = errno; size < 0 && is_shortage(error)) {
    return fail(ErrorCode::kSystem, "cannot read " + path + ": " + error_text(error));
  }
  return text;
}

}  // namespace verbena::memory
