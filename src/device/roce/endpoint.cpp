#include "device/roce/endpoint.hpp"

#include "device/os/sockets.hpp"

namespace verbena::device::roce {
namespace {

// As Linux hands them out.
constexpr unsigned kFirstFreePort = 32768;
constexpr unsigned kFreePorts = 28232;

std::string claim_name(const SocketAddress& address) {
  return concat("roce/1/port/", unmapped(address).numeric_text());
}

}  // namespace

void Management::Exchange::set_deadline(Clock::time_point deadline) {
  manager().set_deadline(id_, deadline);
  set_alarm();
}

void Management::Exchange::keep_alive(Clock::duration patience) {
  manager().keep_alive(id_, patience, Clock::now());
  set_alarm();
}

void Management::Exchange::accept(const cm::ConnParams& own, Bytes private_data,
                                  const cm::Ends& ends) {
  attach(ends);
  manager().accept(id_, own, private_data, Clock::now());
  set_alarm();
}

void Management::Exchange::reject(std::uint16_t reason, Bytes private_data) {
  manager().reject(id_, reason, private_data, Clock::now());
}

void Management::Exchange::disconnect() {
  manager().disconnect(id_, Clock::now());
  set_alarm();
}

void Management::Exchange::attach(const cm::Ends& ends) {
  if (!ends.queue_pair) return;
  queue_pair_ = ends.queue_pair;
  with_roce(*ends.queue_pair, [&](RoceTransport& to) {
    if (ends.queue_pair->has_ended()) return;
    to.introduce({ends.peer_number, ends.own_gid, port_, manager().is_with_verbena(id_)});
  });
}

void Management::Exchange::close(bool was_announced) {
  manager().close(id_, Clock::now());
  port_.reset();
  const auto queue_pair = was_announced ? nullptr : queue_pair_.lock();
  if (!queue_pair) return;
  queue_pair->with_transport([&](Transport&) {
    if (queue_pair->can_receive()) queue_pair->enter_error();
  });
}

Management::Endpoint::Endpoint(Management& management, const SocketAddress& address, bool ipv6_only)
    : management_(management), address_(address), ipv6_only_(ipv6_only) {
  require(address.is_any() || is_on_this_host(unmapped(address)), EADDRNOTAVAIL,
          "the address is not this host's");
  if (address.port() != 0) {
    require(claim(address.port()), EADDRINUSE, "another id has the port");
    return;
  }
  const unsigned start = random_value<std::uint16_t>();
  for (unsigned i = 0; i < kFreePorts; ++i) {
    if (claim(static_cast<std::uint16_t>(kFirstFreePort + (start + i) % kFreePorts))) return;
  }
  refuse(EADDRNOTAVAIL, "no port is free");
}

bool Management::Endpoint::claim(std::uint16_t port) {
  address_ = address_.with_port(port);
  const SocketAddress any = SocketAddress::any(unmapped(address_).family()).with_port(port);
  const auto is_claimed = [&](const SocketAddress& other) {
    return other.family() == any.family() &&
           connect_to_local_name(claim_name(other.with_port(port)), SOCK_DGRAM);
  };
  if (address_.is_any() ? std::ranges::any_of(own_addresses(), is_claimed) : is_claimed(any)) {
    return false;
  }
  claim_ = hold_local_name(claim_name(address_), SOCK_DGRAM);
  return static_cast<bool>(claim_);
}

void Management::Endpoint::listen(const RequestHandler& handler) try {
  listen_on(unmapped(address_), handler);
  if (address_.is_any() && address_.family() == AF_INET6 && !ipv6_only_) {
    listen_on(SocketAddress::any(AF_INET).with_port(address_.port()), handler);
  }
} catch (...) {
  stop_listening();
  throw;
}

void Management::Endpoint::listen_on(const SocketAddress& address, const RequestHandler& handler) {
  Listening made{listener_name(address), nullptr, management_.ports_.open(to_gid(address))};
  made.mailbox = Mailbox::open(made.name, [&management = management_](Bytes mail) {
    if (const auto arrival = forwarded_in(mail)) management.take(*arrival, true);
  });
  require(made.mailbox != nullptr, EADDRINUSE, "another id listens on the port");
  management_.listeners_[made.name] = handler;
  listening_.push_back(std::move(made));
}

void Management::Endpoint::stop_listening() {
  for (const Listening& each : std::exchange(listening_, {})) {
    management_.listeners_.erase(each.name);
    each.mailbox->close();
  }
}

std::shared_ptr<cm::Exchange> Management::Endpoint::connect(const cm::Request& request,
                                                            bool /*is_shared*/,
                                                            cm::ExchangeHandler& handler) {
  require(request.params.queue_pair_type != IBV_QPT_XRC_RECV, EINVAL,
          "on RoCE, the sending half of XRC must be the one to connect");
  std::shared_ptr<Port> port = management_.ports_.open(to_gid(request.source));
  const Manager::Id id = management_.manager_.connect(request, handler, Clock::now());
  management_.wake_at(management_.manager_.alarm());
  return std::make_shared<Exchange>(management_, id, std::move(port));
}

}  // namespace verbena::device::roce
