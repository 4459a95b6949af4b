#include "device/stream/bound_port.hpp"

#include <map>

#include "device/os/diagnostics.hpp"
#include "device/os/sockets.hpp"
#include "device/verbs/device.hpp"

namespace verbena::device {
namespace {

constexpr const char* kPortRemedy = "set VERBENA_PORT_SHIFT to the same number at both ends";

struct ProcessPorts {
  std::multimap<std::uint16_t, BoundPort*> ports;  // By their TCP ports.
  std::map<std::string, std::weak_ptr<PrivateFd>> claims;
};

std::vector<BoundPort*> ports_at(std::uint16_t tcp_port) {
  std::vector<BoundPort*> found;
  auto [next, end] = per_process<ProcessPorts>().ports.equal_range(tcp_port);
  for (; next != end; ++next) found.push_back(next->second);
  return found;
}

// The kernel does not say who has a TCP port. So a process that uses one for RDMA also holds a
// socket of this name, for all its addresses of the family.
std::string claim_name(const SocketAddress& tcp_address) {
  return concat("port/", tcp_address.port(), unmapped(tcp_address).family() == AF_INET ? "" : "v6");
}

}  // namespace

SocketAddress tcp_address_of(const SocketAddress& rdma_address) {
  if (rdma_address.port() == 0) return rdma_address;
  return rdma_address.with_port(
      static_cast<std::uint16_t>(rdma_address.port() + Device::instance().settings().port_shift));
}

BoundPort::BoundPort(const SocketAddress& address, bool ipv6_only)
    : ipv6_only_(ipv6_only), address_(address) {
  if (address.port() != 0) bind_or_share();
  // One of the TCP ports that the kernel may pick stands for no RDMA port.
  while (address_.port() == 0) {
    socket_ = bind_tcp(address, ipv6_only);
    const std::uint16_t tcp_port = SocketAddress::local_end_of(socket_.get())->port();
    address_ = address.with_port(
        static_cast<std::uint16_t>(tcp_port - Device::instance().settings().port_shift));
  }
  per_process<ProcessPorts>().ports.emplace(tcp_address_of(address_).port(), this);
}

BoundPort::~BoundPort() {
  ProcessPorts& process = per_process<ProcessPorts>();
  auto [next, end] = process.ports.equal_range(tcp_address_of(address_).port());
  while (next != end) next = next->second == this ? process.ports.erase(next) : std::next(next);
  if (claims_.empty()) return;
  claims_.clear();
  std::erase_if(process.claims, [](const auto& entry) { return entry.second.expired(); });
}

std::vector<SocketAddress> BoundPort::covered_addresses() const {
  const SocketAddress own = tcp_address_of(address_);
  if (own.family() != AF_INET6 || !own.is_any() || ipv6_only_) return {own};
  return {own, SocketAddress::any(AF_INET).with_port(own.port())};
}

bool BoundPort::overlaps(const SocketAddress& tcp_address) const {
  const SocketAddress other = unmapped(tcp_address);
  return std::ranges::any_of(covered_addresses(), [&other](const SocketAddress& covered) {
    const SocketAddress own = unmapped(covered);
    return own.family() == other.family() &&
           (own.is_any() || other.is_any() || own.has_same_ip(other));
  });
}

// False if another process uses the number for RDMA, though perhaps on another address.
bool BoundPort::claim() {
  bool has_all = true;
  std::vector<std::shared_ptr<PrivateFd>> held;
  for (const SocketAddress& address : covered_addresses()) {
    auto& known = per_process<ProcessPorts>().claims;
    const std::string name = claim_name(address);
    auto socket = known.contains(name) ? known[name].lock() : nullptr;
    if (!socket) socket = std::make_shared<PrivateFd>(hold_local_name(name));
    has_all = has_all && *socket;
    if (*socket) known[name] = held.emplace_back(socket);
  }
  claims_ = std::move(held);
  return has_all;
}

void BoundPort::bind_or_share() {
  const SocketAddress tcp_address = tcp_address_of(address_);
  const bool is_claimed = claim();
  for (const BoundPort* other : ports_at(tcp_address.port())) {
    const bool holds_it = other->socket_ || other->tcp_listener_ || other->is_local_only_;
    const auto is_its = [other](const SocketAddress& own) { return other->overlaps(own); };
    if (other != this && holds_it && std::ranges::any_of(covered_addresses(), is_its)) {
      refuse(EADDRINUSE, concat("another id of this process has port ", address_.port()));
    }
  }
  try {
    socket_ = bind_tcp(tcp_address, ipv6_only_);
  } catch (const VerbsError& failure) {
    if (failure.error != EADDRINUSE) throw;
    share_or_refuse(is_claimed);
  }
}

void BoundPort::share_or_refuse(bool is_claimed) {
  const Settings& settings = Device::instance().settings();
  if (!is_claimed) refuse(EADDRINUSE, concat("another process has RDMA port ", address_.port()));
  if (!settings.allows_local_link || !settings.shares_ports) {
    refuse(EADDRINUSE, concat("RDMA port ", address_.port(), " needs TCP port ",
                              tcp_address_of(address_).port(), ", which is in use; ", kPortRemedy));
  }
  share();
}

void BoundPort::share() {
  is_local_only_ = true;
  socket_.reset();
  tcp_listener_.reset();
  explain("RDMA port ", address_.port(), " does without TCP port ", tcp_address_of(address_).port(),
          ", which is in use, so only this user on this host can connect to it. For other peers, ",
          kPortRemedy);
}

bool BoundPort::yield(const SocketAddress& tcp_address) {
  bool has_yielded = false;
  for (BoundPort* port : ports_at(tcp_address.port())) {
    // The program's socket may be one that takes both families.
    const bool is_in_the_way =
        (port->socket_ || port->tcp_listener_) &&
        (port->overlaps(tcp_address) || (tcp_address.family() == AF_INET6 && tcp_address.is_any()));
    const bool needs_tcp = !Device::instance().settings().allows_local_link ||
                           (port->tcp_listener_ && !port->local_listeners_.front());
    if (!is_in_the_way || needs_tcp) continue;
    port->claim();
    port->share();
    has_yielded = true;
  }
  if (!has_yielded && is_checking() && !hold_local_name(claim_name(tcp_address))) {
    explain("a socket of the program gets EADDRINUSE: the device uses TCP port ",
            tcp_address.port(), " for an RDMA port; ", kPortRemedy);
  }
  return has_yielded;
}

void BoundPort::listen(const Listener::Acceptor& acceptor) {
  if (!socket_ && !is_local_only_) bind_or_share();
  const bool is_claimed = claim();

  // The local names come first: whoever has seen the TCP port open then finds them too.
  std::vector<Listener::Handle> listeners;
  if (Device::instance().settings().allows_local_link) {
    for (const SocketAddress& address : covered_addresses()) {
      listeners.push_back(Listener::on_local(local_name(unmapped(address)), acceptor));
    }
  }
  try {
    if (!is_local_only_) tcp_listener_ = Listener::on_tcp(std::move(socket_), acceptor);
  } catch (const VerbsError& failure) {
    if (failure.error != EADDRINUSE) throw;
    share_or_refuse(is_claimed);
  }
  if (is_local_only_ && std::ranges::any_of(listeners, std::logical_not())) {
    refuse(EADDRINUSE, concat("another process listens on RDMA port ", address_.port()));
  }
  local_listeners_ = std::move(listeners);
}

void BoundPort::stop_listening() {
  local_listeners_.clear();
  tcp_listener_.reset();
}

PrivateFd BoundPort::socket_to_dial(bool is_shared) {
  return socket_ && !is_shared ? std::move(socket_) : bind_tcp(address_.with_port(0));
}

}  // namespace verbena::device
