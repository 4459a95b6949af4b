#include "device/os/diagnostics.hpp"

#include <unistd.h>

#include <algorithm>
#include <cstring>
#include <tuple>

#include "base/system_error.hpp"
#include "device/os/descriptors.hpp"
#include "device/os/settings.hpp"

namespace verbena::device {

void say(std::string_view text) {
  std::string line = concat("verbena0: ", text);
  std::ranges::replace_if(line, [](char letter) { return letter < ' ' || letter > '~'; }, '?');
  line += '\n';
  const int errno_before = errno;
  std::ignore = write(STDERR_FILENO, line.data(), line.size());
  errno = errno_before;
}

bool is_checking() {
  const std::string_view value = environment("VERBENA_CHECK");
  return !value.empty() && value != "0";
}

std::string describe(const VerbsError& failure) {
  if (!is_descriptor_shortage(failure.error)) return failure.reason;
  return concat(failure.reason, ": ", error_text(failure.error));
}

void explain_failure(const char* call, const VerbsError& failure) noexcept try {
  explain(call, " gives ", error_name(failure.error), ": ", describe(failure));
} catch (const std::bad_alloc&) {
  return;
}

std::string error_name(int error) {
  const char* name = strerrorname_np(error);
  return name != nullptr ? name : concat("error ", error);
}

}  // namespace verbena::device
