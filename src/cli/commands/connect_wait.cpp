#include "cli/commands/connect_wait.hpp"

#include <fmt/format.h>

#include "base/text.hpp"
#include "cli/commands/reporting.hpp"
#include "cli/output/console.hpp"
#include "rdma/waiter.hpp"
#include "session/reconnection.hpp"

namespace verbena::cli {
namespace {

bool has_reached_nobody(const Report& report) {
  return report.error && report.link.empty() &&
         (report.error->code == ErrorCode::kUnreachable ||
          report.error->code == ErrorCode::kTimedOut);
}

}  // namespace

Outcome await_receiver(const SendCommand& command, const SendOptions& options,
                       const std::function<Outcome()>& send) {
  const Time deadline = Clock::now() + command.connect_wait;
  Outcome outcome = send();
  if (!has_reached_nobody(outcome.report) || Clock::now() >= deadline) return outcome;

  const auto waiter = rdma::Waiter::create(options.cancel);
  if (!waiter) return {failure_report(waiter.error())};
  console::note(fmt::format("Waiting up to {} for a receiver at {}",
                            duration_text(command.connect_wait), command.address));
  session::Reconnection pauses(options.timeout);
  while (has_reached_nobody(outcome.report) && Clock::now() < deadline) {
    (*waiter)->wait({}, std::min(pauses.handle_failed_try(Clock::now()), deadline));
    if (const Expected<> alive = (*waiter)->check_cancelled(); !alive) {
      return {failure_report(alive.error())};
    }
    outcome = send();
  }
  return outcome;
}

}  // namespace verbena::cli
