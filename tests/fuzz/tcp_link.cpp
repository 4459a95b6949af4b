// The frames of a TCP link, to a queue pair that was connected by hand or by the manager.

#include <fcntl.h>

#include <bit>

#include "fuzz/victim.hpp"

namespace verbena::fuzz::tcp_link {
namespace {

using namespace conformance;

bool converse(Choices& choices, RawLink& link, ibv_qp* qp, Victim victim) {
  while (choices.any_left()) victim.step(choices, link, qp);
  return victim.judge(link, qp);
}

std::unique_ptr<RawLink> greet(Choices& choices, ibv_qp* qp, ibv_qp_type own_type) {
  connect(qp, {kPeerNumber, std::bit_cast<ibv_gid>(peer_params(own_type).gid)});
  auto link = raw_tcp_link(dial_loopback(static_cast<std::uint16_t>(qp->qp_num >> 8)));
  const wire::Hello hello{.target = qp->qp_num,
                          .source = kPeerNumber,
                          .queue_pair_type = static_cast<std::uint8_t>(own_type)};
  link->send_frame(wire::Kind::kHello, choices.spoiled(wire::bytes_of(hello)));
  return link;
}

bool run_managed(Choices& choices) {
  const Channel events;
  const Id listener = events.listen();
  const auto link = raw_tcp_link(dial_loopback(port_of(listener)));
  link->send_connect();
  const Id id = accept_next(events);
  link->send_frame(wire::Kind::kReady);
  return converse(choices, *link, id->qp, Victim(id->pd));
}

bool run_by_hand(Choices& choices) {
  const Node node({.type = choices.one_of({IBV_QPT_RC, IBV_QPT_UC, IBV_QPT_UD}),
                   .buffer = 1,
                   .completions = 15,
                   .has_shared_queue = choices.flag()});
  ibv_qp* qp = node.qp.get();
  const auto link = greet(choices, qp, qp->qp_type);
  return converse(choices, *link, qp, Victim(qp->pd, qp->srq));
}

bool run_xrc(Choices& choices) {
  const Node node({.buffer = 1, .completions = 15});
  ibv_context* context = node.context.get();
  ibv_xrcd_init_attr domain_wish{IBV_XRCD_INIT_ATTR_FD | IBV_XRCD_INIT_ATTR_OFLAGS, -1, O_CREAT};
  const auto domain = own(ibv_open_xrcd(context, &domain_wish), ibv_close_xrcd);
  ibv_srq_init_attr_ex queue_wish{.attr = {16, 1},
                                  .comp_mask = IBV_SRQ_INIT_ATTR_TM - 1,
                                  .srq_type = IBV_SRQT_XRC,
                                  .pd = node.domain.get(),
                                  .xrcd = domain.get(),
                                  .cq = node.receives.get()};
  const auto queue = own(ibv_create_srq_ex(context, &queue_wish), ibv_destroy_srq);
  ibv_qp_init_attr_ex wish{
      .qp_type = IBV_QPT_XRC_RECV, .comp_mask = IBV_QP_INIT_ATTR_XRCD, .xrcd = domain.get()};
  const auto qp = own(ibv_create_qp_ex(context, &wish), ibv_destroy_qp);
  const auto link = greet(choices, qp.get(), IBV_QPT_XRC_SEND);
  return converse(choices, *link, qp.get(), Victim(node.domain.get(), queue.get()));
}

bool run(View input) {
  Choices choices(input);
  return choices.one_of({run_managed, run_by_hand, run_xrc})(choices);
}

std::vector<Bytes> seeds() {
  std::vector all{bytes_from({0}), bytes_from({1, 0, 1, 0}), bytes_from({1, 1, 0, 0}),
                  bytes_from({1, 2, 0, 0}), bytes_from({2, 0})};
  for (Bytes& seed : all) append(seed, Victim::honest_steps());
  std::ranges::move(Victim::trespasses(bytes_from({0})), std::back_inserter(all));
  return all;
}

const bool is_added = add_target("tcp_link", {run, seeds});

}  // namespace
}  // namespace verbena::fuzz::tcp_link
