#include "device/roce/udp/receiver.hpp"

#include <linux/sock_diag.h>
#include <netinet/udp.h>
#include <sys/epoll.h>
#include <sys/syscall.h>

#include "device/os/annotations.hpp"
#include "device/os/diagnostics.hpp"
#include "device/roce/udp/capture.hpp"
#include "device/roce/udp/control_messages.hpp"
#include "device/verbs/completion_queue.hpp"
#include "device/verbs/hooks.hpp"

namespace verbena::device::roce {
namespace {

constexpr std::size_t kBatch = 8;
constexpr std::size_t kLargestDatagram = 64 << 10;  // The kernel joins a flow's packets up to this.
constexpr int kBatchesPerTurn = 256;
constexpr std::size_t kMostActions = 1024;
constexpr std::size_t kMostBusyQueuePairs = 256;
// Input can wait twice this long when a program stops polling without asking for an event.
constexpr auto kPollingReview = std::chrono::milliseconds(1);
// So many batches in a row show that the peers no longer count on an unattended target.
constexpr int kPassiveCredit = 16;

using MemoryInfo = std::array<std::uint32_t, SK_MEMINFO_VARS>;

MemoryInfo memory_of(int socket) {
  MemoryInfo info{};
  socklen_t size = sizeof info;
  getsockopt(socket, SOL_SOCKET, SO_MEMINFO, info.data(), &size);
  return info;
}

// Nothing if it was sent to a whole network, which only a socket on every address hears.
std::optional<Envelope> envelope_of(msghdr& message, const SocketAddress& bound) {
  const SocketAddress sender = *SocketAddress::from(static_cast<sockaddr*>(message.msg_name));
  Envelope envelope{to_gid(sender), to_gid(bound), sender.port()};
  const auto number = [&](int level, int type) {
    return static_cast<std::uint8_t>(control_value<int>(message, level, type).value_or(0));
  };
  if (bound.family() == AF_INET) {
    envelope.traffic_class = control_value<std::uint8_t>(message, IPPROTO_IP, IP_TOS).value_or(0);
    envelope.hop_limit = number(IPPROTO_IP, IP_TTL);
    if (const auto info = control_value<in_pktinfo>(message, IPPROTO_IP, IP_PKTINFO)) {
      if (info->ipi_addr.s_addr != info->ipi_spec_dst.s_addr) return std::nullopt;
      std::memcpy(&envelope.destination[12], &info->ipi_addr, 4);
    }
  } else {
    envelope.traffic_class = number(IPPROTO_IPV6, IPV6_TCLASS);
    envelope.hop_limit = number(IPPROTO_IPV6, IPV6_HOPLIMIT);
    if (const auto info = control_value<in6_pktinfo>(message, IPPROTO_IPV6, IPV6_PKTINFO)) {
      if (IN6_IS_ADDR_MULTICAST(&info->ipi6_addr)) return std::nullopt;
      envelope.destination = std::bit_cast<Gid>(info->ipi6_addr);
    }
  }
  return envelope;
}

}  // namespace

void drop_packet(const Envelope& envelope, std::string_view what, Drop why) {
  count_dropped_packet();
  if (!is_checking()) return;
  explain("drops a packet", what, " from ", to_address(envelope.source).ip_text(), ": ", why);
}

void drop_packet(const Arrival& arrival, Drop why) {
  const Packet& packet = arrival.packet;
  drop_packet(arrival.envelope,
              is_checking()
                  ? concat(" with PSN ", packet.psn, " for queue pair ", Hex{packet.destination})
                  : "",
              why);
}

bool admit_packet(Arrival& arrival) {
  Drop drop = decode(arrival.bytes, arrival.packet);
  if (!check_icrc(arrival.envelope, arrival.bytes)) {
    arrival.envelope.id = 0;
    if (drop == nullptr) drop = "its ICRC is wrong: it is damaged, or an address was translated";
  }
  if (drop != nullptr) drop_packet(arrival.envelope, "", drop);
  return drop == nullptr;
}

struct Receiver::Buffers {
  explicit Buffers(std::size_t size_of_each)
      : space(std::make_unique_for_overwrite<std::byte[]>(kBatch * size_of_each)) {
    for (std::size_t i = 0; i < kBatch; ++i) {
      pieces[i] = {&space[i * size_of_each], size_of_each};
      prepare(i);
    }
  }

  void prepare(std::size_t i) {
    messages[i].msg_hdr = {&senders[i], sizeof senders[i], &pieces[i], 1};
    controls[i].receive_with(messages[i].msg_hdr);
  }

  std::unique_ptr<std::byte[]> space;
  std::array<iovec, kBatch> pieces;
  std::array<sockaddr_in6, kBatch> senders;
  std::array<ControlMessages, kBatch> controls;
  std::array<mmsghdr, kBatch> messages;
};

Receiver::Receiver(PrivateFd socket, const SocketAddress& address, std::shared_ptr<Sink> sink,
                   bool is_for_bulk)
    : address_(address),
      buffer_size_(memory_of(socket.get())[SK_MEMINFO_RCVBUF]),
      is_for_bulk_(is_for_bulk),
      socket_(std::move(socket)),
      sink_(std::move(sink)),
      // Whatever is cut short there is too long for a packet.
      buffers_(std::make_shared<Buffers>(is_for_bulk ? kLargestDatagram : kMaxPacket + 4)),
      drops_(memory_of(socket_.get())[SK_MEMINFO_DROPS]) {}

std::shared_ptr<Receiver> Receiver::start(PrivateFd socket, const SocketAddress& address,
                                          std::shared_ptr<Sink> sink, bool is_for_bulk) {
  const int fd = socket.get();
  auto receiver =
      std::make_shared<Receiver>(std::move(socket), address, std::move(sink), is_for_bulk);
  receiver->watch(fd, EPOLLIN);
  return receiver;
}

void Receiver::after_input(std::function<void()> action) {
  {
    const std::scoped_lock lock(mutex_);
    if (actions_.size() < kMostActions) actions_.push_back(std::move(action));
    has_actions_ = true;
  }
  on_wake();
}

void Receiver::close() {
  is_closed_ = true;
  on_wake();
}

void Receiver::on_wake() {
  if ((service_.fetch_or(kBusy | kAgain) & kBusy) == 0) serve_until_done(false);
}

bool Receiver::poll() {
  if (is_closed_ || is_inherited()) return false;
  unsigned idle = 0;
  if (service_.compare_exchange_strong(idle, kBusy)) serve_until_done(true);
  return true;
}

bool Receiver::stop_polling() {
  if (is_closed_ || is_inherited()) return false;
  if (is_polled_) on_wake();
  return true;
}

// A closed receiver stays busy for good.
void Receiver::serve_until_done(bool is_poll) {
  for (;; is_poll = false) {
    if (!is_poll) service_ = kBusy;
    try {
      if (!is_closed_) is_poll ? serve_poll() : serve_wake();
    } catch (const VerbsError& failure) {
      explain("drops packets with ", error_name(failure.error), ": ", describe(failure));
      service_ |= kAgain;
    } catch (const std::bad_alloc&) {
      service_ |= kAgain;  // The packets are lost, and will come again.
    }
    if (is_closed_) break;
    unsigned done = kBusy;
    if (service_.compare_exchange_strong(done, 0)) return;
  }
  unwatch(socket_.get());  // Closing would not do, since other processes hold the socket too.
  socket_.reset();
  sink_.reset();
  buffers_.reset();
  arrivals_ = {};
}

void Receiver::serve_poll() {
  was_polled_lately_ = true;
  const bool has_more = read_batch();
  if (!is_polled_ && !needs_wake_ups()) set_polled(true);
  if (is_polled_ ? needs_wake_ups() : has_more) service_ |= kAgain;
}

void Receiver::serve_wake() {
  if (const auto now = Clock::now(); is_polled_) {
    const bool is_due = now >= next_review_;
    if (needs_wake_ups() || (is_due && !std::exchange(was_polled_lately_, false))) {
      set_polled(false);
    } else {
      if (is_due) next_review_ = now + kPollingReview;
      wake_at(next_review_);
    }
  }
  std::unique_lock lock(mutex_);
  const auto actions = std::exchange(actions_, {});
  has_actions_ = false;
  lock.unlock();

  int batches = 0;
  for (bool has_more = true; has_more && !is_closed_ && batches < kBatchesPerTurn; ++batches) {
    has_more = read_batch();
    if (batches == 0 && actions.empty() && !arrivals_.empty()) linger();
  }
  if (batches == kBatchesPerTurn) wake_soon();
  for (const auto& action : actions) action();
}

void Receiver::linger() {
  const auto must_leave = [this] { return is_closed_ || has_actions_ || passive_credit_ == 0; };
  if (is_polled_ || must_leave()) return;
  // Watching the socket again wakes a worker if anything has come.
  lingering_.run(
      [this](bool is_quiet) { watch(socket_.get(), is_quiet ? 0 : std::uint32_t{EPOLLIN}); },
      [this] { return read_batch() || !arrivals_.empty(); }, must_leave);
}

// Any thread that has armed a queue may be asleep, and which packet it waits for is not known.
bool Receiver::needs_wake_ups() const {
  return passive_credit_ != 0 || CompletionQueue::is_any_armed();
}

void Receiver::set_polled(bool is_polled) {
  is_polled_ = is_polled;
  watch(socket_.get(), is_polled ? 0 : std::uint32_t{EPOLLIN});
  if (is_polled) wake_at(next_review_ = Clock::now() + kPollingReview);
}

// False if it has emptied the socket.
bool Receiver::read_batch() {
  Buffers& buffers = *buffers_;
  // Looking for a second datagram would delay a lone one.
  const int most = is_polled_ && is_dry_ ? 1 : int{kBatch};
  const auto count = static_cast<int>(
      syscall(SYS_recvmmsg, socket_.get(), buffers.messages.data(), most, 0, nullptr));
  PacketOrder::on_arrival();
  const bool is_full = count == most;
  is_dry_ = count <= 0;

  arrivals_.clear();
  std::size_t bytes = 0;
  for (int i = 0; i < count; ++i) {
    const auto* start = static_cast<const std::byte*>(buffers.pieces[i].iov_base);
    split(buffers.messages[i].msg_hdr, {start, buffers.messages[i].msg_len});
    bytes += buffers.messages[i].msg_len;
    buffers.prepare(i);
  }
  if (!arrivals_.empty()) {
    const bool is_busy = is_for_bulk_ && (count == kBatch || bytes > buffer_size_ / 4);
    const bool is_passive = sink_->take(arrivals_, is_busy && is_crowded(bytes));
    passive_credit_ = is_passive ? kPassiveCredit : std::max(passive_credit_ - 1, 0);
  }
  if (is_full || busy_queue_pairs_.empty()) return is_full;

  const bool has_overflowed = std::exchange(has_overflowed_, false);
  for (const std::uint32_t number : std::exchange(busy_queue_pairs_, {})) {
    if (has_overflowed) sink_->on_overflow(number);
  }
  return false;
}

void Receiver::split(msghdr& message, Bytes datagram) {
  const std::optional<Envelope> envelope = envelope_of(message, address_);
  if (!envelope) return;
  const std::size_t each = control_value<int>(message, SOL_UDP, UDP_GRO).value_or(INT32_MAX);
  do {
    Arrival& arrival = arrivals_.emplace_back();
    arrival.envelope = *envelope;
    arrival.bytes = datagram.first(std::min(each, datagram.size()));
    datagram = datagram.subspan(arrival.bytes.size());
    const bool is_sound = admit_packet(arrival);
    if (Capture* capture = Capture::instance()) capture->received(arrival.envelope, arrival.bytes);
    if (!is_sound) arrivals_.pop_back();
  } while (!datagram.empty());
}

bool Receiver::is_crowded(std::size_t bytes_just_read) {
  for (const Arrival& arrival : arrivals_) {
    const std::uint32_t number = arrival.packet.destination;
    if (busy_queue_pairs_.size() < kMostBusyQueuePairs &&
        std::ranges::find(busy_queue_pairs_, number) == busy_queue_pairs_.end()) {
      busy_queue_pairs_.push_back(number);
    }
  }
  const MemoryInfo memory = memory_of(socket_.get());
  if (const std::uint32_t lost = memory[SK_MEMINFO_DROPS] - drops_; lost != 0) {
    drops_ += lost;
    has_overflowed_ = true;
    count_dropped_packet(lost);
    explain("drops ", lost, " packets on ", address_.ip_text(), ": the socket's buffer of ",
            buffer_size_, " bytes is full; raise the sysctl net.core.rmem_max");
  }
  return memory[SK_MEMINFO_RMEM_ALLOC] + bytes_just_read > buffer_size_ / 8 * 7;
}

}  // namespace verbena::device::roce
