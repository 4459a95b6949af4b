// `verbena tunnel`: serves, and tells the user of each connection.

#include "tunnel/tunnel.hpp"

#include <sys/resource.h>

#include <fmt/format.h>

#include "base/text.hpp"
#include "cli/commands/interrupt.hpp"
#include "cli/commands/reporting.hpp"
#include "cli/output/background_console.hpp"
#include "cli/output/console.hpp"
#include "cli/output/json.hpp"
#include "cli/output/report_page.hpp"
#include "cli/process.hpp"

namespace verbena::cli {
namespace {

void tell_of(const ConnectionOutcome& ended, bool as_json) {
  const std::string figures =
      fmt::format("sent {} and received {} in {}", size_text(ended.sent), size_text(ended.received),
                  duration_text(ended.report.total));
  if (const std::optional<Error>& error = ended.report.error) {
    console::error(
        fmt::format("connection {} failed: {} (it {})", ended.number, error->message, figures));
  } else {
    console::note(fmt::format("connection {} ended: it {}", ended.number, figures));
  }
  if (as_json) console::result(json_text(ended));
}

// A migration is several connections that overlap. So progress and the report cover each stretch of
// time in which any is open. Any thread may use it.
class Monitor {
 public:
  explicit Monitor(const TunnelCommand& command) : command_(command) {}

  tunnel::Traffic& traffic() { return traffic_; }

  void note(const std::string& line) {
    console_.print([line] { console::note(with_option_names(line)); });
  }

  void begin_connection() {
    const std::scoped_lock lock(mutex_);
    if (open_connections_++ != 0) return;
    traffic_.restart();
    began_ = Clock::now();
    sum_ = {.status = Status::kCompleted};
    const std::scoped_lock timeline_lock(timeline_mutex_);
    timeline_ = {};
  }

  void end_connection(std::uint64_t number, const tunnel::Outcome& outcome) {
    ConnectionOutcome shown{number, outcome.report, outcome.peer, outcome.sent, outcome.received};
    std::optional<Error>& error = shown.report.error;
    if (error) error->message = with_option_names(error->message);

    const std::scoped_lock lock(mutex_);
    add_to_sum(shown.report);
    if (--open_connections_ == 0 && !command_.report_file.empty()) write_report();
    console_.print([shown, as_json = command_.json] { tell_of(shown, as_json); });
  }

 private:
  void take_progress(const Progress& progress) {
    const std::scoped_lock lock(timeline_mutex_);
    timeline_.add(progress);
    console_.print([progress, style = command_.progress] { show(progress, style); });
  }

  void add_to_sum(const Report& report) {
    if (report.error && !sum_.error) {
      sum_.status = report.status;
      sum_.error = report.error;
    }
    if (!report.device.empty()) {
      sum_.device = report.device;
      sum_.link = report.link;
      sum_.security = report.security;
    }
    sum_.bytes.payload += report.bytes.payload;
    sum_.bytes.saved += report.bytes.saved;
    sum_.reconnections += report.reconnections;
  }

  void write_report() {
    sum_.total = Clock::now() - began_;
    const std::scoped_lock lock(timeline_mutex_);
    OutputFile page(command_.report_file);
    const Result<> written = page.open().and_then([&] {
      return write_page(page, page_text({.report = sum_, .is_stream = true}, timeline_));
    });
    if (!written) console_.print([written] { console::error(written.error().message); });
  }

  const TunnelCommand& command_;
  BackgroundConsole console_;
  tunnel::Traffic traffic_{command_.options.max_bandwidth,
                           std::bind_front(&Monitor::take_progress, this)};

  std::mutex mutex_;  // Guards this group, and comes before the traffic's lock.
  std::size_t open_connections_ = 0;
  Time began_;
  Report sum_;

  std::mutex timeline_mutex_;  // Comes after the traffic's lock.
  Timeline timeline_;
};

// Each connection takes several descriptors, and the usual soft limit is only for select's sake.
void raise_descriptor_limit() {
  rlimit limit{};
  getrlimit(RLIMIT_NOFILE, &limit);
  limit.rlim_cur = limit.rlim_max;
  setrlimit(RLIMIT_NOFILE, &limit);
}

}  // namespace

ExitStatus execute(const TunnelCommand& command) {
  choose_link(command.link);
  raise_descriptor_limit();
  const Interrupt interrupt;
  Monitor monitor(command);
  tunnel::Settings settings{
      .from = command.from,
      .to = command.to,
      .options = command.options,
      .socket_mode = command.socket_mode,
      .on_listening = [](const std::string& address) { console::note("Listening on " + address); },
      .on_begin = std::bind_front(&Monitor::begin_connection, &monitor),
      .on_end = std::bind_front(&Monitor::end_connection, &monitor)};
  settings.options.cancel = interrupt.token();
  settings.options.on_log = std::bind_front(&Monitor::note, &monitor);

  Expected<> served;
  if (!command.report_file.empty()) served = to_expected(OutputFile(command.report_file).open());
  if (served) served = tunnel::serve(settings, monitor.traffic());
  if (served) return kExitDone;
  console::error(with_option_names(served.error().message));
  return served.error().code == ErrorCode::kInvalidArgument ? kExitUsage : kExitFailed;
}

}  // namespace verbena::cli
