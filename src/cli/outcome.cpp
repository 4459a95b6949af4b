#include "cli/outcome.hpp"

#include <fmt/format.h>

#include "account/text.hpp"
#include "cli/console.hpp"
#include "cli/json.hpp"

namespace verbena::cli {

Report failure_report(Error error) {
  const bool cancelled = error.code == ErrorCode::kCancelled;
  return {.status = cancelled ? Status::kCancelled : Status::kFailed, .error = std::move(error)};
}

SendOptions console_options(const MigrationSettings& settings, std::stop_token cancel) {
  SendOptions options = settings.options;
  options.cancel = std::move(cancel);
  options.on_progress = console::progress;
  options.on_notice = console::note;
  return options;
}

void summarize(const Report& report) {
  const double seconds = std::chrono::duration<double>(report.total).count();
  const double rate = seconds > 0 ? static_cast<double>(report.bytes.total()) / seconds : 0;
  const char* const security = report.security == Security::kNone        ? ""
                               : report.security == Security::kEncrypted ? ", encrypted"
                                                                         : ", authenticated";
  console::note(fmt::format("  moved   {} in {} ({}/s) on {}, {} link{}",
                            size_text(report.bytes.total()), duration_text(report.total),
                            size_text(rate), report.device, report.link, security));
  console::note(fmt::format("  pages   {} with data and {} zero, in {} round{}",
                            report.pages.normal, report.pages.zero, report.rounds,
                            report.rounds == 1 ? "" : "s"));
  if (report.mode == Mode::kPostcopy && report.protocol == Protocol::kQemu) {
    console::note(fmt::format("  started {} after the connection, and asked for {} pages",
                              duration_text(report.total - report.phases.postcopy),
                              report.pages.requested));
  }
  if (report.reconnections != 0) {
    console::note(fmt::format("  breaks  {}, with {} in flight", report.reconnections,
                              size_text(report.bytes.resent)));
  }
}

void summarize_faults(const Report& report) {
  if (report.mode != Mode::kPostcopy) return;
  console::note(fmt::format("  faults  {} in postcopy; half took under {}, and 99% under {}",
                            report.faults.count(), duration_text(report.faults.percentile(0.5)),
                            duration_text(report.faults.percentile(0.99))));
}

ExitStatus conclude(const Outcome& outcome, const MigrationSettings& settings) {
  const Report& report = outcome.report;
  if (report.error) console::error(report.error->message);
  const bool printed = !settings.json || console::result(json_text(outcome));

  if (report.status == Status::kInDoubt) return kExitInDoubt;
  if (!report.error) return printed ? kExitDone : kExitFailed;
  return report.error->code == ErrorCode::kInvalidArgument ? kExitUsage : kExitFailed;
}

}  // namespace verbena::cli
