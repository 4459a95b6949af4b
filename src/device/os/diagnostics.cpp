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
  const std::string_view value = settings::value_of("VERBENA_CHECK");
  return !value.empty() && value != "0";
}

std::string describe(const Refusal& refusal) {
  if (!is_descriptor_shortage(refusal.error)) return refusal.reason;
  return concat(refusal.reason, ": ", error_text(refusal.error));
}

void explain_refusal(const char* call, const Refusal& refusal) noexcept try {
  explain(call, " gives ", error_name(refusal.error), ": ", describe(refusal));
} catch (const std::bad_alloc&) {
  return;
}

std::string error_name(int error) {
  const char* name = strerrorname_np(error);
  return name != nullptr ? name : concat("error ", error);
}

}  // namespace verbena::device
