// `verbena receive`: waits for one sender or serves many, and stores what they send.

#include <fmt/chrono.h>
#include <fmt/format.h>

#include "base/text.hpp"
#include "base/try.hpp"
#include "cli/commands/file_state.hpp"
#include "cli/commands/interrupt.hpp"
#include "cli/commands/receive_file.hpp"
#include "cli/commands/reporting.hpp"
#include "cli/output/console.hpp"
#include "cli/process.hpp"
#include "qemu/roles.hpp"
#include "session/server.hpp"

namespace verbena::cli {
namespace {

constexpr std::size_t kMostSenders = 16;

Expected<> listen(session::Acceptor& acceptor, const std::string& address) {
  VERBENA_TRY(acceptor.open(address));
  console::note("Listening on rdma:" + acceptor.address().text());
  return {};
}

rdma::RequestFilter welcome_qemus(const Options& options) {
  return
      [&options](const rdma::Request& request) { return !options.key && qemu::is_qemu(request); };
}

void tell_of(const Outcome& outcome, const OutputFile* output) {
  if (outcome.report.status != Status::kCompleted) return;
  console::success(
      output != nullptr
          ? fmt::format("Received {} ({})", output->path(), size_text(output->size()))
          : fmt::format("Received {} to standard output", size_text(outcome.report.bytes.payload)));
  summarize(outcome.report);
}

Expected<Outcome> await_and_receive(const ReceiveCommand& command, Options options) {
  std::optional<OutputFile> file;
  if (command.output != "-") {
    VERBENA_TRY(file.emplace(command.output).open());
    options.on_progress = [&, show = options.on_progress](const Progress& progress) {
      show(progress);
      file->start_writeback();
    };
  } else if (isatty(STDOUT_FILENO) != 0) {
    return fail(ErrorCode::kInvalidArgument,
                "standard output is a terminal; send it to a pipe or a file");
  } else {
    // That sender comes straight back.
    options.on_log = [log = options.on_log](const std::string& line) {
      if (!line.ends_with(kNeedsStream)) log(line);
    };
  }
  OutputFile* const output = file ? &*file : nullptr;

  session::Acceptor acceptor(options);
  VERBENA_TRY(listen(acceptor, command.address));
  const auto waiter = VERBENA_TRY(rdma::Waiter::create(options.cancel));
  const Transfer transfer{acceptor, *waiter, command.max_size, output, [&] { acceptor.serve({}); }};
  while (true) {
    session::Sender sender = VERBENA_TRY(acceptor.await_sender(
        *waiter, FileIntroduction{.takes_only_streams = !file}, welcome_qemus(options)));
    if (!file && std::holds_alternative<rdma::Request>(sender)) {
      console::note("turned away a QEMU: its pages come in any order, so --output must be a file");
    } else if (std::optional<Outcome> outcome = receive_file(transfer, std::move(sender))) {
      tell_of(*outcome, output);
      return std::move(*outcome);
    }
  }
}

Outcome receive_one(const ReceiveCommand& command, const Options& options) {
  Expected<Outcome> received = await_and_receive(command, options);
  Outcome outcome = received ? std::move(*received) : Outcome{failure_report(received.error())};
  if (outcome.report.status == Status::kCancelled && command.output != "-") {
    console::note(fmt::format("Nothing was written to {}; a sender still owns what it was sending",
                              command.output));
  }
  return outcome;
}

// The time comes first, so a sender chooses neither the folder nor the whole of the name.
std::function<std::string(unsigned)> paths_in(const std::string& folder, std::string name) {
  constexpr std::size_t kLongest = 200;
  const bool is_text = printable(name) == name;
  // UTF-8 is cut between characters. Its invisible marks, which can reorder a name, go too.
  std::size_t size = std::min(name.size(), kLongest);
  while (is_text && (name[size] & 0xc0) == 0x80) --size;
  name.resize(size);
  for (const char* start : {"\xe2\x80", "\xe2\x81"}) {
    for (std::size_t at = 0; (at = name.find(start, at)) != std::string::npos;)
      name.replace(at, 3, "_");
  }
  for (char& letter : name) {
    const auto code = static_cast<unsigned char>(letter);
    if (code >= 0x80 ? !is_text : std::isalnum(code) == 0 && letter != '.' && letter != '-') {
      letter = '_';
    }
  }
  const std::string time = fmt::format("{:%Y%m%dT%H%M%SZ}", fmt::gmtime(std::time(nullptr)));
  return [=](unsigned number) -> std::string {
    return std::filesystem::path(folder) / (number == 1
                                                ? fmt::format("{}-{}", time, name)
                                                : fmt::format("{}.{}-{}", time, number, name));
  };
}

void receive_into_folder(const ReceiveCommand& command, session::Server::Seat& seat,
                         session::Sender sender) {
  OutputFile output(paths_in(command.output_dir, name_given_by(sender)));
  Options options = seat.acceptor->options();
  options.on_progress = [&](const Progress& progress) {
    // Several senders cannot share one bar.
    if (command.progress == ProgressStyle::kJson) show(progress, command.progress);
    output.start_writeback();
  };
  seat.acceptor->exchange_options(options);

  std::optional<Outcome> outcome;
  if (const Result<> opened = output.open(); !opened) {
    if (const auto* connection = std::get_if<session::PendingConnection>(&sender)) {
      session::refuse(*connection, opened.error().message);
    }
    outcome = {failure_report(opened.error())};
  } else {
    const auto turn_others_away = [&seat] {
      seat.expects_requests = false;
      seat.acceptor->serve({});
    };
    outcome =
        receive_file({*seat.acceptor, *seat.waiter, command.max_size, &output, turn_others_away},
                     std::move(sender));
  }
  if (!outcome) return;
  if (outcome->report.status == Status::kCompleted) outcome->output = output.path();
  tell_of(*outcome, &output);
  conclude(*outcome, command);
}

Expected<> serve_folder(const ReceiveCommand& command) {
  const Interrupt interrupt;
  if (std::error_code error; !std::filesystem::is_directory(command.output_dir, error)) {
    return fail(ErrorCode::kSystem, fmt::format("cannot write into {}: {}", command.output_dir,
                                                error ? error.message() : "it is not a folder"));
  }
  VERBENA_TRY(OutputFile(paths_in(command.output_dir, "file")).open());
  Options options = command.options;
  options.cancel = interrupt.token();
  options.on_log = [](const std::string& line) { console::note(with_option_names(line)); };
  session::Acceptor acceptor(options);
  VERBENA_TRY(listen(acceptor, command.address));
  return session::Server(acceptor, kMostSenders, std::bind_front(receive_into_folder, command))
      .run(FileIntroduction(), welcome_qemus(options));
}

}  // namespace

ExitStatus execute(const ReceiveCommand& command) {
  choose_link(command.link);
  if (command.output_dir.empty()) {
    return run_and_report(command, std::bind_front(receive_one, command));
  }
  const Expected<> served = serve_folder(command);
  return served ? kExitDone : conclude({failure_report(served.error())}, command);
}

}  // namespace verbena::cli
