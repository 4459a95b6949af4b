#include "cli/output/console.hpp"

#include <sys/ioctl.h>
#include <unistd.h>

#include <algorithm>
#include <cerrno>
#include <cstdlib>
#include <mutex>
#include <utility>

#include <fmt/format.h>

#include "base/system_error.hpp"
#include "base/text.hpp"
#include "cli/output/results.hpp"

namespace verbena::cli::console {
namespace {

constexpr std::string_view kEraseLine = "\r\x1b[K";

std::mutex writing;  // Guards the two streams and the next.
bool bar_is_shown = false;

std::string_view variable(const char* name) {
  const char* value = std::getenv(name);
  return value != nullptr ? value : "";
}

bool is_terminal(int stream) { return isatty(stream) != 0 && variable("TERM") != "dumb"; }

std::size_t terminal_width() {
  winsize size{};
  return ioctl(STDERR_FILENO, TIOCGWINSZ, &size) == 0 && size.ws_col > 0 ? size.ws_col : 80;
}

bool write_all(int stream, std::string_view text) {
  while (!text.empty()) {
    const ssize_t written = write(stream, text.data(), text.size());
    if (written < 0 && errno != EINTR) return false;
    if (written > 0) text.remove_prefix(written);
  }
  return true;
}

// One write, so that lines of several processes do not mix.
void print_line(std::string_view line) {
  const std::scoped_lock lock(writing);
  const bool erase = std::exchange(bar_is_shown, false);
  write_all(STDERR_FILENO, fmt::format("{}{}\n", erase ? kEraseLine : "", line));
}

std::string progress_line(const Progress& progress, std::size_t width) {
  if (is_of_a_stream(progress)) {
    return fmt::format("{} at {}/s", size_text(progress.payload), size_text(progress.rate));
  }
  const double share =
      progress.round_done >= progress.round_size
          ? 1.0
          : static_cast<double>(progress.round_done) / static_cast<double>(progress.round_size);
  std::string figures = fmt::format("{:3.0f}%  {}/s", 100 * share, size_text(progress.rate));
  if (progress.dirty_rate > 0) figures += "  dirty " + size_text(progress.dirty_rate) + "/s";
  if (progress.time_left) {
    const auto seconds = std::chrono::ceil<std::chrono::seconds>(*progress.time_left).count();
    figures += fmt::format("  {}:{:02} left", seconds / 60, seconds % 60);
  }

  constexpr std::size_t kTextWidth = 64;  // Fixed, so that the bar keeps its length.
  const std::size_t cells = std::clamp<std::size_t>(width, kTextWidth + 5, 104) - kTextWidth;
  const std::string done(static_cast<std::size_t>(share * static_cast<double>(cells)), '=');
  // A line that wrapped could not be erased.
  const std::string stage =
      progress.is_postcopy ? "postcopy" : fmt::format("round {}", progress.round);
  return fmt::format("{} [{:{}}] {}", stage, done, cells, figures).substr(0, width - 1);
}

}  // namespace

std::string painted(std::string_view text, Colour colour, int stream) {
  if (!is_terminal(stream) || !variable("NO_COLOR").empty()) return std::string(text);
  return fmt::format("\x1b[{}m{}\x1b[0m", static_cast<int>(colour), text);
}

void note(std::string_view text) { print_line(printable(text)); }

void success(std::string_view text) {
  print_line(painted(printable(text), Colour::kGreen, STDERR_FILENO));
}

void error(std::string_view text) {
  print_line(painted("verbena:", Colour::kRed, STDERR_FILENO) + " " + printable(text));
}

void progress(const Progress& progress) {
  if (!is_terminal(STDERR_FILENO)) return;
  const std::scoped_lock lock(writing);
  bar_is_shown = true;
  write_all(STDERR_FILENO, std::string(kEraseLine) + progress_line(progress, terminal_width()));
}

bool result(std::string_view text) {
  if (const std::scoped_lock lock(writing); write_all(STDOUT_FILENO, fmt::format("{}\n", text))) {
    return true;
  }
  error("cannot write to standard output: " + error_text());
  return false;
}

}  // namespace verbena::cli::console
