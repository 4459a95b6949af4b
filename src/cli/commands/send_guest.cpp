#include "cli/commands/send_guest.hpp"

#include <fmt/format.h>

#include "base/text.hpp"
#include "cli/commands/child.hpp"
#include "cli/commands/connect_wait.hpp"
#include "cli/commands/reporting.hpp"
#include "cli/output/console.hpp"
#include "cli/unpack/guest_file.hpp"
#include "qemu/restore/hang_up.hpp"
#include "qemu/roles.hpp"

namespace verbena::cli {
namespace {

Outcome restore_guest(const SendCommand& command, const SendOptions& options,
                      std::optional<qemu::HeldConnections>& held) {
  const std::string name = command.file == "-" ? "standard input" : command.file;
  Expected<GuestFile> file = GuestFile::open(command.file);
  const auto restore = [&] {
    const qemu::GuestLoader loader{std::bind_front(&GuestFile::load, &*file), file->is_stream()};
    return Outcome{qemu::restore(loader, command.address, options, &held)};
  };
  Outcome outcome =
      file ? await_receiver(command, options, restore) : Outcome{failure_report(file.error())};

  Report& report = outcome.report;
  report.protocol = Protocol::kQemu;
  if (report.error) {
    report.error->message = fmt::format("cannot restore {}: {}", name, report.error->message);
  }
  if (report.status == Status::kCompleted) {
    console::success(
        fmt::format("Sent {} ({}) to {}", name, size_text(file->size()), command.address));
    summarize(report);
  } else if (report.status == Status::kCancelled) {
    console::note((file->is_stream() ? "" : name + " is still whole here, and ") +
                  "QEMU has no guest that can run");
  }
  return outcome;
}

ExitStatus restore_and_report(const SendCommand& command, const Detach& detach) {
  std::optional<qemu::HeldConnections> held;
  const ExitStatus status = run_and_report(
      command, [&](const auto& options) { return restore_guest(command, options, held); });
  if (!held) return status;
  console::note(
      fmt::format("QEMU has not hung up, and 7.2 aborts if it is left first, so process {} stays "
                  "connected until it does; `stop` and `cont` make it hang up",
                  getpid()));
  detach(status);
  held->await_hang_up();
  return status;
}

}  // namespace

ExitStatus send_guest(const SendCommand& command) {
  if (command.options.mode != Mode::kPostcopy) return restore_and_report(command, {});
  // The connections of a lazy restore may have to outlive the command, and cannot be passed on.
  return end_as_child(
      run_child([&](const Detach& detach) { return restore_and_report(command, detach); }));
}

}  // namespace verbena::cli
