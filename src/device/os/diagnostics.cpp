#include "device/os/diagnostics.hpp"

#include <unistd.h>

#include <algorithm>
#include <cstring>
#include <tuple>

#include "base/system_error.hpp"
#include "device/os/descriptors.hpp"
#include "device/os/identity.hpp"
#include "device/os/repeat_counter.hpp"
#include "device/os/settings.hpp"

namespace verbena::device {
namespace {

struct Findings {
  std::mutex mutex;  // Guards the rest, and comes after every other lock.
  RepeatCounter repeats;
};

void say_findings(const std::vector<std::string>& lines) {
  for (const std::string& line : lines) say(concat("check: ", process_label(), ": ", line));
}

}  // namespace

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

void report_finding(const std::string& text) {
  auto& findings = per_process<Findings>();
  std::unique_lock lock(findings.mutex);
  const auto lines = findings.repeats.take(text, std::chrono::steady_clock::now());
  lock.unlock();
  say_findings(lines);
}

void report_repeats_at_exit() {
  auto& findings = per_process<Findings>();
  // The program may be exiting from a signal handler, in the middle of a call.
  const std::unique_lock lock(findings.mutex, std::try_to_lock);
  if (lock) say_findings(findings.repeats.flush());
}

std::string describe(const VerbsError& failure) {
  if (!is_descriptor_shortage(failure.error)) return failure.reason;
  return concat(failure.reason, ": ", error_text(failure.error));
}

void explain_failure(const char* call, const std::string& object,
                     const VerbsError& failure) noexcept try {
  explain(call, " gives ", error_name(failure.error), ": ",
          failure.reason.starts_with(object) ? "" : object + ": ", describe(failure));
} catch (const std::bad_alloc&) {
  return;
}

std::string error_name(int error) {
  const char* name = strerrorname_np(error);
  return name != nullptr ? name : concat("error ", error);
}

}  // namespace verbena::device
