// `verbena send`: a file at rest goes to a `verbena receive`.

#include <fcntl.h>
#include <sys/stat.h>

#include <filesystem>

#include <fmt/format.h>

#include "base/system_error.hpp"
#include "base/text.hpp"
#include "base/unique_fd.hpp"
#include "cli/commands/connect_wait.hpp"
#include "cli/commands/file_state.hpp"
#include "cli/commands/reporting.hpp"
#include "cli/commands/send_guest.hpp"
#include "cli/commands/send_stream.hpp"
#include "cli/output/console.hpp"
#include "cli/process.hpp"
#include "migration/roles.hpp"

namespace verbena::cli {
namespace {

struct InputFile {
  std::string path;
  UniqueFd fd;
  struct stat opened{};  // As it was then.
  std::uint64_t size = 0;
};

Result<InputFile> open_input(const std::string& path) {
  const auto refuse = [&](std::string_view why) {
    return fail(ErrorCode::kSystem, fmt::format("cannot send {}: {}", path, why));
  };
  // Without O_NONBLOCK, opening a named pipe would wait for its writer.
  InputFile file{path, UniqueFd(open(path.c_str(), O_RDONLY | O_CLOEXEC | O_NONBLOCK | O_NOCTTY))};
  if (!file.fd || fstat(file.fd.get(), &file.opened) != 0) return refuse(error_text());
  if (S_ISDIR(file.opened.st_mode)) return refuse("it is a directory; pack it into one file");
  if (!S_ISREG(file.opened.st_mode) && !S_ISBLK(file.opened.st_mode)) {
    return refuse("it is a stream, not a file at rest; give it to `verbena send -` instead");
  }
  const off_t end = lseek(file.fd.get(), 0, SEEK_END);
  if (end < 0) return refuse("its size is unknown; copy it to an ordinary file first");
  file.size = end;
  return file;
}

Result<> check_unchanged(const InputFile& file) {
  const auto complain = [&](std::string_view what) {
    return fail(ErrorCode::kApplication,
                fmt::format("{} {} while it was being sent; stop what writes to it, or send a copy",
                            file.path, what));
  };
  struct stat now{};
  if (fstat(file.fd.get(), &now) != 0) return complain("became unreadable");
  if (now.st_size < file.opened.st_size) return complain("shrank");
  // Reading also catches the files of /proc, which all claim to be empty.
  char beyond = 0;
  if (pread(file.fd.get(), &beyond, 1, static_cast<off_t>(file.size)) > 0) return complain("grew");
  return is_unchanged(file.opened, now) ? Result<>() : complain("changed");
}

Outcome send_in_order(const InputFile& file, const std::string& name, const std::string& address,
                      const SendOptions& options) {
  lseek(file.fd.get(), 0, SEEK_SET);
  return send_stream({.name = file.path,
                      .input = file.fd.get(),
                      .on_input_end = [&] { return to_expected(check_unchanged(file)); }},
                     name, file.opened.st_mode, address, options);
}

Outcome send_file(const InputFile& file, const std::string& address, SendOptions options) {
  if (options.mode == Mode::kAuto) options.mode = Mode::kPrecopy;  // Nothing runs on a file.
  Source source{.tracking = Tracking::kNone};
  source.regions = {{.name = std::string(kFileRegion), .file = {file.fd.get(), 0, file.size}}};
  // The engine reads nothing after it has asked for the state, so this check covers every byte.
  source.save_state = [&] {
    return check_unchanged(file).map([&] { return encode_file_state(file.opened.st_mode); });
  };
  const std::string name = std::filesystem::path(file.path).filename();
  Report report = migration::send(source, address, options, name);
  if (report.error && report.error->message.ends_with(kNeedsStream)) {
    return send_in_order(file, name, address, options);
  }

  if (report.status == Status::kFailed) {
    // A read that failed half way is a symptom; name the cause.
    if (const Result<> unchanged = check_unchanged(file); !unchanged) {
      report.error = unchanged.error();
    }
  } else if (report.status == Status::kInDoubt) {
    report.error->message = kUnconfirmed;
  }
  return {std::move(report)};
}

Outcome send_pipe(const SendCommand& command, const SendOptions& options) {
  Outcome outcome = await_receiver(command, options,
                                   [&] { return send_standard_input(command.address, options); });
  if (outcome.report.status == Status::kCompleted) {
    console::success(fmt::format("Sent {} from standard input to {}",
                                 size_text(outcome.report.bytes.payload), command.address));
    summarize(outcome.report);
  }
  return outcome;
}

Outcome send_either(const SendCommand& command, const SendOptions& options) {
  if (command.file == "-") return send_pipe(command, options);
  const Result<InputFile> file = open_input(command.file);
  if (!file) return {failure_report(file.error())};

  Outcome outcome =
      await_receiver(command, options, [&] { return send_file(*file, command.address, options); });
  const Report& report = outcome.report;
  if (report.status == Status::kCompleted) {
    console::success(
        fmt::format("Sent {} ({}) to {}", command.file, size_text(file->size), command.address));
    summarize(report);
  } else if (report.status == Status::kCancelled) {
    console::note(command.file + " is still whole here, and the receiver keeps nothing of it");
  }
  return outcome;
}

}  // namespace

ExitStatus execute(const SendCommand& command) {
  choose_link(command.link);
  if (command.qemu) return send_guest(command);
  return run_and_report(command, std::bind_front(send_either, command));
}

}  // namespace verbena::cli
