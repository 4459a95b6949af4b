// The frames of a TCP link, to a queue pair that was connected by hand or by the manager.

#include "fuzz/victim.hpp"

namespace verbena::fuzz::tcp_link {
namespace {

using namespace conformance;

bool converse(Choices& choices, RawLink& link, ibv_qp* qp) {
  Victim victim(qp->pd);
  while (choices.any_left()) victim.step(choices, link, qp);
  return victim.judge(link, qp);
}

bool run_by_hand(Choices& choices) {
  const Node node({.type = choices.one_of({IBV_QPT_RC, IBV_QPT_UC, IBV_QPT_UD}),
                   .buffer = 1,
                   .completions = 15,
                   .has_shared_queue = choices.flag()});
  ibv_qp* qp = node.qp.get();
  connect(qp, {kPeerNumber, node.card().gid});
  const auto link = raw_tcp_link(dial_loopback(static_cast<std::uint16_t>(qp->qp_num >> 8)));
  const wire::Hello hello{.target = qp->qp_num,
                          .source = kPeerNumber,
                          .queue_pair_type = static_cast<std::uint8_t>(qp->qp_type)};
  link->send_frame(wire::Kind::kHello, choices.spoiled(wire::bytes_of(hello)));
  return converse(choices, *link, qp);
}

bool run(View input) {
  Choices choices(input);
  if (choices.flag()) return run_by_hand(choices);
  const Channel events;
  const Id listener = events.listen();
  const auto link = raw_tcp_link(dial_loopback(port_of(listener)));
  link->send_connect();
  const Id id = accept_next(events);
  link->send_frame(wire::Kind::kReady);
  return converse(choices, *link, id->qp);
}

std::vector<Bytes> seeds() {
  std::vector all{bytes_from({0}), bytes_from({1, 0, 1, 0}), bytes_from({1, 1, 0, 0}),
                  bytes_from({1, 2, 0, 0})};
  for (Bytes& seed : all) append(seed, Victim::honest_steps());
  return all;
}

const bool is_added = add_target("tcp_link", {run, seeds});

}  // namespace
}  // namespace verbena::fuzz::tcp_link
