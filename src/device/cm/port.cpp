#include "device/cm/port.hpp"

#include <map>

#include "device/cm/cm_id.hpp"
#include "device/os/settings.hpp"
#include "device/os/sockets.hpp"

namespace verbena::device::cm {
namespace {

// By their addresses. An id on the local link keeps its port here, though it needs no socket.
struct BoundPorts : std::map<std::string, std::weak_ptr<Port>> {};

}  // namespace

SocketAddress tcp_address_of(const SocketAddress& address) {
  if (address.port() == 0) return address;
  return address.with_port(static_cast<std::uint16_t>(address.port() + settings::port_shift()));
}

std::shared_ptr<Port> Port::bind(const SocketAddress& address, const Claim& claim, bool ipv6_only) {
  auto& bound = per_process<BoundPorts>();
  if (const auto found = bound.find(address.numeric_text()); found != bound.end()) {
    auto port = found->second.lock();
    for (const Claim& other : port->claims_) {
      require(other.space != claim.space ||
                  (other.allows_reuse && claim.allows_reuse && !other.is_listening),
              EADDRINUSE, "another id has the port");
    }
    port->claims_.push_back(claim);
    return port;
  }

  auto port = std::make_shared<Port>();
  port->ipv6_only_ = ipv6_only;
  port->claims_.push_back(claim);
  for (int attempt = 0; attempt < 1024; ++attempt) {
    port->socket_ = bind_tcp(tcp_address_of(address), ipv6_only);
    const std::uint16_t tcp_port = SocketAddress::local_end_of(port->socket_.get())->port();
    port->address_ =
        address.with_port(static_cast<std::uint16_t>(tcp_port - settings::port_shift()));
    if (port->address_.port() != 0 && bound.emplace(port->address_.numeric_text(), port).second)
      return port;
  }
  refuse(EADDRNOTAVAIL, "no port is free");
}

void Port::release(const CmId& owner) {
  std::erase_if(claims_, [&owner](const Claim& claim) { return claim.owner == &owner; });
  if (std::ranges::none_of(claims_, &Claim::is_listening)) listeners_.clear();
  if (!claims_.empty()) return;
  socket_.reset();
  per_process<BoundPorts>().erase(address_.numeric_text());
}

void Port::listen(const CmId& owner) {
  Claim& claim = *std::ranges::find(claims_, &owner, &Claim::owner);
  require(std::ranges::count(claims_, claim.space, &Claim::space) == 1, EADDRINUSE,
          "a listener cannot share its port");
  if (listeners_.empty()) {
    const SocketAddress address = tcp_address_of(address_);
    if (!socket_) socket_ = bind_tcp(address, ipv6_only_);
    const auto acceptor = [port = shared_from_this()](const auto& link, auto kind, Bytes body) {
      return port->accept_link(link, kind, body);
    };
    // The local names come first: whoever has seen the TCP port open then finds them too.
    std::vector<Listener::Handle> listeners;
    if (settings::allows_local_link()) {
      listeners.push_back(Listener::on_local(local_name(address), acceptor));
      if (address.family() == AF_INET6 && address.is_any() && !ipv6_only_) {
        const SocketAddress ipv4 = SocketAddress::any(AF_INET).with_port(address.port());
        listeners.push_back(Listener::on_local(local_name(ipv4), acceptor));
      }
    }
    listeners.push_back(Listener::on_tcp(std::move(socket_), acceptor));
    listeners_ = std::move(listeners);
  }
  claim.is_listening = true;
}

PrivateFd Port::take_socket() {
  if (socket_ && claims_.size() == 1) return std::move(socket_);
  return bind_tcp(address_.with_port(0));
}

bool Port::accept_link(const std::shared_ptr<Link>& link, wire::Kind kind, Bytes body) {
  const auto request = wire::take<wire::Connect>(body);
  if (kind != wire::Kind::kConnect || !request) return false;
  const auto lock = lock_manager();
  const auto claim = std::ranges::find_if(claims_, [&request](const Claim& one) {
    return one.is_listening && one.space == request->port_space.value();
  });
  const faults::ProcessFaults* process = faults::ProcessFaults::instance();
  std::uint16_t reason = wire::kRejectNoListener;
  if (process != nullptr && process->is_port_down()) {
    reason = wire::kRejectPortDown;
  } else if (claim != claims_.end()) {
    try {
      const int error = reserve_shortage();
      require(error == 0, error, "cannot keep its link");
      reason = claim->owner->take_request(link, *request, body);
    } catch (const VerbsError& failure) {
      explain("the listener on ", address_.text(), " rejects a request with ",
              error_name(failure.error), ": ", describe(failure));
      reason = wire::kRejectNoResources;
    }
  }
  if (reason != 0) link->send(wire::Kind::kReject, wire::bytes_of(wire::Reject{reason}));
  return reason == 0;
}

}  // namespace verbena::device::cm
