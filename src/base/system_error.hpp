#pragma once

#include <cerrno>
#include <string>
#include <system_error>

namespace verbena {

// As strerror, but safe on any thread.
inline std::string error_text(int error = errno) { return std::generic_category().message(error); }

}  // namespace verbena
