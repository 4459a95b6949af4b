#include "cli/commands/send_stream.hpp"

#include <sys/stat.h>

#include "cli/commands/file_state.hpp"
#include "cli/commands/interrupt.hpp"
#include "cli/commands/nonblocking.hpp"
#include "cli/commands/reporting.hpp"
#include "tunnel/roles.hpp"

namespace verbena::cli {

Outcome send_stream(const tunnel::LocalEnd& end, const std::string& name, mode_t permissions,
                    const std::string& address, const SendOptions& options) {
  const tunnel::Call call{
      .address = address,
      .hello = {tunnel::Hello::Kind::kPipe, name.substr(0, tunnel::kMaxName),
                static_cast<std::uint16_t>(permissions & FileState::kPermissionBits)},
      .open = [&]() -> Expected<tunnel::LocalEnd> { return end; }};
  tunnel::Traffic traffic(options.max_bandwidth, options.on_progress);
  Report report = tunnel::send_stream(call, options, traffic).report;
  if (report.status == Status::kInDoubt) report.error->message = kUnconfirmed;
  return {.report = std::move(report), .is_stream = true};
}

Outcome send_standard_input(const std::string& address, const SendOptions& options) {
  if (isatty(STDIN_FILENO) != 0) {
    return {failure_report(
        {ErrorCode::kInvalidArgument, "standard input is a terminal; give it a pipe or a file"})};
  }
  if (options.mode == Mode::kPostcopy || options.verify) {
    return {failure_report({ErrorCode::kInvalidArgument,
                            "a pipe is read once and in order, so it takes neither --verify nor "
                            "--mode postcopy"})};
  }
  // Nothing says who may read what comes from a pipe.
  struct stat input{};
  const bool is_file = fstat(STDIN_FILENO, &input) == 0 && S_ISREG(input.st_mode);
  const Nonblocking nonblocking(STDIN_FILENO);
  const auto check_end = [&]() -> Expected<> {
    // Ctrl-C also ends the program that writes to the pipe, which then has not written all.
    if (Interrupt::has_come(options.cancel)) {
      return fail(ErrorCode::kCancelled, "the migration was cancelled");
    }
    struct stat now{};
    if (!is_file || (fstat(STDIN_FILENO, &now) == 0 && is_unchanged(input, now))) return {};
    return fail(ErrorCode::kApplication,
                "standard input's file changed while it was being sent; stop what writes to it, or "
                "send a copy");
  };
  return send_stream({.name = "standard input", .input = STDIN_FILENO, .on_input_end = check_end},
                     "stream", is_file ? input.st_mode : S_IRUSR | S_IWUSR, address, options);
}

}  // namespace verbena::cli
