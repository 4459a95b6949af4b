// Completion queues and their events, shared receive queues, and datagrams.

#include <fcntl.h>

#include <future>

#include "device/support.hpp"

namespace conformance {
namespace {

void deliver(const Pair& pair, unsigned flags = 0) {
  pair.b.expect(0, 8);
  must(pair.a.run({.flags = IBV_SEND_SIGNALED | flags}));
}

ibv_cq* take_completion_event(const Node& node) {
  ibv_cq* queue = nullptr;
  void* context = nullptr;
  must(!is_readable(node.channel->fd) || ibv_get_cq_event(node.channel.get(), &queue, &context));
  EXPECT_EQ(context, &node);
  return queue;
}

TEST(CompletionEvents, ComeOncePerRequest) {
  const Pair pair;
  must(ibv_req_notify_cq(pair.b.receives.get(), 0));
  EXPECT_FALSE(is_readable(pair.b.channel->fd, 0ms));
  deliver(pair);
  EXPECT_EQ(take_completion_event(pair.b), pair.b.receives.get());
  ibv_ack_cq_events(pair.b.receives.get(), 1);
  deliver(pair);
  EXPECT_FALSE(is_readable(pair.b.channel->fd, kQuiet));

  fcntl(pair.b.channel->fd, F_SETFL, O_NONBLOCK);
  ibv_cq* queue = nullptr;
  void* context = nullptr;
  EXPECT_EQ(ibv_get_cq_event(pair.b.channel.get(), &queue, &context), -1);
  EXPECT_EQ(errno, EAGAIN);
}

TEST(CompletionEvents, CanBeLimitedToSolicitedOnes) {
  const Pair pair;
  must(ibv_req_notify_cq(pair.b.receives.get(), 1));
  deliver(pair);
  EXPECT_FALSE(is_readable(pair.b.channel->fd, kQuiet));
  deliver(pair, IBV_SEND_SOLICITED);
  ibv_ack_cq_events(take_completion_event(pair.b), 1);
}

TEST(CompletionEvents, ComeForACompletionThatWasThereAlready) {
  const Pair pair;
  deliver(pair);
  must(ibv_req_notify_cq(pair.b.receives.get(), 1));
  EXPECT_FALSE(is_readable(pair.b.channel->fd, kQuiet));
  must(ibv_req_notify_cq(pair.b.receives.get(), 0));
  ibv_ack_cq_events(take_completion_event(pair.b), 1);
  // That has used up the request.
  deliver(pair);
  EXPECT_FALSE(is_readable(pair.b.channel->fd, kQuiet));
}

TEST(Datagrams, SayInTheServiceLevelThatTheyCameOverIpv4) {
  const Datagrams pair;
  pair.b.expect(0, 48);
  must(pair.a.run(pair.datagram(8)));
  EXPECT_EQ(pair.b.received().sl, 2);
}

TEST(Device, HasTheAtomicsOfAnAdapter) {
  ibv_device_attr attributes{};
  must(ibv_query_device(open_device().get(), &attributes));
  EXPECT_EQ(attributes.atomic_cap, IBV_ATOMIC_HCA);
}

TEST(CompletionEvents, AreNotLostBetweenSpinningAndSleeping) {
  const Pair pair;
  for (int round = 0; round < 200; ++round) {
    poll_for(pair.b.receives.get(), round % 4 * 20us);
    must(ibv_req_notify_cq(pair.b.receives.get(), 0));
    deliver(pair);
    ibv_ack_cq_events(take_completion_event(pair.b), 1);
    ASSERT_TRUE(poll_for(pair.b.receives.get(), 0s));
  }
}

TEST(CompletionEvents, HoldUpDestructionUntilAcknowledged) {
  Pair pair;
  must(ibv_req_notify_cq(pair.b.receives.get(), 0));
  deliver(pair);
  ibv_cq* queue = take_completion_event(pair.b);
  pair.b.qp.reset();
  const auto destroyed = std::async(std::launch::async, [&pair] { pair.b.receives.reset(); });
  EXPECT_EQ(destroyed.wait_for(kQuiet), std::future_status::timeout);
  ibv_ack_cq_events(queue, 1);
}

TEST(CompletionQueues, OverrunIsAnEventAndFailsTheQueuePair) {
  const Node a;
  const Node b({.completions = 3});
  connect(a.qp.get(), b.card());
  connect(b.qp.get(), a.card());
  for (int i = 0; i <= b.receives->cqe; ++i) {
    b.expect(0, 8);
    must(post(a.qp.get(), {}));
  }
  const ibv_async_event event = next_event(b.context.get());
  EXPECT_EQ(event.event_type, IBV_EVENT_CQ_ERR);
  EXPECT_EQ(event.element.cq, b.receives.get());
  EXPECT_EQ(next_event(b.context.get()).event_type, IBV_EVENT_QP_FATAL);
}

TEST(CompletionQueues, KeepTheirEntriesWhenResized) {
  const Pair pair({.completions = 7});
  for (const std::uint64_t id : {1, 2, 3, 4}) pair.a.expect(0, 8, id);
  must(move_to(pair.a.qp.get(), IBV_QPS_ERR));
  EXPECT_EQ(pair.a.received().wr_id, 1);
  EXPECT_EQ(ibv_resize_cq(pair.a.receives.get(), 1), EINVAL);
  must(ibv_resize_cq(pair.a.receives.get(), 100));
  EXPECT_GE(pair.a.receives->cqe, 100);
  for (const std::uint64_t id : {2, 3, 4}) EXPECT_EQ(pair.a.received().wr_id, id);
}

TEST(CompletionQueues, ExtendedAreReadThroughACursor) {
  const Node a;
  Node b;
  ibv_cq_init_attr_ex wish{.cqe = 8, .wc_flags = IBV_WC_EX_WITH_BYTE_LEN | IBV_WC_EX_WITH_IMM};
  ibv_cq_ex* queue = ibv_create_cq_ex(b.context.get(), &wish);
  b.qp.reset();
  b.receives = own(ibv_cq_ex_to_cq(queue), ibv_destroy_cq);
  b.qp = b.make_queue_pair();
  connect(a.qp.get(), b.card());
  connect(b.qp.get(), a.card());
  ibv_poll_cq_attr plain{};
  EXPECT_EQ(ibv_start_poll(queue, &plain), ENOENT);
  b.expect(0, 64, 5);
  must(a.run({.opcode = IBV_WR_SEND_WITH_IMM, .parts = {a.buffer.part(0, 9)}, .immediate = 77}));
  for (const auto end = Clock::now() + kDeadline; ibv_start_poll(queue, &plain) != 0;) {
    ASSERT_LT(Clock::now(), end);
  }
  EXPECT_EQ(queue->wr_id, 5);
  EXPECT_EQ(ibv_wc_read_byte_len(queue), 9);
  EXPECT_EQ(ibv_wc_read_imm_data(queue), 77);
  EXPECT_EQ(ibv_next_poll(queue), ENOENT);
  ibv_end_poll(queue);
}

TEST(CompletionQueues, StampEachCompletionOnceWithTheWallClock) {
  const auto wall_clock = []() -> std::uint64_t {
    return std::chrono::system_clock::now().time_since_epoch() / 1ns;
  };
  Node a;
  const Node b;
  ibv_cq_init_attr_ex wish{.cqe = 64, .wc_flags = IBV_WC_EX_WITH_COMPLETION_TIMESTAMP_WALLCLOCK};
  ibv_cq_ex* queue = ibv_create_cq_ex(a.context.get(), &wish);
  a.qp.reset();
  a.sends = own(ibv_cq_ex_to_cq(queue), ibv_destroy_cq);
  a.qp = a.make_queue_pair();
  connect(a.qp.get(), b.card());
  connect(b.qp.get(), a.card());
  std::uint64_t last = wall_clock();
  for (int i = 0; i < 50; ++i) must(post(a.qp.get(), {IBV_WR_RDMA_WRITE}));
  for (int i = 0; i < 50; ++i) {
    ibv_poll_cq_attr plain{};
    for (const auto end = Clock::now() + kDeadline; ibv_start_poll(queue, &plain) != 0;) {
      ASSERT_LT(Clock::now(), end);
    }
    const std::uint64_t stamp = ibv_wc_read_completion_wallclock_ns(queue);
    EXPECT_EQ(ibv_wc_read_completion_wallclock_ns(queue), stamp);
    ibv_end_poll(queue);
    EXPECT_GE(stamp, std::exchange(last, stamp));
  }
  EXPECT_LE(last, wall_clock());
}

TEST(SharedQueues, FeedSeveralQueuePairsAndWarnAtTheirLimit) {
  const Pair pair({.has_shared_queue = true});
  const Node third;
  const auto second = pair.b.make_queue_pair();
  Card card = pair.b.card();
  card.number = second->qp_num;
  connect(third.qp.get(), card);
  connect(second.get(), third.card());
  EXPECT_EQ(post_receive(second.get(), {}), EINVAL);
  for (const std::uint64_t id : {1, 2, 3}) pair.b.expect(0, 8, id);
  ibv_srq_attr limit{.srq_limit = 2};
  must(ibv_modify_srq(pair.b.shared_queue.get(), &limit, IBV_SRQ_LIMIT));

  must(pair.a.run({}));
  EXPECT_EQ(pair.b.received().qp_num, pair.b.qp->qp_num);
  EXPECT_FALSE(is_readable(pair.b.context->async_fd, 0ms));
  must(third.run({}));
  const ibv_wc received = pair.b.received();
  EXPECT_EQ(received.qp_num, second->qp_num);
  EXPECT_EQ(received.wr_id, 2);
  EXPECT_EQ(next_event(pair.b.context.get()).event_type, IBV_EVENT_SRQ_LIMIT_REACHED);
  must(ibv_query_srq(pair.b.shared_queue.get(), &limit));
  EXPECT_EQ(limit.srq_limit, 0);
}

TEST(SharedQueues, KeepTheirReceivesWhenAQueuePairFails) {
  const Pair pair({.has_shared_queue = true});
  pair.b.expect(0, 8);
  must(move_to(pair.b.qp.get(), IBV_QPS_ERR));
  EXPECT_EQ(next_event(pair.b.context.get()).event_type, IBV_EVENT_QP_LAST_WQE_REACHED);
  EXPECT_FALSE(poll_for(pair.b.receives.get(), 0s));
}

TEST(Datagrams, ComeBehindAHeaderThatLeadsBack) {
  const Datagrams pair;
  pair.a.buffer.fill(pattern(4096));
  pair.b.expect(0, 4136);
  must(pair.a.run(pair.datagram(4096)));
  ibv_wc received = pair.b.received();
  EXPECT_EQ(received.byte_len, 4136);
  EXPECT_EQ(received.src_qp, pair.a.qp->qp_num);
  EXPECT_TRUE(pair.b.buffer.holds(pattern(4096), 40));

  auto* header = reinterpret_cast<ibv_grh*>(pair.b.buffer.memory.get());
  const auto back =
      own(ibv_create_ah_from_wc(pair.b.domain.get(), &received, header, 1), ibv_destroy_ah);
  pair.a.expect(0, 40);
  must(pair.b.run({.key = kQueueKey, .handle = back.get(), .target = received.src_qp}));
  EXPECT_EQ(pair.a.received().src_qp, pair.b.qp->qp_num);
}

TEST(Datagrams, WithAWrongQueueKeyOrNumberAreLost) {
  const Datagrams pair;
  pair.b.expect(0, 100);
  EXPECT_EQ(pair.a.run(pair.datagram(1, kQueueKey + 1)), IBV_WC_SUCCESS);
  Request astray = pair.datagram(2);
  astray.target ^= 0x80;
  EXPECT_EQ(pair.a.run(astray), IBV_WC_SUCCESS);
  must(pair.a.run(pair.datagram(3)));
  EXPECT_EQ(pair.b.received().byte_len, 43);
}

TEST(Datagrams, BeyondTheMtuStopOnlyTheSendQueue) {
  const Datagrams pair;
  EXPECT_EQ(pair.a.run(pair.datagram(4097)), IBV_WC_LOC_LEN_ERR);
  EXPECT_EQ(state_of(pair.a.qp.get()), IBV_QPS_SQE);
  must(move_to(pair.a.qp.get(), IBV_QPS_RTS));
  pair.b.expect(0, 48);
  must(pair.a.run(pair.datagram(8)));
  EXPECT_EQ(pair.b.received().status, IBV_WC_SUCCESS);
}

TEST(Datagrams, TooLongForTheReceiveLeaveItPosted) {
  for (const bool is_shared : {false, true}) {
    const Datagrams pair({.type = IBV_QPT_UD, .has_shared_queue = is_shared});
    pair.b.expect(0, 48, 1);
    pair.b.expect(0, 100, 2);
    must(pair.a.run(pair.datagram(9)));
    must(pair.a.run(pair.datagram(8)));
    const ibv_wc received = pair.b.received();
    EXPECT_EQ(received.status, IBV_WC_SUCCESS);
    EXPECT_EQ(received.wr_id, 1);
    EXPECT_EQ(received.byte_len, 48);
  }
}

TEST(Datagrams, ReachAGroupsMembersUntilTheyLeave) {
  const Datagrams pair;
  const ibv_gid group{
      {0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0xff, 0xff, 239, static_cast<std::uint8_t>(getpid() >> 16),
       static_cast<std::uint8_t>(getpid() >> 8), static_cast<std::uint8_t>(getpid())}};
  const auto to_group = pair.handle_for(group);
  const Request message{.key = kQueueKey, .handle = to_group.get(), .target = 0xffffff};
  for (const Node* member : {&pair.a, &pair.b}) {
    must(ibv_attach_mcast(member->qp.get(), &group, 0));
    member->expect(0, 40);
    member->expect(0, 40);
  }
  must(pair.a.run(message));
  EXPECT_EQ(pair.a.received().status, IBV_WC_SUCCESS);
  EXPECT_EQ(pair.b.received().src_qp, pair.a.qp->qp_num);
  EXPECT_EQ(ibv_destroy_qp(pair.b.qp.get()), EBUSY);

  must(ibv_detach_mcast(pair.b.qp.get(), &group, 0));
  must(pair.a.run(message));
  EXPECT_EQ(pair.a.received().status, IBV_WC_SUCCESS);
  EXPECT_FALSE(poll_for(pair.b.receives.get(), kQuiet));
  must(ibv_detach_mcast(pair.a.qp.get(), &group, 0));
}

}  // namespace
}  // namespace conformance
