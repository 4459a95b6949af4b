// Binding, resolving, listening and multicast groups.

#include "device/cm/cm_id.hpp"
#include "device/cm/connection.hpp"
#include "device/verbs/device.hpp"

namespace verbena::device::cm {
namespace {

// An adapter drops requests beyond the backlog and their senders repeat them. Holding them all
// comes to the same, so this is the only limit.
constexpr std::size_t kMaxUntakenRequests = 4096;
constexpr std::uint8_t kHopLimit = 64;

template <class T>
T option_value(Bytes value) {
  require(value.size() == sizeof(T), EINVAL, "the option has the wrong size");
  T result;
  std::memcpy(&result, value.data(), sizeof result);
  return result;
}

SocketAddress mapped(const SocketAddress& ipv4) {
  const sockaddr_in6 address{.sin6_family = AF_INET6, .sin6_addr = ipv4.as_ipv6()};
  return *SocketAddress::from(reinterpret_cast<const sockaddr*>(&address));
}

std::optional<SocketAddress> source_for(const SocketAddress& destination) {
  // An IPv4-mapped address is reached only from another.
  if (const SocketAddress plain = unmapped(destination); plain.family() != destination.family()) {
    const auto source = source_for(plain);
    return source ? std::optional(mapped(*source)) : std::nullopt;
  }
  if (destination.is_loopback()) return SocketAddress::loopback(destination.family());
  const auto own = Device::instance().settings().address;
  if (own && own->family() == destination.family() && !own->is_loopback()) return own;
  if (destination.is_multicast()) return SocketAddress::loopback(destination.family());
  return source_towards(destination);
}

}  // namespace

void CmId::set_option(int level, int name, Bytes value) {
  require(level == RDMA_OPTION_ID || level == RDMA_OPTION_IB, ENOSYS, "the level is unknown");
  require(level == RDMA_OPTION_ID, EOPNOTSUPP, "path records cannot be set on RoCE");
  if (name == RDMA_OPTION_ID_TOS) {
    options_.type_of_service = option_value<std::uint8_t>(value);
  } else if (name == RDMA_OPTION_ID_ACK_TIMEOUT) {
    const auto timeout = option_value<std::uint8_t>(value);
    require(timeout < 32 && c()->qp_type != IBV_QPT_UD, EINVAL, "the time-out does not apply");
    options_.ack_timeout = timeout;
  } else if (name == RDMA_OPTION_ID_REUSEADDR) {
    const bool allows = option_value<int>(value) != 0;
    require(stage_ == Stage::kNew || (allows && stage_ != Stage::kListening), EINVAL,
            "the id is bound already");
    options_.allows_reuse = allows;
  } else {
    require(name == RDMA_OPTION_ID_AFONLY, ENOSYS, "the option is unknown");
    require(stage_ <= Stage::kBound, EINVAL, "the id is in use already");
    options_.is_ipv6_only = option_value<int>(value) != 0;
  }
}

void CmId::use_device() {
  c()->verbs = shared_context();
  if (c()->pd == nullptr) c()->pd = shared_domain();
  c()->port_num = limits::kPort;
}

void CmId::set_addresses(const SocketAddress& source, const SocketAddress& destination) {
  source_ = source;
  destination_ = destination;
  rdma_addr& route = c()->route.addr;
  std::memcpy(&route.src_storage, source.get(), source.size());
  std::memcpy(&route.dst_storage, destination.get(), destination.size());
  route.addr.ibaddr = {std::bit_cast<ibv_gid>(to_gid(source)),
                       std::bit_cast<ibv_gid>(to_gid(destination)), kDefaultPartition};
}

void CmId::bind(const SocketAddress& address) {
  require(stage_ == Stage::kNew, EINVAL, "the id is bound already");
  require(!address.is_multicast(), EADDRNOTAVAIL, "a group's address cannot be bound");
  Device::instance();                      // So that a mistake in the settings shows now.
  if (!address.is_any()) shared_domain();  // What can fail comes first.
  port_ = Port::bind(address, {this, c()->ps, options_.allows_reuse}, options_.is_ipv6_only);
  if (!address.is_any()) use_device();
  set_addresses(port_->address(), {});
  stage_ = Stage::kBound;
}

void CmId::resolve_address(const std::optional<SocketAddress>& source, SocketAddress destination) {
  require(stage_ <= Stage::kBound, EINVAL, "the id is in use already");
  if (destination.is_any()) {
    destination = SocketAddress::loopback(destination.family()).with_port(destination.port());
  }
  const SocketAddress wish =
      stage_ == Stage::kBound ? source_ : source.value_or(SocketAddress::any(destination.family()));
  require(wish.family() == destination.family(), EINVAL, "the two addresses differ in family");
  const auto routed = source_for(destination);
  if (!routed) return post(std::make_unique<Event>(RDMA_CM_EVENT_ADDR_ERROR, -ENETUNREACH));

  const SocketAddress own = wish.is_any() ? *routed : wish;
  require(unmapped(own).family() == unmapped(destination).family(), EINVAL,
          "only one of the two addresses is IPv4-mapped");
  if (stage_ == Stage::kNew) bind(own.with_port(wish.port()));
  use_device();
  set_addresses(own.with_port(source_.port()), destination);
  stage_ = Stage::kAddressResolved;
  post(std::make_unique<Event>(RDMA_CM_EVENT_ADDR_RESOLVED));
}

void CmId::resolve_route() {
  require(stage_ == Stage::kAddressResolved, EINVAL,
          "the address is not resolved, or the route is");
  set_route();
  post(std::make_unique<Event>(RDMA_CM_EVENT_ROUTE_RESOLVED));
}

void CmId::set_route() {
  constexpr std::uint8_t kExactly = 2;
  const rdma_ib_addr& ends = c()->route.addr.addr.ibaddr;
  path_ = {.dgid = ends.dgid,
           .sgid = ends.sgid,
           .hop_limit = kHopLimit,
           .traffic_class = options_.type_of_service,
           .reversible = 1,
           .numb_path = 1,
           .pkey = kDefaultPartition,
           .mtu_selector = kExactly,
           .mtu = static_cast<std::uint8_t>(Device::instance().provider().path_mtu(destination_)),
           .rate_selector = kExactly,
           .rate = IBV_RATE_100_GBPS,
           .packet_life_time_selector = kExactly,
           .packet_life_time = static_cast<std::uint8_t>(std::max(options_.ack_timeout - 1, 0))};
  c()->route.path_rec = &path_;
  c()->route.num_paths = 1;
  stage_ = Stage::kRouteResolved;
}

// This is how a program can tell the links apart.
void CmId::show_link(const Exchange& exchange) {
  constexpr std::uint16_t kPermissiveLid = 0xffff;
  path_.hop_limit = exchange.medium() == Medium::kSharedMemory ? 0 : kHopLimit;
  path_.dlid = path_.slid = exchange.medium() == Medium::kRoce ? kPermissiveLid : 0;
}

ibv_ah_attr CmId::path_to(const SocketAddress& address) const {
  return {.grh = {.dgid = std::bit_cast<ibv_gid>(to_gid(address)),
                  .sgid_index = Device::gid_index_for(address),
                  .hop_limit = kHopLimit,
                  .traffic_class = options_.type_of_service},
          .is_global = 1,
          .port_num = limits::kPort};
}

std::shared_ptr<Exchange> CmId::send_request(const ConnParams& own, Bytes private_data) {
  require(stage_ == Stage::kRouteResolved && port_, EINVAL, "the route is not resolved");
  auto exchange = port_->connect(
      {static_cast<std::uint16_t>(c()->ps), source_, destination_, own, private_data},
      connection());
  show_link(*exchange);
  return exchange;
}

void CmId::listen() {
  if (stage_ == Stage::kNew) bind(SocketAddress::any(AF_INET));
  require(stage_ == Stage::kBound || stage_ == Stage::kListening, EINVAL, "the id is in use");
  port_->listen(*this);
  stage_ = Stage::kListening;
}

std::uint16_t CmId::take_request(const Request& request,
                                 const std::shared_ptr<Exchange>& exchange) {
  const auto type = counterpart_of(request.params.queue_pair_type);
  const bool suits_space = (type == IBV_QPT_UD) == (c()->qp_type == IBV_QPT_UD);
  if (!type || (has_fixed_type_ ? type != c()->qp_type : !suits_space && c()->ps != RDMA_PS_IB)) {
    return kRejectWrongTransport;
  }
  require(untaken_requests_ < kMaxUntakenRequests, ENOMEM,
          "too many requests wait for rdma_get_cm_event");

  const SocketAddress own = source_.is_any() ? request.destination : source_;
  SocketAddress peer = request.source;
  if (own.family() == AF_INET) peer = SocketAddress::from_ipv6(peer.as_ipv6());
  ibv_pd* const domain = shared_domain();

  const auto made = std::make_shared<CmId>();
  made->public_.id = {.ps = c()->ps, .pd = domain, .qp_type = *type};
  made->options_ = options_;
  made->move_to(channel_, false);
  made->use_device();
  made->set_addresses(own.with_port(source_.port()), peer.with_port(request.source.port()));
  made->set_route();
  made->show_link(*exchange);
  objects::add(made, {});

  auto event = made->connection().take_request(request, exchange);
  event->listen_id = c();
  event->holder = shared_from_this();
  ++untaken_requests_;
  made->post(std::move(event));
  return 0;
}

void CmId::join_group(const SocketAddress& group, bool only_sends, void* context) {
  require(c()->verbs != nullptr && c()->qp_type == IBV_QPT_UD && stage_ != Stage::kListening,
          EINVAL, "only a bound or resolved datagram id can join a group");
  require(group.is_multicast(), EINVAL, "the address is not a group's");
  require(groups_.emplace(to_gid(group), !only_sends).second, EADDRINUSE, "the id is in the group");
  auto event = std::make_unique<Event>(RDMA_CM_EVENT_MULTICAST_JOIN);
  event->param.ud = {context, 0, path_to(group), kMulticastQueuePair, RDMA_UDP_QKEY};
  post(std::move(event));
}

void CmId::leave_group(const SocketAddress& group) {
  const Gid gid = to_gid(group);
  require(groups_.erase(gid) != 0, EADDRNOTAVAIL, "the id is not in the group");
  if (queue_pair()) queue_pair()->leave_group(gid);
}

}  // namespace verbena::device::cm
