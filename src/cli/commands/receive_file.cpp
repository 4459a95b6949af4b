#include "cli/commands/receive_file.hpp"

#include <sys/stat.h>

#include "base/try.hpp"
#include "cli/commands/file_state.hpp"
#include "cli/commands/nonblocking.hpp"
#include "migration/destination/commit_refusal.hpp"
#include "migration/roles.hpp"
#include "qemu/roles.hpp"
#include "tunnel/roles.hpp"

namespace verbena::cli {
namespace {

// Room for the state of a later version, which then gets the better message.
constexpr std::size_t kMaxStateSize = 64 << 10;

const FileIntroduction& introduction_of(const session::PendingConnection& sender) {
  return *sender.introduction.target<FileIntroduction>();
}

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

Destination destination_for(OutputFile& output, std::uint64_t max_size) {
  // The file takes its name between the commit and the confirmation. A sender that has failed has
  // thus replaced nothing, even if this process is killed, and one that succeeds has its file.
  const auto publish = [&output] {
    if (const Result<> done = output.publish(); !done) throw migration::CommitRefusal{done.error()};
  };
  const auto keep_guest = [&output]() -> Result<> {
    // A guest's memory holds its secrets, so only the owner may read a new file.
    VERBENA_TRY(output.seal(S_IRUSR | S_IWUSR));
    // QEMU may have said "completed", and been quit.
    return output.publish().map_error([&](Error error) {
      if (const auto draft = output.keep_draft()) error.message += "; the data is in " + *draft;
      return error;
    });
  };
  return {
      .place = [&output](std::span<const RegionInfo> regions) { return place_in(output, regions); },
      .load_state =
          [&output](std::span<const std::byte> state) {
            return decode_file_state(state).and_then(
                [&](mode_t mode) { return output.seal(mode); });
          },
      .resume = publish,
      .max_size = max_size,
      .max_state_size = kMaxStateSize,
      .qemu = QemuFile{output.fd(), keep_guest},
  };
}

std::optional<Outcome> receive_pipe(const Transfer& transfer, session::PendingConnection sender) {
  const tunnel::Hello hello = introduction_of(sender).pipe->hello;
  const mode_t mode = hello.permissions & FileState::kPermissionBits;
  tunnel::LocalEnd end{.name = "standard output", .output = STDOUT_FILENO};
  std::optional<Nonblocking> nonblocking;
  if (OutputFile* output = transfer.output) {
    end = {.name = output->path(), .output = output->fd(), .on_output_end = [output, mode] {
             return to_expected(output->seal(mode).and_then([&] { return output->publish(); }));
           }};
  } else {
    nonblocking.emplace(STDOUT_FILENO);
  }
  end.most_output = transfer.max_size;

  tunnel::Traffic traffic(0, transfer.acceptor.options().on_progress);
  const auto outcome = tunnel::receive_stream(
      transfer.acceptor, transfer.waiter, std::move(sender), hello,
      [&]() -> Expected<tunnel::LocalEnd> { return end; }, traffic);
  if (!outcome) return std::nullopt;
  return Outcome{.report = outcome->report, .is_stream = true};
}

}  // namespace

Expected<bool> FileIntroduction::operator()(std::span<const std::byte> message) {
  if (session::is_of_a_stream(message)) {
    return pipe.emplace(tunnel::Introduction{{tunnel::Hello::Kind::kPipe}})(message);
  }
  Expected<bool> is_complete = file(message);
  if (!is_complete || !takes_only_streams) return is_complete;
  return fail(ErrorCode::kRefused,
              std::string(kNeedsStream) + (file.label ? "" : "; use a newer `verbena send`"));
}

std::string name_given_by(const session::Sender& sender) {
  const auto* connection = std::get_if<session::PendingConnection>(&sender);
  if (connection == nullptr) return "guest.state";
  const FileIntroduction& introduction = introduction_of(*connection);
  if (introduction.pipe) return introduction.pipe->hello.name;
  return introduction.file.label.value_or(migration::Label{"file"}).name;
}

std::optional<Outcome> receive_file(const Transfer& transfer, session::Sender sender) {
  auto* connection = std::get_if<session::PendingConnection>(&sender);
  if (connection != nullptr && introduction_of(*connection).pipe) {
    return receive_pipe(transfer, std::move(*connection));
  }

  const Destination destination = destination_for(*transfer.output, transfer.max_size);
  if (connection != nullptr) {
    connection->introduction = migration::Introduction(introduction_of(*connection).file);
    return Outcome{migration::receive(transfer.acceptor, transfer.waiter, std::move(*connection),
                                      destination)};
  }
  const std::optional<Report> saved = qemu::save(
      transfer.acceptor.manager(), transfer.waiter, std::get<rdma::Request>(std::move(sender)),
      destination, transfer.acceptor.options(), transfer.turn_others_away);
  return saved ? std::optional(Outcome{*saved}) : std::nullopt;
}

}  // namespace verbena::cli
