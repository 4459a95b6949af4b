#include "cli/commands/reporting.hpp"

#include <array>

#include <fmt/format.h>

#include "base/text.hpp"
#include "base/try.hpp"
#include "cli/commands/interrupt.hpp"
#include "cli/output/console.hpp"
#include "cli/output/json.hpp"
#include "cli/output/output_file.hpp"
#include "cli/output/report_page.hpp"
#include "cli/process.hpp"
#include "memory/file.hpp"

namespace verbena::cli {

std::string with_option_names(std::string text) {
  constexpr std::array<std::pair<std::string_view, std::string_view>, 7> kOptions{
      {{"`key`", "--key-file"},
       {"`insecure`", "--insecure"},
       {"`link`", "--link"},
       {"`max_size`", "--max-size"},
       {"`pin_all`", "--pin-all"},
       {"`verify`", "--verify"},
       {"turn off `encrypt_pages`", "give --no-encryption"}}};
  for (const auto& [field, option] : kOptions) {
    for (std::size_t at = 0; (at = text.find(field, at)) != std::string::npos;) {
      text.replace(at, field.size(), option);
    }
  }
  return text;
}

void show(const Progress& progress, ProgressStyle style) {
  if (style == ProgressStyle::kAuto) console::progress(progress);
  if (style == ProgressStyle::kJson) console::note(json_text(progress));
}

Result<> write_page(OutputFile& file, const std::string& html) {
  constexpr mode_t kReadable = 0666;
  VERBENA_TRY(memory::file::write({file.fd(), 0, html.size()}, 0, std::as_bytes(std::span(html)))
                  .map_error([](const Error& error) {
                    return Error{error.code, "the report " + error.message};
                  }));
  VERBENA_TRY(file.seal(kReadable));
  return file.publish();
}

ExitStatus conclude(const Outcome& outcome, const MigrationSettings& settings) {
  const Report& report = outcome.report;
  if (report.error) console::error(with_option_names(report.error->message));
  const bool printed = !settings.json || console::result(json_text(outcome));

  if (report.status == Status::kInDoubt) return kExitInDoubt;
  if (!report.error) return printed ? kExitDone : kExitFailed;
  return report.error->code == ErrorCode::kInvalidArgument ? kExitUsage : kExitFailed;
}

Report failure_report(Error error) {
  const bool cancelled = error.code == ErrorCode::kCancelled;
  return {.status = cancelled ? Status::kCancelled : Status::kFailed, .error = std::move(error)};
}

void summarize(const Report& report) {
  const double seconds = std::chrono::duration<double>(report.total).count();
  const double rate = seconds > 0 ? static_cast<double>(report.bytes.total()) / seconds : 0;
  const char* const security = report.security == Security::kNone        ? ""
                               : report.security == Security::kEncrypted ? ", encrypted"
                                                                         : ", authenticated";
  const std::string path = report.device.empty()
                               ? fmt::format("a {} socket", report.link)
                               : fmt::format("{}, {} link", report.device, report.link);
  console::note(fmt::format("  moved   {} in {} ({}/s) on {}{}", size_text(report.bytes.total()),
                            duration_text(report.total), size_text(rate), path, security));
  if (report.rounds != 0) {
    console::note(fmt::format("  pages   {} with data and {} zero, in {} round{}",
                              report.pages.normal, report.pages.zero, report.rounds,
                              report.rounds == 1 ? "" : "s"));
  }
  if (report.mode == Mode::kPostcopy && report.protocol == Protocol::kQemu) {
    console::note(fmt::format("  started {} after the connection, and asked for {} pages",
                              duration_text(report.total - report.phases.postcopy),
                              report.pages.requested));
  }
  if (report.verification.compared != 0) {
    console::note(fmt::format("  checked {} pages in the pause; {} had changed and were sent again",
                              report.verification.compared, report.verification.mismatched));
  }
  if (report.bytes.saved != 0) {
    console::note(fmt::format("  saved   {} by compression", size_text(report.bytes.saved)));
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

ExitStatus run_and_report(const MigrationSettings& settings,
                          const std::function<Outcome(SendOptions options)>& migrate) try {
  const Interrupt interrupt;
  std::optional<OutputFile> page;
  if (!settings.report_file.empty()) {
    const Result<> opened = page.emplace(settings.report_file).open();
    if (!opened) return conclude({failure_report(opened.error())}, settings);
  }

  Timeline timeline;
  SendOptions options = settings.options;
  options.cancel = interrupt.token();
  options.on_log = [](const std::string& line) { console::note(with_option_names(line)); };
  bool has_warned = false;
  options.on_progress = [&](const Progress& progress) {
    if (progress.is_postcopy && interrupt.token().stop_requested() &&
        !std::exchange(has_warned, true)) {
      console::note(
          "The workload runs at the destination and needs the rest of its memory, so postcopy goes "
          "on; another Ctrl-C ends this process and loses it");
    }
    timeline.add(progress);
    show(progress, settings.progress);
  };
  Outcome outcome = migrate(std::move(options));
  if (std::optional<Error>& error = outcome.report.error)
    error->message = with_option_names(error->message);
  if (settings.progress == ProgressStyle::kJson) console::note(last_update_text(outcome.report));

  // A page that cannot be written does not change what became of the workload, nor the status.
  if (page) {
    const Result<> written = write_page(*page, page_text(outcome, timeline));
    if (!written) console::error(written.error().message);
  }
  return conclude(outcome, settings);
} catch (const std::exception& error) {
  return conclude({failure_report(shortage_behind(error))}, settings);
}

}  // namespace verbena::cli
