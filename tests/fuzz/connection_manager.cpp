// The connection manager's messages, from either end, between the program's own calls.

#include "base/unique_fd.hpp"
#include "fuzz/victim.hpp"

namespace verbena::fuzz::connection_manager {
namespace {

using namespace conformance;

enum Turn : std::uint8_t { kTraffic, kSendParams, kSendControl, kCall, kTurnCount };

ibv_qp_type type_in(rdma_port_space space) {
  return space == RDMA_PS_UDP ? IBV_QPT_UD : IBV_QPT_RC;
}

void call(Choices& choices, const Channel& events, rdma_cm_id* id) {
  switch (choices.below(5)) {
    case 0:
      rdma_accept(id, nullptr);
      break;
    case 1:
      rdma_reject(id, nullptr, 0);
      break;
    case 2:
      rdma_disconnect(id);
      break;
    case 3:
      rdma_establish(id);
      break;
    default:
      if (is_readable(events.channel->fd, 1ms)) std::ignore = events.next();
  }
}

bool converse(Choices& choices, const Channel& events, rdma_cm_id* id, RawLink& link) {
  using enum wire::Kind;
  Victim victim(id->pd);
  while (choices.any_left()) {
    const std::uint8_t turn = choices.below(kTurnCount);
    if (turn == kTraffic) victim.step(choices, link, id->qp);
    if (turn == kCall) call(choices, events, id);
    if (turn == kSendParams) {
      link.send_frame(kAccept, choices.spoiled(wire::bytes_of(peer_params(id->qp_type))));
    }
    if (turn == kSendControl) {
      const wire::Kind kind = choices.one_of({kReady, kReject, kDisconnect, kConnect, kHello});
      link.send_frame(kind, choices.bytes(choices.number()));
    }
  }
  const bool has_written = victim.judge(link, id->qp);
  while (is_readable(events.channel->fd, 0ms)) std::ignore = events.next();
  return has_written;
}

bool run_active(Choices& choices, rdma_port_space space) {
  UniqueFd listener(socket(AF_INET, SOCK_STREAM | SOCK_CLOEXEC, 0));
  Address address;
  socklen_t size = sizeof(sockaddr_in);
  must(!listener || bind(listener.get(), address.get(), size) || listen(listener.get(), 1) ||
       getsockname(listener.get(), address.get(), &size));
  const Channel events;
  const Id id = events.resolve(address, space);
  add_queue_pair(id, type_in(space));
  must(rdma_connect(id.get(), nullptr));
  must(!is_readable(listener.get()));
  const auto link = raw_tcp_link(accept4(listener.get(), nullptr, nullptr, SOCK_CLOEXEC));
  listener.reset();
  return converse(choices, events, id.get(), *link);
}

bool run_passive(Choices& choices, rdma_port_space space) {
  const Channel events;
  const Id listener = events.listen(space, Address(0, choices.one_of({"127.0.0.1", "0.0.0.0"})));
  const int socket = dial_loopback(port_of(listener));
  const auto link = raw_tcp_link(socket);
  const wire::ConnParams params = peer_params(type_in(space));
  const wire::Connect request{
      .port_space = static_cast<std::uint16_t>(space), .destination = params.gid, .params = params};
  link->send_frame(wire::Kind::kConnect, choices.spoiled(wire::bytes_of(request)));

  std::array<pollfd, 2> outcomes{{{events.channel->fd, POLLIN}, {socket, POLLIN}}};
  while (poll(outcomes.data(), outcomes.size(), -1) < 0) continue;
  if (outcomes[0].revents == 0) return false;
  const Id id = own_id(events.expect(RDMA_CM_EVENT_CONNECT_REQUEST).id);
  ibv_qp_init_attr wish{.cap = {8, 8, 1, 1, 0}, .qp_type = id->qp_type};
  const bool is_plain = wish.qp_type <= IBV_QPT_UD;
  if (!is_plain || rdma_create_qp(id.get(), nullptr, &wish) != 0) return false;
  return converse(choices, events, id.get(), *link);
}

bool run(View input) {
  Choices choices(input);
  const rdma_port_space space = choices.one_of({RDMA_PS_TCP, RDMA_PS_UDP, RDMA_PS_IB});
  return choices.flag() ? run_active(choices, space) : run_passive(choices, space);
}

std::vector<Bytes> seeds() {
  std::vector<Bytes> all;
  for (std::uint8_t space = 0; space < 3; ++space) {
    all.push_back(bytes_from({space, 0, 0, 0, kCall, 0, kSendControl, 0, 0, kTraffic, 0, 2}));
    all.push_back(bytes_from({space, 1, kSendParams, 0, kSendControl, 0, 0, kCall, 4, kCall, 2}));
  }
  return all;
}

const bool is_added = add_target("connection_manager", {run, seeds});

}  // namespace
}  // namespace verbena::fuzz::connection_manager
