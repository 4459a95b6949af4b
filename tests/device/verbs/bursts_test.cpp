// Short requests in quick succession, which a device may let travel together.

#include "device/support.hpp"

namespace conformance {
namespace {

constexpr std::uint32_t kBurst = 45;  // No multiple of any likely batch.
constexpr Shape kRoomy{.buffer = 1 << 20};

// Nothing orders this with the WRITEs that it watches.
__attribute__((no_sanitize("thread"))) bool comes_to_hold(const Buffer& buffer, std::size_t offset,
                                                          std::uint8_t value) {
  const volatile std::uint8_t* byte = buffer.memory.get() + offset;
  for (const auto end = Clock::now() + kDeadline; *byte != value;) {
    if (Clock::now() > end) return false;
  }
  return true;
}

// Only the last is signalled. The requests are made beforehand, so that they are posted quickly.
void post_burst(const Node& from, const Card& to, ibv_wr_opcode opcode, std::size_t size) {
  std::array<ibv_sge, kBurst> parts;
  std::array<ibv_send_wr, kBurst> requests;
  for (std::uint32_t i = 0; i < kBurst; ++i) {
    parts[i] = from.buffer.part(i * size, size);
    requests[i] = {.sg_list = &parts[i],
                   .num_sge = 1,
                   .opcode = opcode,
                   .send_flags = i + 1 == kBurst ? unsigned{IBV_SEND_SIGNALED} : 0U,
                   .wr = {.rdma = {to.address + i * size, to.key}}};
  }
  ibv_send_wr* refused = nullptr;
  for (ibv_send_wr& request : requests) must(ibv_post_send(from.qp.get(), &request, &refused));
}

TEST(Bursts, ArriveWholeAndInOrder) {
  const Pair pair(kRoomy);
  const Card target = pair.b.card();
  for (unsigned round = 1; round <= 60; ++round) {
    const std::size_t size = std::array<std::size_t, 4>{8, 1500, 4096, 8192}[round % 4];
    const auto opcode = std::array{IBV_WR_SEND, IBV_WR_RDMA_WRITE, IBV_WR_RDMA_READ}[round % 3];
    const bool reads = opcode == IBV_WR_RDMA_READ;
    const Data data = pattern(kBurst * size, round);
    (reads ? pair.b : pair.a).buffer.fill(data);
    const std::uint32_t receives = opcode == IBV_WR_SEND ? kBurst : 0;
    for (std::uint32_t i = 0; i < receives; ++i) pair.b.expect(i * size, size, i);
    std::ignore = state_of(pair.b.qp.get());  // Shows ThreadSanitizer what comes first.
    post_burst(pair.a, target, opcode, size);
    ASSERT_EQ(next_completion(pair.a.sends.get()).status, IBV_WC_SUCCESS);
    for (std::uint32_t i = 0; i < receives; ++i) ASSERT_EQ(pair.b.received().wr_id, i);
    std::ignore = state_of(pair.b.qp.get());
    ASSERT_TRUE((reads ? pair.a : pair.b).buffer.holds(data)) << round;
  }
}

TEST(Bursts, ArriveThoughTheirSenderMakesNoFurtherCall) {
  constexpr std::uint8_t kRounds = 100;
  Child child([](const Line& parent) {
    const Node node;
    const Card peer = meet(node, parent);
    for (std::uint8_t round = 1; round <= kRounds; ++round) {
      node.buffer.fill(Data(kBurst, round));
      post_burst(node, peer, IBV_WR_RDMA_WRITE, 1);
      parent.hear();
      must(next_completion(node.sends.get()).status);
    }
    parent.say(true);
  });
  const Node node;
  meet(node, child);
  for (std::uint8_t round = 1; round <= kRounds; ++round) {
    ASSERT_TRUE(comes_to_hold(node.buffer, kBurst - 1, round));
    child.say(true);
  }
  child.hear();
  EXPECT_TRUE(child.succeeds());
}

TEST(Bursts, WakeASenderThatWaitsForAnEvent) {
  const Pair pair;
  const Card target = pair.b.card();
  for (int round = 0; round < 100; ++round) {
    const bool arms_first = round % 2 == 0;
    if (arms_first) must(ibv_req_notify_cq(pair.a.sends.get(), 0));
    post_burst(pair.a, target, IBV_WR_RDMA_WRITE, 8);
    if (!arms_first) must(ibv_req_notify_cq(pair.a.sends.get(), 0));
    // Only an adapter's generosity gives an event for a completion that was there already.
    const bool was_there = !arms_first && poll_for(pair.a.sends.get(), {});
    if (is_readable(pair.a.channel->fd, was_there ? 0ms : kDeadline)) {
      ibv_cq* queue = nullptr;
      void* context = nullptr;
      must(ibv_get_cq_event(pair.a.channel.get(), &queue, &context));
      ibv_ack_cq_events(queue, 1);
    } else {
      ASSERT_TRUE(was_there);
    }
    if (!was_there) {
      ASSERT_EQ(next_completion(pair.a.sends.get()).status, IBV_WC_SUCCESS);
    }
  }
}

// A device may let a WRITE's acknowledgement wait for the answer, once it has seen that they come.
TEST(Bursts, AWriteCompletesWhenItsTargetStopsAnswering) {
  constexpr std::uint8_t kRounds = 100;
  const auto write = [](const Node& node, const Card& peer, std::uint8_t round) {
    node.buffer.fill({round}, 1);
    return node.run({IBV_WR_RDMA_WRITE, {node.buffer.part(1, 1)}, peer.address, peer.key});
  };
  const Child child([&](const Line& parent) {
    const Node node;
    const Card peer = meet(node, parent);
    for (std::uint8_t round = 1; round <= kRounds; ++round) {
      must(!comes_to_hold(node.buffer, 0, round));
      must(write(node, peer, round));
    }
    parent.hear();
  });
  const Node node;
  const Card peer = meet(node, child);
  for (std::uint8_t round = 1; round <= kRounds; ++round) {
    ASSERT_EQ(write(node, peer, round), IBV_WC_SUCCESS);
    ASSERT_TRUE(comes_to_hold(node.buffer, 0, round));
  }
  EXPECT_EQ(write(node, peer, 0), IBV_WC_SUCCESS);
}

}  // namespace
}  // namespace conformance
