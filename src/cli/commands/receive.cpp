// `verbena receive`: waits for a `verbena send` or a QEMU, and stores what it sends.

#include <sys/stat.h>

#include <fmt/format.h>

#include "base/text.hpp"
#include "base/try.hpp"
#include "cli/commands/file_state.hpp"
#include "cli/commands/reporting.hpp"
#include "cli/output/console.hpp"
#include "cli/output/output_file.hpp"
#include "cli/process.hpp"
#include "migration/destination/commit_refusal.hpp"
#include "verbena/destination.hpp"

namespace verbena::cli {
namespace {

// Room for the state of a later version, which then gets the better message.
constexpr std::size_t kMaxStateSize = 64 << 10;

Result<std::vector<DestinationRegion>> place_in(OutputFile& output,
                                                std::span<const RegionInfo> regions) {
  if (regions.size() != 1 || regions.front().name != kFileRegion) {
    return fail(ErrorCode::kRefused,
                "the regions do not match: `verbena receive` takes one file from `verbena send`, "
                "not a workload's memory");
  }
  const FileRange range{output.fd(), 0, regions.front().size};
  return output.resize(range.size).map([&] {
    return std::vector<DestinationRegion>{{.file = range, .zeroed = true}};
  });
}

Report receive_file(const ReceiveCommand& command, Options options) {
  OutputFile output(command.output);
  if (const Result<> opened = output.open(); !opened) return failure_report(opened.error());

  options.on_progress = [&, show = options.on_progress](const Progress& progress) {
    show(progress);
    output.start_writeback();
  };
  Result<Receiver> receiver = Receiver::listen(command.address, options);
  if (!receiver) return failure_report(receiver.error());
  console::note("Listening on rdma:" + receiver->address());

  // The file takes its name between the commit and the confirmation. A sender that has failed has
  // thus replaced nothing, even if this process is killed, and one that succeeds has its file.
  const auto publish = [&] {
    if (const Result<> done = output.publish(); !done) throw migration::CommitRefusal{done.error()};
  };
  const auto keep_guest = [&]() -> Result<> {
    // A guest's memory holds its secrets, so only the owner may read a new file.
    VERBENA_TRY(output.seal(S_IRUSR | S_IWUSR));
    // QEMU may have said "completed", and been quit.
    return output.publish().map_error([&](Error error) {
      if (const auto draft = output.keep_draft()) error.message += "; the data is in " + *draft;
      return error;
    });
  };
  Report report = receiver->receive({
      .place = [&](std::span<const RegionInfo> regions) { return place_in(output, regions); },
      .load_state =
          [&](std::span<const std::byte> state) {
            return decode_file_state(state).and_then(
                [&](mode_t mode) { return output.seal(mode); });
          },
      .resume = publish,
      .max_size = command.max_size,
      .max_state_size = kMaxStateSize,
      .qemu = QemuFile{output.fd(), keep_guest},
  });
  if (report.status == Status::kCompleted) {
    console::success(fmt::format("Received {} ({})", command.output, size_text(output.size())));
    summarize(report);
  } else if (report.status == Status::kCancelled) {
    console::note(fmt::format("Nothing was written to {}; a sender still owns what it was sending",
                              command.output));
  }
  return report;
}

}  // namespace

ExitStatus execute(const ReceiveCommand& command) {
  choose_link(command.link);
  return run_and_report(
      command, [&](const auto& options) { return Outcome{receive_file(command, options)}; });
}

}  // namespace verbena::cli
