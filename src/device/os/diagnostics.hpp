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

// Says it with the name of this process. What has been said before is only counted.
void report_finding(const std::string& text);
// Says the counts that are still owed.
void report_repeats_at_exit();

[[gnu::cold]] void explain(const auto&... parts) {
  if (is_checking()) report_finding(concat(parts...));
}

// Its reason, and for a shortage the limit that was reached.
std::string describe(const VerbsError& failure);
void explain_failure(const char* call, const std::string& object,
                     const VerbsError& failure) noexcept;

// Such as "EINVAL".
std::string error_name(int error);

}  // namespace verbena::device
