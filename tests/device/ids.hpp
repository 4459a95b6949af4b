#pragma once

// The conformance tests' hold on the connection manager.

#include <arpa/inet.h>

#include <rdma/rdma_cma.h>
#include <rdma/rdma_verbs.h>

#include "base/free_port.hpp"
#include "device/support.hpp"

namespace conformance {

using Id = std::shared_ptr<rdma_cm_id>;

using ports::free_port;

// Soft-RoCE is not on loopback; its guest names its address.
inline const char* own_ip() {
  const char* ip = std::getenv("RXE_ADDR");
  return ip != nullptr ? ip : "127.0.0.1";
}

struct Address {
  explicit Address(std::uint16_t port = 0, const char* ip = own_ip()) {
    auto& v4 = reinterpret_cast<sockaddr_in&>(storage);
    const bool is_v4 = inet_pton(AF_INET, ip, &v4.sin_addr) == 1;
    if (!is_v4) must(inet_pton(AF_INET6, ip, &storage.sin6_addr) != 1);
    storage.sin6_family = is_v4 ? AF_INET : AF_INET6;
    storage.sin6_port = htons(port);
  }
  sockaddr* get() { return reinterpret_cast<sockaddr*>(&storage); }

  sockaddr_in6 storage{};
};

inline Id own_id(rdma_cm_id* id) { return own(id, rdma_destroy_ep); }
inline std::uint16_t port_of(const Id& id) { return ntohs(rdma_get_src_port(id.get())); }

// A copy of an event that has been acknowledged.
struct Event : rdma_cm_event {
  Data private_data;
};

struct Channel {
  [[nodiscard]] Id make_id(rdma_port_space space = RDMA_PS_TCP) const {
    rdma_cm_id* id = nullptr;
    must(rdma_create_id(channel.get(), &id, nullptr, space));
    return own_id(id);
  }

  [[nodiscard]] Id listen(rdma_port_space space = RDMA_PS_TCP, Address address = Address()) const {
    Id id = make_id(space);
    must(rdma_bind_addr(id.get(), address.get()), "rdma_bind_addr");
    must(rdma_listen(id.get(), 1024), "rdma_listen");
    return id;
  }

  [[nodiscard]] Id resolve(Address address, rdma_port_space space = RDMA_PS_TCP) const {
    Id id = make_id(space);
    must(rdma_resolve_addr(id.get(), nullptr, address.get(), 2000));
    expect(RDMA_CM_EVENT_ADDR_RESOLVED);
    must(rdma_resolve_route(id.get(), 2000));
    expect(RDMA_CM_EVENT_ROUTE_RESOLVED);
    return id;
  }

  [[nodiscard]] Event next() const {
    rdma_cm_event* event = nullptr;
    must(!is_readable(channel->fd) || rdma_get_cm_event(channel.get(), &event),
         "waiting for an event");
    const auto* data = static_cast<const std::uint8_t*>(event->param.conn.private_data);
    Event copy{*event, {data, data + event->param.conn.private_data_len}};
    rdma_ack_cm_event(event);
    return copy;
  }

  // The end of an earlier connection's wait may come at any time.
  Event expect(rdma_cm_event_type type) const {
    Event event = next();
    while (event.event == RDMA_CM_EVENT_TIMEWAIT_EXIT && event.event != type) event = next();
    if (event.event != type) {
      throw std::runtime_error(std::string(rdma_event_str(event.event)) + " with status " +
                               std::to_string(event.status) + " came for " + rdma_event_str(type));
    }
    return event;
  }

  std::shared_ptr<rdma_event_channel> channel =
      own(rdma_create_event_channel(), rdma_destroy_event_channel);
};

inline void add_queue_pair(const Id& id, ibv_qp_type type = IBV_QPT_RC, ibv_cq* queue = nullptr) {
  ibv_qp_init_attr wish{nullptr, queue, queue, nullptr, {8, 8, 1, 1, 0}, type};
  must(rdma_create_qp(id.get(), nullptr, &wish), "rdma_create_qp");
}

inline Id accept_next(const Channel& channel, ibv_cq* queue = nullptr) {
  Id id = own_id(channel.expect(RDMA_CM_EVENT_CONNECT_REQUEST).id);
  add_queue_pair(id, IBV_QPT_RC, queue);
  must(rdma_accept(id.get(), nullptr), "rdma_accept");
  return id;
}

inline Id start_connecting(const Channel& channel, std::uint16_t port, ibv_cq* queue = nullptr) {
  Id id = channel.resolve(Address(port));
  add_queue_pair(id, IBV_QPT_RC, queue);
  must(rdma_connect(id.get(), nullptr), "rdma_connect");
  return id;
}

// Both ends of a connection, in this process.
struct Connection {
  Connection() {
    client_events.expect(RDMA_CM_EVENT_ESTABLISHED);
    server_events.expect(RDMA_CM_EVENT_ESTABLISHED);
  }

  Channel server_events;
  Channel client_events;
  Id listener = server_events.listen();
  Id client = start_connecting(client_events, port_of(listener));
  Id server = accept_next(server_events);
};

// Whether a message gets from one id's queue pair to the other's.
inline bool carries_a_message(const Id& from, const Id& to, std::uint32_t shared_queue = 0) {
  const Buffer out(from->pd, 4096);
  const Buffer in(to->pd, 4096);
  out.fill(pattern(100));
  must(rdma_post_recv(to.get(), nullptr, in.memory.get(), in.size, in.region.get()));
  must(post(from->qp, {.parts = {out.part(0, 100)}, .target = shared_queue}));
  return next_completion(from->send_cq).status == IBV_WC_SUCCESS &&
         next_completion(to->recv_cq).byte_len == 100 && in.holds(pattern(100));
}

}  // namespace conformance
