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
#include "qemu/restore/rdma_transport.hpp"
#include "qemu/restore/socket_transport.hpp"
#include "qemu/roles.hpp"
#include "rdma/address.hpp"
#include "rdma/device_choice.hpp"
#include "rdma/exposure.hpp"

namespace verbena::qemu {
namespace {

constexpr std::string_view kSocketPrefix = "unix:";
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

  Report run(const GuestLoader& loader, std::string_view address) {
    stats_.report().protocol = Protocol::kQemu;
    Expected<> outcome = guarded([&] { return restore(loader, address); });
    stats_.stop();
    if (stream_) {
      // After a failure, pages may have been counted that never left.
      const std::uint64_t carried = transport().bytes_carried();
      stats_.report().bytes.control = carried - std::min(carried, stream_->payload_in_stream());
    }
    if (outcome && is_lazy() && rdma_) outcome = guarded([&] { return leave(); });
    if (outcome) return stats_.conclude(Status::kCompleted, outcome);

    Failure& error = outcome.error();
    const bool has_left = error.code == ErrorCode::kPeerFailed;
    const bool is_in_doubt =
        (may_be_running_ && error.code == ErrorCode::kTimedOut) || (may_be_whole_ && has_left);
    if (has_left && !suspicion_.empty()) {
      error.message = suspicion_ + "; QEMU's own messages say more";
    }
    if (is_in_doubt) error.message += "; its `info status` says whether the guest runs";
    if (rdma_) rdma_->peer().give_up();
    return stats_.conclude(is_in_doubt ? Status::kInDoubt : Status::kFailed, outcome);
  }

 private:
  [[nodiscard]] bool is_lazy() const { return options_.mode == Mode::kPostcopy; }
  [[nodiscard]] const Outline& outline() const { return guest_->outline(); }
  Encoder& out() { return stream_->out(); }
  Transport& transport() { return rdma_ ? static_cast<Transport&>(*rdma_) : *socket_; }

  Expected<> restore(const GuestLoader& loader, std::string_view address) {
    if (options_.key) {
      return fail(ErrorCode::kInvalidArgument,
                  "QEMU can use no key; leave it out, and beyond loopback give `insecure`");
    }
    if (options_.verify) {
      return fail(ErrorCode::kInvalidArgument,
                  "a saved guest has no pause in which to verify it; leave out `verify`");
    }
    std::optional<SocketAddress> host;
    if (!address.starts_with(kSocketPrefix)) {
      host = VERBENA_TRY(rdma::resolve(address)).front();
      VERBENA_TRY(rdma::check_exposure(*host, options_, Protocol::kQemu));
    }
    waiter_ = VERBENA_TRY(rdma::Waiter::create(options_.cancel));
    if (!loader.consumes_input) VERBENA_TRY(load(loader));
    VERBENA_TRY(host ? connect_by_rdma(*host) : connect_to_socket(address));
    if (loader.consumes_input) VERBENA_TRY(load(loader));

    stream_.emplace(transport(), *guest_, stats_, options_);
    replies_.emplace(transport(), outline());
    VERBENA_TRY(introduce());
    return is_lazy() ? start_then_fill() : fill_then_start();
  }

  Expected<> load(const GuestLoader& loader) {
    guest_ = VERBENA_TRY(loader.load(*waiter_));
    stats_.report().page_size = outline().page_size;
    // QEMU places whole pages of the host, and wants the parts of each together.
    if (!is_lazy() || outline().page_size == memory::page_size()) return {};
    return fail(ErrorCode::kRefused,
                fmt::format("a lazy restore needs pages of this host's size, {} bytes, and the "
                            "guest's have {}; restore it by precopy",
                            memory::page_size(), outline().page_size));
  }

  Expected<> connect_by_rdma(const SocketAddress& host) {
    auto manager = VERBENA_TRY(
        rdma::ConnectionManager::open(*VERBENA_TRY(rdma::choose_library(options_, host))));
    return rdma_.emplace(std::move(manager), *waiter_, stats_, options_).connect(host);
  }

  Expected<> connect_to_socket(std::string_view address) {
    return socket_.emplace(*waiter_, stats_, options_.timeout)
        .connect(std::string(address.substr(kSocketPrefix.size())));
  }

  // Sends what is pending, which ends between two items, and waits until QEMU has accepted it.
  Expected<> confirm() {
    if (rdma_) return stream_->flush_and_confirm();
    out().command(Command::kPing, bytes_of(Be32(++last_ping_)));
    VERBENA_TRY(stream_->flush());
    return replies_->await_answer(last_ping_);
  }

  Expected<> introduce() {
    suspicion_ =
        fmt::format("QEMU refused the machine; start it with `-machine {}`, as the guest was saved",
                    outline().machine);
    out().header();
    // QEMU judges the configuration only when it sees the next item begin.
    if (is_lazy() || socket_) {
      out().command(Command::kOpenReturnPath);
    } else {
      out().start_section();
    }
    VERBENA_TRY(confirm());
    if (!is_lazy()) return {};

    suspicion_ =
        "QEMU refused postcopy; it needs `migrate_set_capability postcopy-ram on`, the right to "
        "use userfaultfd, and RAM in ordinary pages";
    const std::array<Be64, 2> page_sizes{memory::page_size(), outline().page_size};
    out().command(Command::kPostcopyAdvise, bytes_of(page_sizes));
    return confirm();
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

  Expected<> write_ram_by_rdma() {
    RamWriter& writer = ram_writer_.emplace(*stream_, rdma_->peer(), rdma_->pins_all());
    list_blocks();
    VERBENA_TRY(open_window());
    suspicion_ =
        "QEMU left while its RAM was being filled: it was killed, cannot lock that much memory, "
        "or has an x-rdma-chunk-size above 1M";
    VERBENA_TRY(writer.ask_for_blocks());
    out().end_section();

    stats_.begin_round(outline().total_size());
    out().begin_section(Tag::kPart);
    VERBENA_TRY(open_window());
    VERBENA_TRY(writer.write_all());
    out().end_section();
    return {};
  }

  Expected<> send_block_list() {
    out().start_section();
    list_blocks();
    out().end_section();
    return confirm();
  }

  Expected<> fill_then_start() {
    if (rdma_) {
      VERBENA_TRY(write_ram_by_rdma());
    } else {
      VERBENA_TRY(send_block_list());
      suspicion_ = "QEMU left while its RAM was being filled";
      stats_.begin_round(outline().total_size());
    }
    if (outline().starts_switchover) out().command(Command::kSwitchoverStart);
    out().begin_section(Tag::kEnd);
    VERBENA_TRY(add_unsent_pages());
    out().end_section();
    VERBENA_TRY(confirm());
    VERBENA_TRY(guest_->check_unchanged());

    begin_devices();
    out().put(guest_->devices());
    VERBENA_TRY(confirm());
    return start_guest();
  }

  Expected<> add_unsent_pages() {
    for (std::size_t block = 0; block < outline().blocks.size(); ++block) {
      const std::uint64_t end = outline().pages_in(block);
      for (std::uint64_t page = 0; page != end;) {
        page = VERBENA_TRY(
            stream_->add_pages(block, memory::PageRun::between(page, end), kMaxPayload / 2));
        if (page == end) break;
        VERBENA_TRY(stream_->flush());
        VERBENA_TRY(stream_->await_turn());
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
    transport().ignore_cancel();
    may_be_running_ = may_be_whole_ = true;
    suspicion_ = "QEMU left at the very end of the stream, or the link broke";
    stats_.report().downtime = stats_.time_paused();
    stats_.stop();
    if (rdma_) return end_stream(*stream_, rdma_->peer());

    out().put(Tag::kEof);
    out().put(stream_->description());
    // With suppress-vmdesc, QEMU gives its verdict and leaves without reading the description.
    if (const Expected<> sent = stream_->flush();
        !sent && sent.error().code != ErrorCode::kPeerFailed) {
      return sent;
    }
    if (VERBENA_TRY(replies_->await_verdict())) return {};
    return fail(ErrorCode::kRefused,
                "QEMU failed at the very end of the stream; its own messages say more");
  }

  Expected<> start_then_fill() {
    VERBENA_TRY(send_block_list());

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
    transport().ignore_cancel();
    may_be_running_ = true;
    VERBENA_TRY(stream_->flush());

    const auto on_running = [this] {
      stats_.report().downtime = stats_.time_paused();
      stats_.begin_postcopy(outline().total_size());
      suspicion_ = "QEMU left before it had all its memory; start another, and send the file again";
    };
    PageServer server(*stream_, *replies_, on_running);
    VERBENA_TRY(server.run());
    may_be_whole_ = true;
    suspicion_ = "QEMU left before it confirmed that it has all its memory, or the link broke";
    if (rdma_) rdma_->peer().watch_only_return_path();
    if (VERBENA_TRY(server.await_verdict())) return {};
    return fail(ErrorCode::kRefused, "QEMU failed to load its memory; its own messages say more");
  }

  Expected<> leave() {
    if (may_leave(rdma_->peer(), outline())) return {};
    if (held_ == nullptr) return leave_regardless(rdma_->peer(), stats_);
    held_->emplace(rdma_->release());
    return {};
  }

  const SendOptions& options_;
  std::optional<HeldConnections>* const held_;
  Stats stats_{options_};
  std::string suspicion_;  // The likely cause, should QEMU leave now.
  std::uint32_t last_ping_ = PageServer::kDevicesLoaded;
  bool may_be_running_ = false;
  bool may_be_whole_ = false;  // So the guest could run on without us.

  // Made in this order as the restore gets that far, and destroyed in reverse.
  std::unique_ptr<rdma::Waiter> waiter_;
  const SavedGuest* guest_ = nullptr;
  std::optional<RdmaTransport> rdma_;  // Either this or the next.
  std::optional<SocketTransport> socket_;
  std::optional<StreamWriter> stream_;
  std::optional<ReturnPath> replies_;
  std::optional<RamWriter> ram_writer_;
};

}  // namespace

Report restore(const GuestLoader& loader, std::string_view address, const SendOptions& options,
               std::optional<HeldConnections>* held) {
  return Restore(options, held).run(loader, address);
}

Report restore(int fd, std::string_view address, const SendOptions& options) {
  std::optional<SavedGuest> guest;
  const auto load = [&](const rdma::Waiter& waiter) -> Expected<const SavedGuest*> {
    guest = VERBENA_TRY(SavedGuest::index(fd, [&] { return waiter.check_cancelled(); }));
    return &*guest;
  };
  return restore(GuestLoader{load}, address, options);
}

}  // namespace verbena::qemu
