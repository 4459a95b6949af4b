// The destination of a QEMU: its guest becomes a migration file.

#include <unistd.h>

#include <fmt/format.h>

#include "base/try.hpp"
#include "errors/guarded.hpp"
#include "memory/size_limit.hpp"
#include "qemu/format/parser.hpp"
#include "qemu/roles.hpp"
#include "qemu/save/file_writer.hpp"
#include "qemu/save/registration.hpp"
#include "qemu/save/switchover_ack.hpp"

namespace verbena::qemu {
namespace {

// A caller that has sent no stream by then gives way to any other.
constexpr std::chrono::seconds kFirstWord(5);

class Save : public StreamReader {
 public:
  Save(rdma::ConnectionManager& manager, const rdma::Waiter& waiter, const Destination& destination,
       const Options& options, std::function<void()> turn_others_away)
      : manager_(manager),
        waiter_(waiter),
        file_(destination.qemu.value()),
        max_size_(destination.max_size),
        options_(options),
        turn_others_away_(std::move(turn_others_away)) {}

  std::optional<Report> run(rdma::Request request) {
    const SocketAddress caller = request.peer;
    Expected<> outcome = guarded([&] { return meet(std::move(request)); });
    if (outcome) outcome = guarded([&] { return take_guest(); });
    // 7.2 with return-path leaves by itself, before or just after its first bytes.
    if (!outcome && outcome.error().code != ErrorCode::kCancelled &&
        (!has_begun_ || lacks_return_path())) {
      const std::string cause = printable(outcome.error().message);
      stats_.notice(
          outcome.error().code == ErrorCode::kSystem
              ? fmt::format("turned away {}: {}", caller.text(), cause)
              : fmt::format(
                    "turned away {}: it spoke like a QEMU, but sent no guest ({}); 7.2 does "
                    "that until `migrate_set_capability return-path off` and `multifd off`",
                    caller.text(), cause));
      return std::nullopt;
    }
    if (!outcome) outcome = tl::unexpected(give_up(outcome.error()));
    Report& report = stats_.report();
    report.bytes = {report.pages.normal * outline_.page_size, peer_.bytes_carried()};
    return stats_.conclude(outcome ? Status::kCompleted : Status::kFailed, outcome);
  }

 private:
  [[nodiscard]] bool lacks_return_path() const {
    return uses_return_path_ && !peer_.has_return_path();
  }

  Expected<> meet(rdma::Request request) {
    const Time start = Clock::now();
    VERBENA_TRY(accept(std::move(request)));
    Channel& main = peer_.main();
    VERBENA_TRY(await_caller([&] { return main.connection().is_established(); }));
    main.send(Type::kReady);
    VERBENA_TRY(await_caller([&] { return main.has_message(); }));
    VERBENA_TRY(take_stream_bytes(main.take_message()));
    has_begun_ = true;
    stats_.report().protocol = Protocol::kQemu;
    stats_.connected(main.connection(), start);
    if (options_.pin_all && !pin_all_) {
      stats_.notice("registering on demand: only QEMU can ask for pin-all, with rdma-pin-all");
    }
    return {};
  }

  Expected<> await_caller(const std::function<bool()>& has_spoken) {
    VERBENA_TRY(peer_.sleep_until(
        Clock::now() + std::min<Clock::duration>(kFirstWord, options_.timeout / 2), has_spoken));
    VERBENA_TRY(peer_.await([&] { return has_spoken() || manager_.has_requests(); }));
    if (!has_spoken()) return fail(ErrorCode::kTimedOut, "another sender is waiting");
    return {};
  }

  Expected<> accept(rdma::Request request) {
    pin_all_ = record_at<Handshake>(request.private_data)->pins_all();
    auto channel = VERBENA_TRY(
        Channel::create(rdma::Connection::adopt(manager_, std::move(request)), domain_));
    domain_ = channel->connection().domain();
    VERBENA_TRY(channel->connection().accept(bytes_of(Acceptance{Handshake::with(pin_all_)})));
    peer_.add(std::move(channel));
    return {};
  }

  // Nothing announces the return path: it is the same host's next request, before any stream.
  void serve_requests() {
    if (has_begun_) return turn_others_away_();
    if (peer_.has_return_path()) return;
    const std::string host = peer_.main().connection().peer().ip_text();
    std::optional<rdma::Request> second = manager_.take_request([&](const rdma::Request& request) {
      return is_qemu(request) && request.peer.ip_text() == host;
    });
    if (!second) return;
    // QEMU sees a failure as a refusal.
    if (const Expected<> accepted = accept(std::move(*second)); !accepted) {
      stats_.notice("turned away QEMU's return path: " + printable(accepted.error().message));
    }
  }

  Expected<> take_guest() {
    const off_t start = lseek(file_.fd, 0, SEEK_CUR);
    VERBENA_TRY(parse_stream(*this, outline_));
    const Bytes tail = VERBENA_TRY(take_tail());
    has_whole_stream_ = true;
    VERBENA_TRY(settle_page_size(View(tail).subspan(find_end(tail).value()), start));
    VERBENA_TRY(write_tail(file_.fd, outline_, tail));
    VERBENA_TRY(check_qemu_agrees());
    if (file_.keep) VERBENA_TRY(file_.keep());
    is_kept_ = true;
    stats_.report().downtime = stats_.time_paused();
    stats_.stop();
    peer_.ignore_cancel();
    return uses_return_path_ ? shut() : Expected<>();
  }

  // The RAM was written before the description came, on the guess of 4 KiB pages.
  Expected<> settle_page_size(View description, off_t start) {
    const std::optional<std::uint64_t> size = VERBENA_TRY(described_page_size(description));
    const auto is_machine = [this](const char* name) { return outline_.machine.starts_with(name); };
    // The machines that are too old to give their name are x86's too.
    if (!size && !outline_.states_page_size && !outline_.machine.empty() &&
        std::ranges::none_of(std::array{"pc", "isapc", "microvm", "virt"}, is_machine)) {
      return fail(ErrorCode::kRefused,
                  "the stream does not say how large the guest's pages are; start QEMU with "
                  "-machine suppress-vmdesc=off, and enter `cont` if it has paused the guest");
    }
    if (!size || !VERBENA_TRY(adopt_page_size(outline_, *size))) return {};
    if (start < 0 || ftruncate(file_.fd, start) != 0 || lseek(file_.fd, start, SEEK_SET) < 0) {
      return fail(
          ErrorCode::kRefused,
          fmt::format("a guest with pages of {} bytes can be saved only to an ordinary file",
                      *size));
    }
    stats_.report().page_size = *size;
    return store_ram();
  }

  // A guest that runs on makes its file stale, so that must not replace an older one.
  Expected<> check_qemu_agrees() {
    if (uses_return_path_) {
      VERBENA_TRY(peer_.await([&] { return peer_.return_path().is_peer_ready(); }));
    }
    return check_no_error_reported();
  }

  Expected<> check_no_error_reported() {
    for (Channel* channel : {&peer_.main(), &peer_.return_path()}) {
      channel->poll();
      if (channel->has_reported_error()) return channel->health();
    }
    return {};
  }

  // The device state has no length: the description ends it, or else QEMU's leaving.
  Expected<Bytes> take_tail() {
    Bytes tail;
    while (!find_described_end(tail)) {
      const Expected<View> more = look();
      if (!more && find_end(tail)) {
        if (!uses_return_path_ && more.error().code == ErrorCode::kPeerFailed) break;
        if (more.error().code == ErrorCode::kTimedOut) {
          return fail(ErrorCode::kRefused,
                      "the stream's end cannot be told without its description; start QEMU with "
                      "-machine suppress-vmdesc=off, or turn return-path off");
        }
      }
      if (!more) return tl::unexpected(more.error());
      if (more->size() > kMaxDeviceState - tail.size()) {
        return fail(ErrorCode::kRefused, "the device state is longer than the 1 GiB allowed");
      }
      tail.insert(tail.end(), more->begin(), more->end());
      consume(more->size());
    }
    return tail;
  }

  Expected<> reply(Reply kind, View payload = {}) {
    Encoder out(outline_);
    out.put(static_cast<std::uint16_t>(kind));
    out.put(static_cast<std::uint16_t>(payload.size()));
    out.put(payload);
    return peer_.send(peer_.return_path(), Type::kStream, out.bytes());
  }

  Expected<> shut() {
    VERBENA_TRY(reply(Reply::kShut, bytes_of(Be32(0))));
    // QEMU fails if it sees the connection end before it has read this, so it leaves first.
    const Expected<> left = peer_.await([] { return false; });
    return left.error().code == ErrorCode::kPeerFailed ? check_no_error_reported() : left;
  }

  Failure give_up(Failure error) {
    peer_.give_up();
    if (is_kept_) {
      error.message = fmt::format(
          "the file is whole, but QEMU did not complete its migration ({}), so its guest may have "
          "run on and changed its disks; see its `info migrate`",
          error.message);
    } else if (error.code == ErrorCode::kPeerFailed) {
      error.message = fmt::format(
          "QEMU left before the guest was saved ({}): its migration was cancelled or failed, or it "
          "was killed; see its `info migrate`",
          error.message);
      if (switchover_ack_ && switchover_ack_->was_guessed()) {
        error.message +=
            "; it took so long that it seemed to wait for a switchover-ack, and 11.1 fails on one "
            "that it does not expect: raise the time-out, or turn return-path off";
      }
      // It then writes past the chunk that it asked for, which only breaks the connection.
      if (is_in_window_ && !pin_all_ && !peer_.main().has_reported_error()) {
        error.message +=
            "; if its x-rdma-chunk-size is above 1M, set that back or turn rdma-pin-all on";
      }
    } else if (has_whole_stream_ && !uses_return_path_) {
      error.message +=
          "; QEMU says completed all the same, but still has the guest: tell it `cont`";
    }
    return error;
  }

  Expected<> take_stream_bytes(Message message) {
    if (message.type != Type::kStream || message.payload.empty()) {
      return violation("something else where the stream should go on");
    }
    message_ = std::move(message.payload);
    unread_ = message_;
    return {};
  }

  Expected<View> look() override {
    if (unread_.empty()) VERBENA_TRY(take_stream_bytes(VERBENA_TRY(peer_.receive())));
    return unread_;
  }

  void consume(std::size_t size) override { unread_ = unread_.subspan(size); }

  Expected<> on_return_path() override {
    uses_return_path_ = true;
    return {};
  }

  // Not checked sooner, since postcopy also opens a return path, and has the better message.
  Expected<> on_blocks() override {
    if (lacks_return_path()) return fail(ErrorCode::kRefused, "it has made no return path");
    VERBENA_TRY(check_size(outline_.total_size(), max_size_));
    if (pin_all_) VERBENA_TRY(domain_->check_pin_all(outline_.total_size()));
    if (uses_return_path_) {
      switchover_ack_.emplace(outline_.machine_version(), options_.timeout, Clock::now());
    }
    for (const Block& block : outline_.blocks) {
      ram_.push_back(VERBENA_TRY(RamBlock::create(*domain_, block.size)));
    }
    stats_.report().page_size = outline_.page_size;
    stats_.begin_round(outline_.total_size());
    return {};
  }

  Expected<> on_data_page(std::size_t block, std::uint64_t page) override {
    return read(ram_[block].open_for_writing({page * outline_.page_size, outline_.page_size}));
  }

  void on_zero_page(std::size_t block, std::uint64_t page) override {
    ram_[block].clear({page * outline_.page_size, outline_.page_size});
  }

  Expected<> on_hook(Tag section) override {
    if (!unread_.empty()) return violation("stream bytes after a hook");
    if (section == Tag::kEnd) note_pause();
    is_in_window_ = true;
    VERBENA_TRY(serve_window(peer_, ram_, pin_all_, stats_));
    is_in_window_ = false;
    if (section == Tag::kEnd) return {};
    for (RamBlock& block : ram_) {
      const std::uint64_t arrived = section == Tag::kPart ? block.sweep() : 0;
      if (arrived != 0) stats_.landed({.payload = arrived, .covered = arrived});
    }
    if (switchover_ack_ && switchover_ack_->handle_section(stats_.take_advance(), Clock::now())) {
      return reply(Reply::kSwitchoverAck);
    }
    return {};
  }

  // QEMU cannot finish while we ask for nothing, so a full disk still leaves its guest running.
  Expected<> on_ram_complete() override {
    note_pause();
    return store_ram();
  }

  Expected<> store_ram() {
    stats_.report().pages = VERBENA_TRY(
        write_ram(file_.fd, outline_, ram_, [this] { return waiter_.check_cancelled(); }));
    return {};
  }

  // QEMU lets its guest change a page as soon as the WRITE is posted.
  Expected<> on_ram_without_end() override {
    return fail(ErrorCode::kRefused,
                "a background snapshot cannot be taken over RDMA; migrate again after "
                "`migrate_set_capability background-snapshot off`");
  }

  void note_pause() {
    if (!std::exchange(is_paused_, true)) stats_.paused();
  }

  rdma::ConnectionManager& manager_;
  const rdma::Waiter& waiter_;
  const QemuFile& file_;
  const std::uint64_t max_size_;
  const Options& options_;
  const std::function<void()> turn_others_away_;
  Stats stats_{options_};
  Outline outline_;
  Bytes message_;
  View unread_;  // Of `message_`.
  bool pin_all_ = false;
  bool has_begun_ = false;
  bool uses_return_path_ = false;
  bool is_paused_ = false;
  bool is_in_window_ = false;
  bool has_whole_stream_ = false;
  bool is_kept_ = false;
  std::optional<SwitchoverAck> switchover_ack_;

  // Members die bottom-up, so QEMU loses its connections before the memory goes.
  std::shared_ptr<rdma::ProtectionDomain> domain_;
  std::vector<RamBlock> ram_;
  Peer peer_{manager_, waiter_, stats_, options_.timeout, [this] { serve_requests(); }};
};

}  // namespace

bool is_qemu(const rdma::Request& request) {
  const std::optional<Handshake> handshake = record_at<Handshake>(request.private_data);
  return handshake && handshake->version == Handshake::kVersion;
}

std::optional<Report> save(rdma::ConnectionManager& manager, const rdma::Waiter& waiter,
                           rdma::Request request, const Destination& destination,
                           const Options& options, const std::function<void()>& turn_others_away) {
  return Save(manager, waiter, destination, options, turn_others_away).run(std::move(request));
}

}  // namespace verbena::qemu
