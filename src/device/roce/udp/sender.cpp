#include "device/roce/udp/sender.hpp"

#include <netinet/udp.h>
#include <poll.h>

#include "base/system_error.hpp"
#include "device/os/annotations.hpp"
#include "device/os/diagnostics.hpp"
#include "device/os/sockets.hpp"
#include "device/roce/udp/capture.hpp"
#include "device/roce/udp/control_messages.hpp"
#include "device/roce/udp/socket_group.hpp"

namespace verbena::device::roce {
namespace {

constexpr std::size_t kLongestRun = 65535 - kIpv6AndUdp;
constexpr std::uint8_t kUsualHopLimit = 64;
// A full buffer means that the network card is the slowest part, and soon has room.
constexpr int kLongestWaitMilliseconds = 50;
constexpr auto kLongestOvertaking = std::chrono::milliseconds(5);

std::uint32_t scope_of(const SocketAddress& address) {
  return address.family() == AF_INET6
             ? reinterpret_cast<const sockaddr_in6*>(address.get())->sin6_scope_id
             : 0;
}

}  // namespace

// One packet, or a run of them that are all as long as the first, except perhaps the last.
struct Sender::Datagram {
  iovec bytes;
  std::size_t segment;
  std::size_t packets;

  [[nodiscard]] bool can_take(std::size_t size) const {
    return size <= segment && bytes.iov_len == packets * segment &&
           bytes.iov_len + size <= kLongestRun;
  }
};

Sender::Sender(const SocketAddress& address)
    : address_(address.with_port(0)), socket_(open_udp_socket(address)) {
  set_option(socket_.get(), SOL_SOCKET, SO_RCVBUF, 0);  // Nobody reads it.
  checked(bind(socket_.get(), address_.get(), address_.size()), "cannot bind a UDP socket");
  port_ = SocketAddress::local_end_of(socket_.get())->port();
  if (address.family() == AF_INET) {
    const in_addr own = reinterpret_cast<const sockaddr_in*>(address.get())->sin_addr;
    setsockopt(socket_.get(), IPPROTO_IP, IP_MULTICAST_IF, &own, sizeof own);
  } else if (!address.is_any()) {
    set_option(socket_.get(), IPPROTO_IPV6, IPV6_MULTICAST_IF,
               static_cast<int>(interface_with(address)));
  }
  if (Capture* capture = Capture::instance()) capture->add_sender(to_gid(address), port_);
}

Sender::~Sender() {
  if (!is_inherited()) send_overtaken();
}

void Sender::seal(const Flow& flow, std::span<std::byte> packet, std::size_t place_in_run) const {
  write_icrc({flow.source, flow.destination, port_, static_cast<std::uint16_t>(place_in_run)},
             packet);
}

void Sender::record(const Flow& flow, Bytes packet, std::size_t place_in_run) const {
  Capture* capture = Capture::instance();
  if (capture == nullptr) return;
  capture->sent({flow.source, flow.destination, port_, static_cast<std::uint16_t>(place_in_run),
                 flow.traffic_class, flow.hop_limit != 0 ? flow.hop_limit : kUsualHopLimit},
                packet);
}

void Sender::send(const Flow& flow, std::span<const std::span<std::byte>> packets) {
  const bool makes_runs = flow.is_to_verbena && can_segment_;
  std::array<Datagram, kMostPackets> datagrams;
  std::size_t count = 0;
  for (const std::span<std::byte> packet : packets) {
    if (count == 0 || !makes_runs || !datagrams[count - 1].can_take(packet.size())) {
      datagrams[count++] = {{packet.data(), 0}, packet.size(), 0};
    }
    Datagram& datagram = datagrams[count - 1];
    seal(flow, packet, datagram.packets);
    record(flow, packet, datagram.packets++);
    datagram.bytes.iov_len += packet.size();
  }
  transmit(flow, std::span(datagrams).first(count));
}

void Sender::send(const Flow& flow, std::span<std::byte> packet, PacketFate fate) {
  if (fate.is_lost) return;
  seal(flow, packet, 0);
  if (fate.flipped_bit) {
    // Not among the first five bytes, one of which the ICRC leaves out.
    const std::size_t bit = 5 * 8 + *fate.flipped_bit % ((packet.size() - 5) * 8);
    packet[bit / 8] ^= std::byte{1} << bit % 8;
  }
  if (fate.is_duplicated) send_sealed(flow, packet);
  if (fate.is_overtaken) {
    const std::scoped_lock lock(mutex_);
    if (overtaken_.size() < kMostPackets) {
      overtaken_.push_back({flow, {packet.begin(), packet.end()}});
      return wake_at(Clock::now() + kLongestOvertaking);
    }
  }
  send_sealed(flow, packet);
  send_overtaken();
}

void Sender::send_sealed(const Flow& flow, std::span<std::byte> packet) {
  record(flow, packet, 0);
  Datagram datagram{{packet.data(), packet.size()}, packet.size(), 1};
  transmit(flow, {&datagram, 1});
}

void Sender::send_overtaken() {
  std::unique_lock lock(mutex_);
  std::vector<Overtaken> due = std::exchange(overtaken_, {});
  lock.unlock();
  for (Overtaken& each : due) send_sealed(each.flow, each.bytes);
}

void Sender::transmit(const Flow& flow, std::span<Datagram> datagrams) {
  SocketAddress to = to_address(flow.destination).with_port(kUdpPort);
  const bool is_v4 = to.family() == AF_INET;
  auto* const name = const_cast<sockaddr*>(to.get());
  if (!is_v4) reinterpret_cast<sockaddr_in6*>(name)->sin6_scope_id = scope_of(address_);

  const int level = is_v4 ? IPPROTO_IP : IPPROTO_IPV6;
  ControlMessages plain;
  if (flow.traffic_class != 0)
    plain.add(level, is_v4 ? IP_TOS : IPV6_TCLASS, int{flow.traffic_class});
  if (flow.hop_limit != 0) plain.add(level, is_v4 ? IP_TTL : IPV6_HOPLIMIT, int{flow.hop_limit});
  if (const auto source = std::bit_cast<in6_addr>(flow.source); address_.is_any() && is_v4) {
    plain.add(level, IP_PKTINFO, in_pktinfo{.ipi_spec_dst = {source.s6_addr32[3]}});
  } else if (address_.is_any()) {
    plain.add(level, IPV6_PKTINFO, in6_pktinfo{source});
  }

  std::array<mmsghdr, kMostPackets> messages;
  std::array<ControlMessages, kMostPackets / 2> of_runs;
  std::size_t runs = 0;
  for (std::size_t i = 0; i < datagrams.size(); ++i) {
    messages[i].msg_hdr = {name, to.size(), &datagrams[i].bytes, 1};
    ControlMessages& control = datagrams[i].packets == 1 ? plain : of_runs[runs++] = plain;
    if (datagrams[i].packets != 1) {
      control.add(SOL_UDP, UDP_SEGMENT, static_cast<std::uint16_t>(datagrams[i].segment));
    }
    control.send_with(messages[i].msg_hdr);
  }

  PacketOrder::on_send();
  for (std::size_t done = 0; done < datagrams.size();) {
    const int sent =
        sendmmsg(socket_.get(), &messages[done], static_cast<unsigned>(datagrams.size() - done), 0);
    if (sent > 0) {
      done += sent;
      continue;
    }
    const int error = errno;
    pollfd room{socket_.get(), POLLOUT};
    if (error == EAGAIN && ::poll(&room, 1, kLongestWaitMilliseconds) != 0) continue;
    // The route's network card cannot make checksums, without which older kernels cut up no run.
    if (error == EIO) can_segment_ = false;
    explain("loses a packet to ", to.ip_text(), ": ", error_text(error),
            error == EMSGSIZE ? "; the path MTU is too large for the route" : "");
    if (error == EAGAIN) return;
    ++done;
  }
}

std::unique_ptr<Sender::Batch> Sender::borrow_batch() {
  const std::scoped_lock lock(mutex_);
  if (spare_batches_.empty()) return std::make_unique_for_overwrite<Batch>();
  std::unique_ptr<Batch> batch = std::move(spare_batches_.back());
  spare_batches_.pop_back();
  return batch;
}

void Sender::return_batch(std::unique_ptr<Batch> batch) {
  const std::scoped_lock lock(mutex_);
  spare_batches_.push_back(std::move(batch));
}

std::span<std::byte> Outbox::free_space() const {
  return {packets_.empty() ? batch_->data() : std::to_address(packets_.back().end()),
          std::to_address(batch_->end())};
}

void Outbox::make_room(std::size_t packets, std::size_t payload_of_each) {
  constexpr std::size_t kRoomForHeaders = 48;
  if (batch_ && (packets_.size() + packets > Sender::kMostPackets ||
                 packets * (payload_of_each + kRoomForHeaders) > free_space().size())) {
    flush();
  }
  if (!batch_) batch_ = sender_->borrow_batch();
}

std::span<std::byte> Outbox::add(Packet packet, PacketFate fate) {
  packet.destination = destination_;
  fate.is_lost = fate.is_lost || is_silent_;
  make_room(1, packet.payload_size);
  const Encoded encoded = encode(packet, free_space());
  fates_.resize(packets_.size());
  fates_.push_back(fate);
  packets_.push_back(encoded.whole);
  return encoded.payload;
}

void Outbox::take_back(std::size_t packets) { packets_.resize(packets_.size() - packets); }

void Outbox::flush() {
  if (!batch_) return;
  if (device_fault_hooks() == nullptr) {
    sender_->send(flow_, packets_);
  } else {
    for (std::size_t i = 0; i < packets_.size(); ++i) sender_->send(flow_, packets_[i], fates_[i]);
  }
  packets_.clear();
  sender_->return_batch(std::move(batch_));
}

}  // namespace verbena::device::roce
