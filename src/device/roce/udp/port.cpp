#include "device/roce/udp/port.hpp"

#include <net/if.h>
#include <sys/ioctl.h>

#include "base/concat.hpp"
#include "device/os/errors.hpp"
#include "device/os/sockets.hpp"
#include "device/roce/udp/capture.hpp"

namespace verbena::device::roce {
namespace {

constexpr std::size_t kMostPorts = 64;

// What comes before a packet that one process passes to another.
struct Forwarding {
  Envelope envelope;
  Capture::FileId captured_in;
};

ibv_mtu largest_within(int ip_mtu, int family) {
  const std::size_t overhead = (family == AF_INET ? kIpv4AndUdp : kIpv6AndUdp) + kMaxOverhead;
  unsigned mtu = IBV_MTU_4096;
  while (mtu > IBV_MTU_256 && std::cmp_greater(bytes_in(mtu) + overhead, ip_mtu)) --mtu;
  return static_cast<ibv_mtu>(mtu);
}

}  // namespace

// Without a route, it is sending that will fail.
ibv_mtu route_mtu(const SocketAddress& destination) {
  const SocketAddress target = unmapped(destination).with_port(kUdpPort);
  const bool is_v4 = target.family() == AF_INET;
  const PrivateFd probe = try_socket(target.family(), SOCK_DGRAM, Reserve::kUse);
  int mtu = INT32_MAX;
  socklen_t size = sizeof mtu;
  if (connect(probe.get(), target.get(), target.size()) == 0) {
    getsockopt(probe.get(), is_v4 ? IPPROTO_IP : IPPROTO_IPV6, is_v4 ? IP_MTU : IPV6_MTU, &mtu,
               &size);
  }
  return largest_within(mtu, target.family());
}

ibv_mtu interface_mtu(const SocketAddress& own) {
  const PrivateFd probe = try_socket(own.family(), SOCK_DGRAM, Reserve::kUse);
  ifreq request{};
  const bool is_known = if_indextoname(interface_with(own), request.ifr_name) != nullptr &&
                        ioctl(probe.get(), SIOCGIFMTU, &request) == 0;
  return is_known ? largest_within(request.ifr_mtu, own.family()) : route_mtu(own);
}

SocketAddress own_address(const Gid& gid) {
  const SocketAddress address = to_address(gid);
  sockaddr_in6 scoped{.sin6_family = AF_INET6, .sin6_addr = address.as_ipv6()};
  if (!IN6_IS_ADDR_LINKLOCAL(&scoped.sin6_addr)) return address;
  scoped.sin6_scope_id = interface_with(address);
  return *SocketAddress::from(reinterpret_cast<const sockaddr*>(&scoped));
}

std::string Slot::name_of(unsigned number) { return concat("roce/1/slot/", number); }

Slot::Slot(const Mailbox::Handler& on_mail) {
  while (!(mailbox_ = Mailbox::open(name_of(number_), on_mail))) {
    require(number_++ < kLastSlot, EUSERS, "254 processes of this host use the RoCE link already");
  }
}

Slot::~Slot() {
  if (!mailbox_->is_inherited()) mailbox_->close();
}

bool forward(const Arrival& arrival, const std::string& mailbox) {
  Forwarding header{arrival.envelope, Capture::file_id()};
  const std::array<iovec, 2> mail{
      {{&header, sizeof header},
       {const_cast<std::byte*>(arrival.bytes.data()), arrival.bytes.size()}}};
  return Mailbox::send(mailbox, mail);
}

std::optional<Arrival> forwarded_in(Bytes mail) {
  Forwarding header;
  if (mail.size() < sizeof header) return std::nullopt;
  std::memcpy(&header, mail.data(), sizeof header);
  Arrival arrival{.envelope = header.envelope, .bytes = mail.subspan(sizeof header)};
  if (Capture* capture = Capture::instance(); capture && header.captured_in != Capture::file_id()) {
    capture->received(arrival.envelope, arrival.bytes);
  }
  return admit_packet(arrival) ? std::optional(arrival) : std::nullopt;
}

Port::Port(const SocketAddress& address, std::shared_ptr<Slot> slot,
           SocketGroup::Membership membership, const std::shared_ptr<Receiver::Sink>& sink)
    : slot_(std::move(slot)),
      group_(std::move(membership.group)),
      sender_(std::make_shared<Sender>(address)),
      own_(Receiver::start(std::move(membership.own_socket), address, sink, true)),
      shared_(Receiver::start(std::move(membership.shared_socket), address, sink, false)) {}

Port::~Port() {
  if (own_->is_inherited()) return;
  own_->close();
  shared_->close();
}

std::uint32_t Port::largest_window(std::uint32_t mtu) const {
  // The kernel charges a packet for the power of two that it fits, and for its own record of it.
  const std::size_t cost = 2 * mtu + 768;
  const int sharers = std::max(busy_.load(std::memory_order_relaxed), 1);
  return static_cast<std::uint32_t>(own_->buffer_size() / (2 * cost * sharers));
}

std::shared_ptr<Slot> Ports::slot() {
  const std::scoped_lock lock(mutex_);
  std::shared_ptr<Slot> slot = slot_.lock();
  if (!slot) slot_ = slot = std::make_shared<Slot>(on_mail_);
  slot_number_ = slot->number();
  return slot;
}

std::shared_ptr<Port> Ports::find(const Gid& address) {
  const std::scoped_lock lock(mutex_);
  const auto found = ports_.find(address);
  return found != ports_.end() ? found->second.lock() : nullptr;
}

std::shared_ptr<Port> Ports::open(const Gid& address) {
  if (auto port = find(address)) return port;
  const std::scoped_lock opening(opening_mutex_);
  if (auto port = find(address)) return port;

  std::vector<std::shared_ptr<Port>> others;
  {
    const std::scoped_lock lock(mutex_);
    std::erase_if(ports_,
                  [&](const auto& entry) { return !others.emplace_back(entry.second.lock()); });
  }
  std::erase(others, nullptr);
  require(others.size() < kMostPorts, ENOBUFS, "a process can use at most 64 addresses for RoCE");
  const auto serve_newcomers = [&others] {
    for (const auto& other : others) other->group().on_wake();
  };

  const std::shared_ptr<Slot> own_slot = slot();
  const SocketAddress own = own_address(address);
  auto port = std::make_shared<Port>(
      own, own_slot, SocketGroup::join(own, own_slot->number(), serve_newcomers), sink_);
  const std::scoped_lock lock(mutex_);
  ports_[address] = port;
  return port;
}

}  // namespace verbena::device::roce
