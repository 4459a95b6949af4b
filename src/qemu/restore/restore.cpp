// The source for a QEMU: a migration file becomes its running guest.
//
// QEMU never says why it gives up. So the stream goes in steps, and the step that it leaves
// unanswered names the cause.

#include <fmt/format.h>

#include "base/try.hpp"
#include "errors/guarded.hpp"
#include "qemu/restore/hang_up.hpp"
#include "qemu/restore/page_server.hpp"
#include "qemu/restore/ram_writer.hpp"
#include "qemu/roles.hpp"
#include "rdma/address.hpp"
#include "rdma/device_choice.hpp"
#include "rdma/exposure.hpp"

namespace verbena::qemu {
namespace {

// A QEMU that expects no return path leaves the request for one unanswered.
constexpr std::chrono::milliseconds kReturnPathPatience(5000);
constexpr std::size_t kBlocksShown = 8;

std::string describe_ram(const Outline& outline) {
  std::string text;
  for (const Block& block :
       std::span(outline.blocks).first(std::min(outline.blocks.size(), kBlocksShown))) {
    text += fmt::format("{}{} of {} KiB", text.empty() ? "" : ", ", block.name, block.size >> 10);
  }
  return outline.blocks.size() > kBlocksShown ? text + ", and more" : text;
}

class Restore {
 public:
  Restore(const SendOptions& options, std::optional<HeldConnections>* held)
      : options_(options), held_(held) {}

  Report run(int fd, std::string_view address) {
    stats_.report().protocol = Protocol::kQemu;
    Expected<> outcome = guarded([&] { return restore(fd, address); });
    stats_.stop();
    if (stream_)
      stats_.report().bytes.control = peer_->bytes_carried() - stream_->payload_in_stream();
    if (outcome && is_lazy()) outcome = guarded([&] { return leave(); });
    if (outcome) return stats_.conclude(Status::kCompleted, outcome);

    Failure& error = outcome.error();
    const bool has_left = error.code == ErrorCode::kPeerFailed;
    const bool is_in_doubt =
        (may_be_running_ && error.code == ErrorCode::kTimedOut) || (may_be_whole_ && has_left);
    if (has_left && !suspicion_.empty()) {
      error.message = suspicion_ + "; QEMU's own messages say more";
    }
    if (is_in_doubt) error.message += "; its `info status` says whether the guest runs";
    if (peer_) peer_->give_up();
    return stats_.conclude(is_in_doubt ? Status::kInDoubt : Status::kFailed, outcome);
  }

 private:
  [[nodiscard]] bool is_lazy() const { return options_.mode == Mode::kPostcopy; }
  [[nodiscard]] const Outline& outline() const { return guest_->outline(); }
  Encoder& out() { return stream_->out(); }

  Expected<> restore(int fd, std::string_view address) {
    if (options_.key) {
      return fail(ErrorCode::kInvalidArgument,
                  "QEMU can use no key; leave it out, and beyond loopback give `insecure`");
    }
    if (options_.verify) {
      return fail(ErrorCode::kInvalidArgument,
                  "a saved guest has no pause in which to verify it; leave out `verify`");
    }
    const std::vector<SocketAddress> peers = VERBENA_TRY(rdma::resolve(address));
    VERBENA_TRY(rdma::check_exposure(peers.front(), options_, Protocol::kQemu));
    waiter_ = VERBENA_TRY(rdma::Waiter::create(options_.cancel));
    // A QEMU that gets half a guest exits, so the file is checked before it is disturbed.
    guest_ = VERBENA_TRY(SavedGuest::index(fd, [&] { return waiter_->check_cancelled(); }));
    stats_.report().page_size = outline().page_size;
    VERBENA_TRY(connect(peers.front()));
    stream_.emplace(*peer_, *guest_, stats_, options_);
    VERBENA_TRY(introduce());
    return is_lazy() ? start_then_fill() : fill_then_start();
  }

  Expected<> connect(const SocketAddress& address) {
    manager_ = VERBENA_TRY(rdma::ConnectionManager::open(
        *VERBENA_TRY(rdma::choose_library(options_.device, address))));
    peer_.emplace(*manager_, *waiter_, stats_, options_.timeout);
    const Time start = Clock::now();
    VERBENA_TRY(add_channel(address, nullptr, options_.timeout));
    const rdma::Connection& main = peer_->main().connection();
    stats_.connected(main, start);
    const std::optional<Handshake> answer = record_at<Handshake>(main.answer());
    pin_all_ = options_.pin_all && answer && answer->pins_all();
    if (!is_lazy()) return {};

    // QEMU takes a request that comes before it has seen the first one established for a failure.
    VERBENA_TRY(peer_->await([&] { return peer_->main().is_peer_ready(); }));
    Expected<> added =
        add_channel(address, main.domain(), std::min(kReturnPathPatience, options_.timeout));
    if (added || added.error().code == ErrorCode::kCancelled ||
        added.error().code == ErrorCode::kSystem)
      return added;
    return fail(ErrorCode::kRefused,
                "QEMU takes no return path; start it with `-incoming defer`, and give it "
                "`migrate_set_capability postcopy-ram on` before `migrate_incoming`");
  }

  Expected<> add_channel(const SocketAddress& address,
                         std::shared_ptr<rdma::ProtectionDomain> domain,
                         std::chrono::milliseconds patience) {
    const Time deadline = Clock::now() + patience;
    auto channel = VERBENA_TRY(Channel::create(
        VERBENA_TRY(rdma::Connection::towards(*manager_, address, *waiter_, deadline)),
        std::move(domain)));
    const Handshake handshake = Handshake::with(options_.pin_all && !is_lazy());
    VERBENA_TRY(channel->connection().connect(bytes_of(handshake), *waiter_, deadline));
    peer_->add(std::move(channel));
    return {};
  }

  Expected<> introduce() {
    suspicion_ =
        fmt::format("QEMU refused the machine; start it with `-machine {}`, as the guest was saved",
                    outline().machine);
    out().header();
    // QEMU judges the configuration only when it sees the next item begin.
    if (is_lazy()) {
      out().command(Command::kOpenReturnPath);
    } else {
      out().start_section();
    }
    VERBENA_TRY(stream_->flush_and_confirm());
    if (!is_lazy()) return {};

    suspicion_ =
        "QEMU refused postcopy; it needs `migrate_set_capability postcopy-ram on`, the right to "
        "use userfaultfd, and RAM in ordinary pages";
    const std::array<Be64, 2> page_sizes{memory::page_size(), outline().page_size};
    out().command(Command::kPostcopyAdvise, bytes_of(page_sizes));
    return stream_->flush_and_confirm();
  }

  void list_blocks() {
    suspicion_ = fmt::format(
        "QEMU refused the RAM; start it with the same -m and devices as the guest was saved with: "
        "{}",
        describe_ram(outline()));
    out().block_list();
  }

  Expected<> open_window() {
    out().put(record::kHook);
    return stream_->flush_and_confirm();
  }

  Expected<> fill_then_start() {
    RamWriter& writer = ram_writer_.emplace(*stream_, pin_all_);
    list_blocks();
    VERBENA_TRY(open_window());
    suspicion_ =
        "QEMU left while its RAM was being filled: it was killed, or cannot lock that much memory";
    VERBENA_TRY(writer.ask_for_blocks());
    out().end_section();

    stats_.begin_round(outline().total_size());
    out().begin_section(Tag::kPart);
    VERBENA_TRY(open_window());
    VERBENA_TRY(writer.write_all());
    out().end_section();
    if (outline().starts_switchover) out().command(Command::kSwitchoverStart);
    out().begin_section(Tag::kEnd);
    VERBENA_TRY(add_unsent_pages());
    out().end_section();
    VERBENA_TRY(stream_->flush_and_confirm());
    VERBENA_TRY(guest_->check_unchanged());

    begin_devices();
    out().put(guest_->devices());
    VERBENA_TRY(stream_->flush_and_confirm());
    return start_guest();
  }

  Expected<> add_unsent_pages() {
    for (std::size_t block = 0; block < outline().blocks.size(); ++block) {
      const std::uint64_t end = outline().pages_in(block);
      for (std::uint64_t page = 0; page != end;) {
        page = VERBENA_TRY(
            stream_->add_pages(block, memory::PageRun::between(page, end), kMaxPayload / 2));
        if (page != end) VERBENA_TRY(stream_->flush());
      }
    }
    return {};
  }

  void begin_devices() {
    suspicion_ =
        "QEMU refused the device state; start the same version or a later one, with the same "
        "devices and -cpu as the guest was saved with";
    stats_.paused();
  }

  // QEMU has read every device, and runs the guest once it has read the end.
  Expected<> start_guest() {
    peer_->ignore_cancel();
    may_be_running_ = may_be_whole_ = true;
    suspicion_ = "QEMU left at the very end of the stream, or the link broke";
    stats_.report().downtime = stats_.time_paused();
    stats_.stop();
    return end_stream(*stream_);
  }

  Expected<> start_then_fill() {
    out().start_section();
    list_blocks();
    out().end_section();
    VERBENA_TRY(stream_->flush_and_confirm());

    begin_devices();
    Encoder package(outline());
    package.command(Command::kPostcopyListen);
    package.put(guest_->devices());
    package.command(Command::kPing, bytes_of(Be32(PageServer::kDevicesLoaded)));
    package.command(Command::kPostcopyRun);
    if (outline().starts_switchover) out().command(Command::kSwitchoverStart);
    // Its RAM is empty already, but without a discard QEMU would load the pages as in precopy.
    for (const Block& block : outline().blocks) out().discard(block);
    out().command(Command::kPackaged, bytes_of(Be32(static_cast<std::uint32_t>(package.size()))));
    out().put(package.bytes());
    VERBENA_TRY(waiter_->check_cancelled());
    peer_->ignore_cancel();
    may_be_running_ = true;
    VERBENA_TRY(stream_->flush());

    const auto on_running = [this] {
      stats_.report().downtime = stats_.time_paused();
      stats_.begin_postcopy(outline().total_size());
      suspicion_ = "QEMU left before it had all its memory; start another, and send the file again";
    };
    PageServer server(*stream_, on_running);
    VERBENA_TRY(server.run());
    may_be_whole_ = true;
    suspicion_ = "QEMU left before it confirmed that it has all its memory, or the link broke";
    if (VERBENA_TRY(server.await_verdict())) return {};
    return fail(ErrorCode::kRefused, "QEMU failed to load its memory; its own messages say more");
  }

  Expected<> leave() {
    if (may_leave(*peer_, outline())) return {};
    if (held_ == nullptr) return leave_regardless(*peer_, stats_);
    held_->emplace(std::move(manager_), peer_->take_channels());
    return {};
  }

  const SendOptions& options_;
  std::optional<HeldConnections>* const held_;
  Stats stats_{options_};
  std::string suspicion_;  // The likely cause, should QEMU leave now.
  bool pin_all_ = false;
  bool may_be_running_ = false;
  bool may_be_whole_ = false;  // So the guest could run on without us.

  // Made in this order as the restore gets that far, and destroyed in reverse.
  std::unique_ptr<rdma::Waiter> waiter_;
  std::optional<SavedGuest> guest_;
  std::unique_ptr<rdma::ConnectionManager> manager_;
  std::optional<Peer> peer_;
  std::optional<StreamWriter> stream_;
  std::optional<RamWriter> ram_writer_;
};

}  // namespace

Report restore(int fd, std::string_view address, const SendOptions& options,
               std::optional<HeldConnections>* held) {
  return Restore(options, held).run(fd, address);
}

}  // namespace verbena::qemu
