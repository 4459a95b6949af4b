#pragma once

#include <cerrno>
#include <string>

namespace verbena {

// Whether the process or the host has run out of descriptors or memory. Shared memory is a file, so
// the limit on file size counts too.
inline bool is_shortage(int error) {
  return error == EMFILE || error == ENFILE || error == ENOMEM || error == EFBIG;
}

// As strerror, but safe on any thread. For a shortage it goes on with the limit that was hit, its
// value and the remedy, so the caller must add no remedy of its own.
std::string error_text(int error = errno);

// The same for a thread that could not be started, for which the C library says only EAGAIN.
std::string thread_error_text();

// Whether a limit on the address space or on data is set, which an ENOMEM is then blamed on.
bool has_memory_limit();

}  // namespace verbena
