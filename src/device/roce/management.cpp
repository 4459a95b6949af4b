#include "device/roce/management.hpp"

#include "device/roce/endpoint.hpp"
#include "device/roce/protocol/manager_messages.hpp"

namespace verbena::device::roce {
namespace {

constexpr auto kLongestFarewellWait = std::chrono::milliseconds(20);
constexpr auto kBetweenLooksForListener = std::chrono::milliseconds(20);
constexpr std::size_t kMostEarlyRequests = 64;

Gid any_like(const Gid& address) {
  return to_gid(SocketAddress::any(to_address(address).family()));
}

PacketFate fate_of_mad(PacketKind kind) {
  DeviceFaultHooks* faults = device_fault_hooks();
  if (faults == nullptr) return {};
  return faults->is_port_down() ? PacketFate{.is_lost = true}
                                : faults->gate_management_packet(kind);
}

}  // namespace

std::string Management::listener_name(const SocketAddress& address) {
  return concat("roce/1/listener/", to_address(to_gid(address)).with_port(address.port()).text());
}

std::array<std::string, 2> Management::listener_names(const Gid& address, std::uint16_t port) {
  return {listener_name(to_address(address).with_port(port)),
          listener_name(to_address(any_like(address)).with_port(port))};
}

std::unique_ptr<cm::Endpoint> Management::bind(const SocketAddress& address, bool ipv6_only) {
  return std::make_unique<Endpoint>(*this, address, ipv6_only);
}

void Management::take(const Arrival& arrival, bool was_forwarded, Clock::time_point refused_at) {
  Mad mad;
  if (const Drop drop = decode(arrival.packet, mad)) return drop_packet(arrival, drop);
  const Route route{arrival.envelope.destination, arrival.envelope.source};
  if (!was_forwarded && pass_on(arrival, route, mad, refused_at)) return;

  // A request comes by another socket than the RTU before it, and must not overtake that.
  const std::shared_ptr<Port> port = mad.opens_exchange() ? ports_.find(route.own) : nullptr;
  if (!port) return take_message(arrival.envelope, mad);
  port->receiver()->after_input(
      std::bind_front(&Management::take_message, this, arrival.envelope, mad));
}

bool Management::pass_on(const Arrival& arrival, const Route& route, const Mad& mad,
                         Clock::time_point refused_at) {
  const auto lock = cm::lock_manager();
  if (manager_.knows(route, mad)) return false;
  if (mad.opens_exchange()) {
    for (const std::string& name : listener_names(route.own, mad.port)) {
      if (listeners_.contains(name)) return false;
      if (forward(arrival, name)) return true;
    }
    return mad.attribute == Attribute::kRequest && !is_verbenas(mad.guid) &&
           keep_for_listener(arrival, refused_at);
  }
  const unsigned slot = mad.remote_id >> 24;
  if (slot != 0) return slot != ports_.slot_number() && forward(arrival, Slot::name_of(slot));
  if (mad.attribute != Attribute::kReject) return false;

  // A peer that gives up its request does not say whose it was. Slots are taken from the first on.
  bool has_passed = false;
  for (unsigned other = kFirstSlot, empty = 0; other <= kLastSlot && empty < 8; ++other) {
    const bool is_there = other != ports_.slot_number() && forward(arrival, Slot::name_of(other));
    empty = is_there ? 0 : empty + 1;
    has_passed = has_passed || is_there;
  }
  return has_passed;
}

bool Management::keep_for_listener(const Arrival& arrival, Clock::time_point refused_at) {
  const auto now = Clock::now();
  if (now >= refused_at || early_requests_.size() >= kMostEarlyRequests) return false;
  early_requests_.push_back(
      {refused_at, arrival.envelope, {arrival.bytes.begin(), arrival.bytes.end()}});
  wake_at(now + kBetweenLooksForListener);
  return true;
}

void Management::retry_early_requests() {
  auto lock = cm::lock_manager();
  const std::vector<EarlyRequest> requests = std::exchange(early_requests_, {});
  lock.unlock();
  for (const EarlyRequest& request : requests) {
    Arrival arrival{.envelope = request.envelope, .bytes = request.bytes};
    if (decode(arrival.bytes, arrival.packet) == nullptr) take(arrival, false, request.refused_at);
  }
}

void Management::take_message(const Envelope& envelope, const Mad& mad) {
  const auto lock = cm::lock_manager();
  const Drop drop =
      fate_of_mad(PacketKind::kArrival).is_lost
          ? "a fault says so"
          : manager_.on_message({envelope.destination, envelope.source}, mad, Clock::now());
  if (drop != nullptr) drop_packet(envelope, " for the connection manager", drop);
  wake_at(manager_.alarm());
}

void Management::on_request(Manager::Id id, const Route& route, const cm::Request& request) {
  const auto reject = [&](std::uint16_t reason) { manager_.reject(id, reason, {}, Clock::now()); };
  auto listener = listeners_.end();
  for (const std::string& name : listener_names(route.own, request.destination.port())) {
    if (listener == listeners_.end()) listener = listeners_.find(name);
  }
  if (listener == listeners_.end()) return reject(cm::kRejectNoListener);

  const unsigned mtu = request.params.path_mtu;
  if (request.params.queue_pair_type != IBV_QPT_UD &&
      (mtu < IBV_MTU_256 || mtu > route_mtu(request.source))) {
    explain("rejects a request from ", request.source.text(), ": its path MTU of ", bytes_in(mtu),
            " does not suit the route back; give both hosts' interfaces the same MTU");
    return reject(cm::kRejectWrongMtu);
  }
  std::shared_ptr<Port> port;
  try {
    port = ports_.open(route.own);
  } catch (const VerbsError& failure) {
    explain("rejects a request from ", request.source.text(), ": ", describe(failure));
    return reject(cm::kRejectNoResources);
  }
  listener->second(request, std::make_shared<Exchange>(*this, id, std::move(port)));
}

void Management::on_wake() {
  retry_early_requests();
  const auto lock = cm::lock_manager();
  manager_.on_timer(Clock::now());
  wake_at(manager_.alarm());
}

// The program may be exiting from a signal handler, in the middle of a call that has the lock.
void Management::say_farewell() {
  const auto lock = cm::try_lock_manager(kLongestFarewellWait);
  if (lock) manager_.abandon_all(Clock::now());
}

void Management::send(const Route& route, const Mad& mad) {
  std::shared_ptr<Port> port = ports_.find(route.own);
  if (!port) port = ports_.find(any_like(route.own));
  if (!port) return;

  Packet packet = management_packet();
  packet.psn = wrap(sent_++);
  std::array<std::byte, kMadSize + kMaxOverhead> space;
  const Encoded encoded = encode(packet, space);
  encode(mad, encoded.payload);
  port->sender().send({route.own, route.peer}, encoded.whole, fate_of_mad(PacketKind::kManagement));
}

Manager::Id Management::random_id() {
  return std::uint32_t{ports_.slot_number()} << 24 | random_value<std::uint32_t>() >> 8;
}

}  // namespace verbena::device::roce
