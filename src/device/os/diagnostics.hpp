#pragma once

// What the device tells the user on standard error.

#include <string>
#include <string_view>

#include "base/concat.hpp"
#include "device/os/errors.hpp"

namespace verbena::device {

// One line, in one write. Bytes that are not printable ASCII, which a peer may have sent, become
// '?'.
void say(std::string_view text);

// Whether VERBENA_CHECK asks why things fail.
bool is_checking();

[[gnu::cold]] void explain(const auto&... parts) {
  if (is_checking()) say(concat("check: ", parts...));
}

// Its reason, and for a shortage the limit that was reached.
std::string describe(const VerbsError& failure);
void explain_failure(const char* call, const VerbsError& failure) noexcept;

// Such as "EINVAL".
std::string error_name(int error);

}  // namespace verbena::device
