// The demo's first process: starts the workload, sends it away, and tells the story.

#include <unistd.h>

#include <sstream>

#include <fmt/format.h>

#include "base/text.hpp"
#include "base/try.hpp"
#include "cli/commands/reporting.hpp"
#include "cli/demo/destination_process.hpp"
#include "cli/demo/memory.hpp"
#include "cli/demo/roles.hpp"
#include "cli/demo/workload.hpp"
#include "cli/output/console.hpp"

namespace verbena::cli::demo {
namespace {

Outcome failure(Error error) { return {failure_report(std::move(error)), /*verified=*/false}; }

Result<Memory> allocate_one_of_two(std::uint64_t size, std::uint64_t mapping) {
  if (const std::uint64_t available = available_memory(); size > available / 2) {
    return fail(ErrorCode::kSystem,
                fmt::format("the demo needs {} twice, and {} of memory is available; give a "
                            "smaller --size",
                            size_text(size), size_text(available)));
  }
  return Memory::allocate(mapping);
}

// On a system device the destination listens beyond loopback, so it gets a key for this one run.
Result<> ensure_key(SendOptions& options) {
  if (options.device == Device::kSystem && !options.key && !options.insecure) {
    options.key = VERBENA_TRY(Key::generate());
  }
  return {};
}

void introduce(const DemoCommand& command) {
  const bool idle = command.dirty_set == 0 || command.dirty_rate == 0;
  const std::string activity =
      idle ? "and leaves it idle"
           : fmt::format("and keeps rewriting {} of it at {}/s", size_text(command.dirty_set),
                         size_text(command.dirty_rate));
  console::note(fmt::format("Process {} fills {} {}", getpid(), size_text(command.size), activity));
}

Source source_of(Workload& workload, const Memory& memory, const DemoCommand& command) {
  Source source{
      .regions = {{kRegionName, memory.bytes()}},
      .pause =
          [&] {
            workload.pause();
            return Result<>();
          },
      .save_state = [&] { return workload.save(); },
      .resume = [&] { workload.resume(); },
      .tracking = command.tracking,
      .writes_only_in_user_mode = true,
  };
  if (command.throttle) source.throttle = [&](double share) { workload.throttle(share); };
  if (command.tracking == Tracking::kBitmap) {
    source.collect_dirty = [&](std::size_t, std::span<std::uint64_t> bitmap) {
      workload.collect_dirty(bitmap);
      return Result<>();
    };
  }
  return source;
}

// The workload's own times replace the engine's. Returns the pages that it has rewritten there.
std::uint64_t take_measurements(const std::string& news, Report& report) {
  using std::chrono::nanoseconds;
  std::istringstream numbers(news);
  std::int64_t downtime = 0;
  std::uint64_t rewritten = 0;
  std::int64_t blocked = 0;
  numbers >> downtime >> rewritten >> blocked;
  report.downtime = nanoseconds(downtime);
  report.faults = {.blocked = nanoseconds(blocked)};
  for (std::uint64_t below = 0, count = 0; numbers >> below >> count;) {
    report.faults.histogram.push_back({nanoseconds(below), count});
  }
  return rewritten;
}

Outcome after_arrival(Report report, DestinationProcess& destination, const DemoCommand& command,
                      const std::stop_token& cancel) {
  const pid_t id = destination.id();
  summarize(report);
  // A cancel that came too late to stop the migration does not stop its check either.
  const Result<std::string> verdict =
      destination.await(News::kVerified, cancel.stop_requested() ? std::stop_token() : cancel);
  if (!verdict) {
    report.status = failure_report(verdict.error()).status;
    report.error = verdict.error();
    return {std::move(report), /*verified=*/false};
  }
  const std::uint64_t rewritten = take_measurements(*verdict, report);
  summarize_faults(report);
  console::note(fmt::format("  paused  {}, by the workload's own clock; dirty tracking: {}",
                            duration_text(report.downtime), report.tracker));
  console::success(
      fmt::format("Verified: process {} carried on{}, and every byte of its {} is right", id,
                  rewritten > 0 ? fmt::format(" for {} more page writes", rewritten) : "",
                  size_text(command.size)));
  return {std::move(report), /*verified=*/true};
}

Outcome after_failure(Report report, DestinationProcess& destination, Workload& workload) {
  // The engine saw only a broken link.
  const ErrorCode code = report.error->code;
  if (code == ErrorCode::kPeerFailed || code == ErrorCode::kUnreachable) {
    if (auto death = destination.death(std::chrono::milliseconds(500))) report.error = *death;
  }
  const bool ran = workload.is_running();
  workload.pause();
  const Result<> intact = workload.check();
  if (intact) {
    console::note(fmt::format("The workload is still {} in process {}, and every byte is right",
                              ran ? "running" : "paused", getpid()));
  } else {
    report.error->message += "; and at the source, " + intact.error().message;
  }
  return {std::move(report), /*verified=*/false, /*source_intact=*/intact.has_value()};
}

Outcome migrate(const DemoCommand& command, SendOptions options) {
  const std::stop_token cancel = options.cancel;
  const Result<Memory> memory = allocate_one_of_two(command.size, command.mapping);
  if (!memory) return failure(memory.error());

  if (const Result<> keyed = ensure_key(options); !keyed) return failure(keyed.error());

  DestinationProcess destination;
  const Result<std::string> address = destination.start(command.words, options.key).and_then([&] {
    return destination.await(News::kListening, cancel);
  });
  if (!address) return failure(address.error());

  introduce(command);
  Workload workload(memory->bytes().first(command.size), command);
  workload.fill(cancel);
  if (cancel.stop_requested()) {
    return failure(
        {ErrorCode::kCancelled, "cancelled before the workload began; nothing has moved"});
  }
  workload.resume();

  console::note(fmt::format("It moves to process {}, at rdma:{}{}", destination.id(), *address,
                            command.wait ? ", when you press Enter" : ""));
  if (command.wait && wait_for_input(STDIN_FILENO, cancel)) {
    char typed = 0;
    std::ignore = read(STDIN_FILENO, &typed, 1);
  }
  Report report = send(source_of(workload, *memory, command), *address, options);
  return report.status == Status::kCompleted
             ? after_arrival(std::move(report), destination, command, cancel)
             : after_failure(std::move(report), destination, workload);
}

}  // namespace

ExitStatus be_source(const DemoCommand& command) {
  return run_and_report(command,
                        [&](SendOptions options) { return migrate(command, std::move(options)); });
}

}  // namespace verbena::cli::demo
