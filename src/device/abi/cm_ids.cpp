// librdmacm: channels, ids and connections.

#include <rdma/rdma_cma.h>

#include "device/abi/id_calls.hpp"
#include "device/abi/private_options.hpp"
#include "device/cm/address_info.hpp"
#include "device/cm/connection.hpp"
#include "device/debug/run_record.hpp"
#include "device/verbs/device.hpp"

using namespace verbena::device;
using cm::CmId;
using verbena::SocketAddress;

namespace {

SocketAddress address_from(const sockaddr* address) {
  const auto parsed = SocketAddress::from(&given(address));
  require(parsed.has_value(), EAFNOSUPPORT, "the address is neither IPv4 nor IPv6");
  return *parsed;
}

int reject(rdma_cm_id* id, std::uint16_t reason, const void* data, std::size_t size,
           const char* name = __builtin_FUNCTION()) {
  return with(
      id,
      [=](CmId& found) {
        found.connection().reject(reason, {static_cast<const std::byte*>(data), data ? size : 0});
      },
      name);
}

__be16 port_in(const sockaddr& address) {
  return htons(SocketAddress::from(&address).value_or(SocketAddress()).port());
}

}  // namespace

extern "C" {

rdma_event_channel* rdma_create_event_channel() {
  return null_on_error([] { return objects::add(std::make_shared<cm::EventChannel>(), {}); });
}

void rdma_destroy_event_channel(rdma_event_channel* channel) {
  error_of([=] { objects::destroy<cm::EventChannel>(channel); });
}

int rdma_get_cm_event(rdma_event_channel* channel, rdma_cm_event** event) {
  return wait_for_event(
      [=] { return given(event), objects::find<cm::EventChannel>(channel)->c()->fd; },
      [=] {
        *event = CmId::take_event(*objects::find<cm::EventChannel>(channel)).release();
        return *event != nullptr;
      });
}

int rdma_ack_cm_event(rdma_cm_event* event) {
  return minus_one_on_error([=] {
    CmId::acknowledge(std::unique_ptr<cm::Event>(static_cast<cm::Event*>(&given(event))));
  });
}

ibv_context** rdma_get_devices(int* count) {
  if (count != nullptr) *count = 0;
  return null_on_error([=] {
    ibv_context* context = cm::shared_context();
    if (count != nullptr) *count = 1;
    return new ibv_context*[2]{context, nullptr};
  });
}

void rdma_free_devices(ibv_context** list) { delete[] list; }

int rdma_getaddrinfo(const char* node, const char* service, const rdma_addrinfo* hints,
                     rdma_addrinfo** result) {
  int lookup_error = 0;
  const int failed = minus_one_on_error(
      [&] { lookup_error = cm::find_addresses(node, service, hints, given(result)); });
  return failed != 0 ? failed : lookup_error;
}

void rdma_freeaddrinfo(rdma_addrinfo* list) { cm::free_addresses(list); }

int rdma_create_id(rdma_event_channel* channel, rdma_cm_id** id, void* context,
                   rdma_port_space space) {
  return minus_one_on_error([=] {
    rdma_cm_id*& made = given(id);
    made = CmId::create(channel, context, cm::port_space(space))->c();
  });
}

int rdma_destroy_id(rdma_cm_id* id) {
  return minus_one_on_error([=] { objects::destroy<CmId>(id); });
}

int rdma_migrate_id(rdma_cm_id* id, rdma_event_channel* channel) {
  return minus_one_on_error([=] { CmId::find(id)->migrate(channel); });
}

int rdma_set_option(rdma_cm_id* id, int level, int name, void* value, std::size_t size) {
  if (id == nullptr && level == kPrivateLevel && name == kYieldTcpPort) {
    return minus_one_on_error([value] {
      const SocketAddress address = address_from(static_cast<const sockaddr*>(value));
      const auto lock = cm::lock_manager();
      return Device::instance().provider().yield_port(address) ? 0 : EADDRINUSE;
    });
  }
  return with(id, [=](CmId& found) {
    found.set_option(level, name, {&given(static_cast<const std::byte*>(value)), size});
  });
}

int rdma_bind_addr(rdma_cm_id* id, sockaddr* address) {
  return with(id, [=](CmId& found) { found.bind(address_from(address)); });
}

// Both take no time, since there is no neighbour to ask.
int rdma_resolve_addr(rdma_cm_id* id, sockaddr* source, sockaddr* destination, int /*timeout_ms*/) {
  return with_event(id, [=](CmId& found) {
    const bool has_source = source != nullptr && source->sa_family != AF_UNSPEC;
    found.resolve_address(has_source ? std::optional(address_from(source)) : std::nullopt,
                          address_from(destination));
  });
}

int rdma_resolve_route(rdma_cm_id* id, int /*timeout_ms*/) {
  return with_event(id, [](CmId& found) { found.resolve_route(); });
}

__be16 rdma_get_src_port(rdma_cm_id* id) { return port_in(id->route.addr.src_addr); }
__be16 rdma_get_dst_port(rdma_cm_id* id) { return port_in(id->route.addr.dst_addr); }

int rdma_listen(rdma_cm_id* id, int /*backlog*/) {
  return with(id, [](CmId& found) {
    found.listen();
    RunRecord::of_this_process();  // On the wildcard address, it has opened no context yet.
  });
}

int rdma_connect(rdma_cm_id* id, rdma_conn_param* wish) {
  return with_event(id, [=](CmId& found) { found.connection().connect(wish); });
}

int rdma_accept(rdma_cm_id* id, rdma_conn_param* wish) {
  return with_event(id, [=](CmId& found) {
    found.connection().accept(wish);
    return !found.connection().is_datagram();
  });
}

int rdma_reject(rdma_cm_id* id, const void* data, std::uint8_t size) {
  return reject(id, cm::kRejectByProgram, data, size);
}

int rdma_reject_ece(rdma_cm_id* id, const void* data, std::uint8_t size) {
  return reject(id, cm::kRejectVendorOption, data, size);
}

int rdma_init_qp_attr(rdma_cm_id* id, ibv_qp_attr* attributes, int* mask) {
  return with(id,
              [=](CmId& found) { given(mask) = found.connection().describe(given(attributes)); });
}

int rdma_establish(rdma_cm_id* id) {
  return with(id, [](CmId& found) { found.connection().establish(); });
}

// On one stream, data cannot overtake the message that establishes the connection.
int rdma_notify(rdma_cm_id* id, ibv_event_type event) {
  return with(id, [event](CmId& found) {
    const bool is_late = event == IBV_EVENT_COMM_EST && found.connection().is_up();
    refuse(is_late ? EISCONN : EINVAL, "the manager has no use for the event");
  });
}

int rdma_disconnect(rdma_cm_id* id) {
  return with_event(id, [](CmId& found) { return found.connection().disconnect(); });
}

int rdma_join_multicast_ex(rdma_cm_id* id, rdma_cm_join_mc_attr_ex* wish, void* context) {
  return with_event(id, [=](CmId& found) {
    require(given(wish).comp_mask < RDMA_CM_JOIN_MC_ATTR_RESERVED, EOPNOTSUPP, "a bit is unknown");
    require(wish->comp_mask == (RDMA_CM_JOIN_MC_ATTR_ADDRESS | RDMA_CM_JOIN_MC_ATTR_JOIN_FLAGS) &&
                wish->join_flags < RDMA_MC_JOIN_FLAG_RESERVED,
            EINVAL, "the address and a known kind of membership must be given");
    found.join_group(address_from(wish->addr),
                     wish->join_flags == RDMA_MC_JOIN_FLAG_SENDONLY_FULLMEMBER, context);
  });
}

int rdma_join_multicast(rdma_cm_id* id, sockaddr* group, void* context) {
  return with_event(id,
                    [=](CmId& found) { found.join_group(address_from(group), false, context); });
}

int rdma_leave_multicast(rdma_cm_id* id, sockaddr* group) {
  return with(id, [=](CmId& found) { found.leave_group(address_from(group)); });
}

}  // extern "C"
