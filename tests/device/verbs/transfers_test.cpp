// Requests that succeed.

#include <algorithm>
#include <atomic>
#include <deque>
#include <span>
#include <thread>

#include "device/support.hpp"

namespace conformance {
namespace {

// Around each size at which a device might change its method.
constexpr std::array<std::size_t, 9> kSizes{0, 1, 63, 4097, 8192, 8193, 70'001, 524'290, 3'000'001};
constexpr Shape kLarge{.buffer = 4 << 20};

void expect_sends_whole(ibv_qp_type type, std::span<const std::size_t> sizes) {
  const Pair pair({.type = type, .buffer = kLarge.buffer});
  for (const std::size_t size : sizes) {
    const Data data = pattern(size, static_cast<unsigned>(size));
    pair.a.buffer.fill(data);
    pair.b.expect(1, size + 1, size);
    ASSERT_EQ(pair.a.run(pair.request(IBV_WR_SEND, size)), IBV_WC_SUCCESS) << size;
    const ibv_wc received = pair.b.received();
    EXPECT_EQ(received.opcode, IBV_WC_RECV);
    EXPECT_EQ(received.wr_id, size);
    EXPECT_EQ(received.byte_len, size);
    EXPECT_TRUE(pair.b.buffer.holds(data, 1)) << size;
    EXPECT_TRUE(pair.b.buffer.holds({0}, size + 1)) << size;
  }
}

TEST(Send, ArrivesWholeAtEverySize) {
  expect_sends_whole(IBV_QPT_RC, kSizes);
  expect_sends_whole(IBV_QPT_UC, std::span(kSizes).first(7));
}

TEST(Send, OfMegabytesArrivesOnUcToo) { expect_sends_whole(IBV_QPT_UC, std::span(kSizes).last(2)); }

TEST(Send, ManyLongOnesAtOnceArriveWhetherOrNotTheReceiverPolls) {
  constexpr std::uint64_t kCount = 24;
  constexpr std::size_t kSize = 1 << 20;
  const Pair pair(kLarge);
  for (const bool polls : {false, true, false}) {
    for (std::uint64_t id = 0; id < kCount; ++id) pair.b.expect(0, kSize, id);
    for (std::uint64_t id = 0; id < kCount; ++id) {
      must(post(pair.a.qp.get(), {.parts = {pair.a.buffer.part(0, kSize)}, .id = id}));
    }
    for (ibv_cq* queue : polls ? std::array{pair.b.receives.get(), pair.a.sends.get()}
                               : std::array{pair.a.sends.get(), pair.b.receives.get()}) {
      for (std::uint64_t id = 0; id < kCount; ++id) {
        const ibv_wc completion = next_completion(queue);
        ASSERT_EQ(completion.status, IBV_WC_SUCCESS);
        ASSERT_EQ(completion.wr_id, id);
      }
    }
  }
}

TEST(Send, StreamsDoNotStarveOneAnother) {
  constexpr std::size_t kSize = 1 << 20;
  constexpr int kDepth = 1000;  // No stream ever runs dry.
  const auto send_one = [](const Pair& pair) {
    pair.b.expect(0, kSize);
    must(post(pair.a.qp.get(), {.parts = {pair.a.buffer.part(0, kSize)}}));
  };
  std::deque<Pair> pairs;
  while (pairs.size() < 6)
    pairs.emplace_back(Shape{.buffer = kSize, .depth = kDepth, .completions = kDepth});
  for (int i = 0; i < kDepth; ++i) std::ranges::for_each(pairs, send_one);
  std::vector<int> sent(pairs.size());
  while (std::ranges::min(sent) < 64) {
    for (std::size_t i = 0; i < pairs.size(); ++i) {
      if (const auto completion = poll_for(pairs[i].a.sends.get(), {})) {
        ASSERT_EQ(completion->status, IBV_WC_SUCCESS);
        ASSERT_EQ(pairs[i].b.received().status, IBV_WC_SUCCESS);
        send_one(pairs[i]);
        ASSERT_LT(++sent[i], kDepth / 2) << testing::PrintToString(sent);
      }
    }
  }
}

TEST(OneSided, MovesExactlyItsBytesAtEverySize) {
  for (const ibv_wr_opcode opcode : {IBV_WR_RDMA_WRITE, IBV_WR_RDMA_READ}) {
    const Pair pair(kLarge);
    const bool reads = opcode == IBV_WR_RDMA_READ;
    const Buffer& from = reads ? pair.b.buffer : pair.a.buffer;
    const Buffer& to = reads ? pair.a.buffer : pair.b.buffer;
    for (const std::size_t size : kSizes) {
      from.fill(pattern(size + 1, static_cast<unsigned>(size)));
      ASSERT_EQ(pair.a.run(pair.request(opcode, size)), IBV_WC_SUCCESS) << size;
      EXPECT_TRUE(to.holds(from.read(0, size))) << size;
      EXPECT_TRUE(to.holds({0}, size)) << size;
    }
  }
}

TEST(OneSided, OfTensOfMegabytesArrives) {
  constexpr std::size_t kSize = (20 << 20) + 3;
  for (const ibv_wr_opcode opcode : {IBV_WR_RDMA_WRITE, IBV_WR_RDMA_WRITE_WITH_IMM}) {
    const Pair pair({.buffer = kSize});
    pair.a.buffer.fill(pattern(kSize));
    pair.b.expect(0, 0);
    ASSERT_EQ(pair.a.run(pair.request(opcode, kSize)), IBV_WC_SUCCESS);
    pair.a.buffer.fill(Data(kSize));
    ASSERT_EQ(pair.a.run(pair.request(IBV_WR_RDMA_READ, kSize)), IBV_WC_SUCCESS);
    EXPECT_TRUE(pair.a.buffer.holds(pattern(kSize)));
  }
}

TEST(OneSided, OfNoBytesNeedsNoKey) {
  const Pair pair;
  EXPECT_EQ(pair.a.run({.opcode = IBV_WR_RDMA_WRITE, .key = 0xbad}), IBV_WC_SUCCESS);
  EXPECT_EQ(pair.a.run({.opcode = IBV_WR_RDMA_READ, .key = 0xbad}), IBV_WC_SUCCESS);
}

TEST(Immediate, ComesWithSendAndWrite) {
  const Pair pair(kLarge);
  for (const std::size_t size : {16, 100'000}) {
    for (const ibv_wr_opcode opcode : {IBV_WR_SEND_WITH_IMM, IBV_WR_RDMA_WRITE_WITH_IMM}) {
      const bool writes = opcode == IBV_WR_RDMA_WRITE_WITH_IMM;
      const Data data = pattern(size, opcode + 7);
      pair.a.buffer.fill(data);
      pair.b.expect(0, writes ? 0 : size);
      Request request = pair.request(opcode, size);
      request.immediate = 0x01020304;
      ASSERT_EQ(pair.a.run(request), IBV_WC_SUCCESS);
      const ibv_wc received = pair.b.received();
      EXPECT_EQ(received.opcode, writes ? IBV_WC_RECV_RDMA_WITH_IMM : IBV_WC_RECV);
      EXPECT_NE(received.wc_flags & IBV_WC_WITH_IMM, 0);
      EXPECT_EQ(received.imm_data, request.immediate);
      EXPECT_EQ(received.byte_len, size);
      EXPECT_TRUE(pair.b.buffer.holds(data));
    }
  }
}

TEST(Send, GathersAndScatters) {
  const Pair pair(kLarge);
  const Buffer& from = pair.a.buffer;
  const Buffer& to = pair.b.buffer;
  from.fill(pattern(1 << 20));
  for (const std::size_t unit : {10, 30'000}) {
    must(post_receive(pair.b.qp.get(), {to.part(8 * unit, 2 * unit), to.part(0, 5 * unit)}));
    ASSERT_EQ(pair.a.run({.parts = {from.part(9 * unit, unit), from.part(0, 3 * unit),
                                    from.part(5 * unit, 1)}}),
              IBV_WC_SUCCESS);
    EXPECT_EQ(pair.b.received().byte_len, 4 * unit + 1);
    EXPECT_TRUE(to.holds(from.read(9 * unit, unit), 8 * unit));
    EXPECT_TRUE(to.holds(from.read(0, unit), 9 * unit));
    EXPECT_TRUE(to.holds(from.read(unit, 2 * unit), 0));
    EXPECT_TRUE(to.holds(from.read(5 * unit, 1), 2 * unit));
  }
}

TEST(Send, InlineIsCopiedWhenPosted) {
  const Pair pair;
  Data unregistered = pattern(64);
  must(
      post(pair.a.qp.get(), {.parts = {{reinterpret_cast<std::uintptr_t>(unregistered.data()), 64}},
                             .flags = IBV_SEND_SIGNALED | IBV_SEND_INLINE}));
  unregistered.assign(64, 0);
  pair.b.expect(0, 64);
  EXPECT_EQ(pair.b.received().status, IBV_WC_SUCCESS);
  EXPECT_TRUE(pair.b.buffer.holds(pattern(64)));
}

TEST(Send, WaitsForAReceiveAndKeepsItsPlace) {
  const Pair pair(kLarge);
  pair.a.buffer.fill(pattern(1 << 20));
  must(post(pair.a.qp.get(), {.parts = {pair.a.buffer.part(0, 1 << 20)}, .id = 1}));
  must(post(pair.a.qp.get(), {IBV_WR_RDMA_WRITE,
                              {pair.a.buffer.part(0, 8)},
                              pair.b.buffer.address(2 << 20),
                              pair.b.buffer.region->rkey}));
  EXPECT_FALSE(poll_for(pair.a.sends.get(), kQuiet));
  EXPECT_TRUE(pair.b.buffer.is_untouched());
  pair.b.expect(0, 1 << 20);
  EXPECT_EQ(next_completion(pair.a.sends.get()).wr_id, 1);
  EXPECT_EQ(next_completion(pair.a.sends.get()).opcode, IBV_WC_RDMA_WRITE);
  EXPECT_TRUE(pair.b.buffer.holds(pattern(1 << 20)));
}

TEST(Send, OnlySignalledRequestsComplete) {
  const Pair pair;
  for (const std::uint64_t id : {1, 2, 3}) {
    pair.b.expect(0, 8);
    must(post(pair.a.qp.get(), {.flags = id == 3 ? unsigned{IBV_SEND_SIGNALED} : 0, .id = id}));
  }
  EXPECT_EQ(next_completion(pair.a.sends.get()).wr_id, 3);
}

TEST(Fence, HoldsAWriteUntilTheReadBeforeItIsDone) {
  const Pair pair(kLarge);
  constexpr std::size_t kSize = 2 << 20;
  pair.b.buffer.fill(pattern(kSize));
  must(post(pair.a.qp.get(), pair.request(IBV_WR_RDMA_READ, kSize)));
  must(post(pair.a.qp.get(), {IBV_WR_RDMA_WRITE,
                              {pair.a.buffer.part(kSize - 8, 8)},
                              pair.b.buffer.address(kSize),
                              pair.b.buffer.region->rkey,
                              IBV_SEND_SIGNALED | IBV_SEND_FENCE}));
  for (int i = 0; i < 2; ++i) EXPECT_EQ(next_completion(pair.a.sends.get()).status, IBV_WC_SUCCESS);
  EXPECT_TRUE(pair.b.buffer.holds(pair.b.buffer.read(kSize - 8, 8), kSize));
}

TEST(Atomics, ReturnTheOldValue) {
  const Pair pair;
  const auto old_value = [&](ibv_wr_opcode opcode, std::uint64_t operand, std::uint64_t swap) {
    Request request = pair.request(opcode, 8);
    request.compare_or_add = operand;
    request.swap = swap;
    must(pair.a.run(request));
    return *reinterpret_cast<std::uint64_t*>(pair.a.buffer.memory.get());
  };
  EXPECT_EQ(old_value(IBV_WR_ATOMIC_FETCH_AND_ADD, 5, 0), 0);
  EXPECT_EQ(old_value(IBV_WR_ATOMIC_CMP_AND_SWP, 4, 77), 5);
  EXPECT_EQ(old_value(IBV_WR_ATOMIC_CMP_AND_SWP, 5, 1ULL << 40), 5);
  EXPECT_EQ(old_value(IBV_WR_ATOMIC_FETCH_AND_ADD, 0, 0), 1ULL << 40);
}

TEST(Atomics, FromSeveralThreadsLoseNoUpdate) {
  constexpr int kThreads = 3;
  constexpr int kAdditions = 200;
  const Node target;
  {
    std::vector<std::jthread> threads;
    threads.reserve(kThreads);
    for (int i = 0; i < kThreads; ++i) {
      threads.emplace_back([&target] {
        const Node own;
        const auto far_end = target.make_queue_pair();
        Card card = target.card();
        card.number = far_end->qp_num;
        connect(far_end.get(), own.card());
        connect(own.qp.get(), card);
        Request add{IBV_WR_ATOMIC_FETCH_AND_ADD, {own.buffer.part(0, 8)}, card.address, card.key};
        add.compare_or_add = 1;
        for (int n = 0; n < kAdditions; ++n) ASSERT_EQ(own.run(add), IBV_WC_SUCCESS);
      });
    }
  }
  EXPECT_EQ(*reinterpret_cast<std::uint64_t*>(target.buffer.memory.get()), kThreads * kAdditions);
}

// Each slot of the buffers belongs to one request at a time, so a plain copy predicts the result.
void run_mixed_traffic(const Node& from, const Node& to, std::size_t base, unsigned seed) {
  constexpr std::size_t kSlot = 96 << 10;
  constexpr std::size_t kSlots = 16;
  constexpr std::array kOpcodes{IBV_WR_SEND, IBV_WR_RDMA_WRITE, IBV_WR_RDMA_READ,
                                IBV_WR_RDMA_WRITE_WITH_IMM};
  std::mt19937 random(seed);
  for (int round = 0; round < 12; ++round) {
    std::vector<Data> sent;
    std::array<ibv_wr_opcode, kSlots> opcodes{};
    for (std::size_t slot = 0; slot < kSlots; ++slot) {
      const std::size_t at = base + slot * kSlot;
      const ibv_wr_opcode opcode = opcodes[slot] = kOpcodes[random() % kOpcodes.size()];
      const std::size_t size = 1 + random() % (random() % 2 == 0 ? kSlot : 300);
      sent.push_back(pattern(size, static_cast<unsigned>(random())));
      (opcode == IBV_WR_RDMA_READ ? to : from).buffer.fill(sent.back(), at);
      if (opcode == IBV_WR_SEND || opcode == IBV_WR_RDMA_WRITE_WITH_IMM) to.expect(at, kSlot, slot);
      must(post(from.qp.get(), {opcode,
                                {from.buffer.part(at, size)},
                                to.buffer.address(at),
                                to.buffer.region->rkey,
                                IBV_SEND_SIGNALED,
                                slot}));
    }
    for (std::size_t slot = 0; slot < kSlots; ++slot) {
      const ibv_wc done = next_completion(from.sends.get());
      ASSERT_EQ(done.status, IBV_WC_SUCCESS);
      ASSERT_EQ(done.wr_id, slot);
      if (opcodes[slot] == IBV_WR_SEND || opcodes[slot] == IBV_WR_RDMA_WRITE_WITH_IMM) {
        ASSERT_EQ(to.received().wr_id, slot);
      }
      const Node& holder = opcodes[slot] == IBV_WR_RDMA_READ ? from : to;
      ASSERT_TRUE(holder.buffer.holds(sent[slot], base + slot * kSlot));
    }
  }
}

TEST(Traffic, MixedInBothDirectionsArrivesInOrder) {
  const Pair pair(kLarge);
  const std::jthread back([&pair] { run_mixed_traffic(pair.b, pair.a, 2 << 20, 2); });
  run_mixed_traffic(pair.a, pair.b, 0, 1);
}

TEST(Builders, PostAllOrNothing) {
  Node a;
  const Node b;
  ibv_qp_init_attr_ex wish{.send_cq = a.sends.get(),
                           .recv_cq = a.receives.get(),
                           .cap = {8, 8, 2, 2, 64},
                           .qp_type = IBV_QPT_RC,
                           .comp_mask = IBV_QP_INIT_ATTR_PD | IBV_QP_INIT_ATTR_SEND_OPS_FLAGS,
                           .pd = a.domain.get(),
                           .send_ops_flags = IBV_QP_EX_WITH_SEND | IBV_QP_EX_WITH_RDMA_WRITE};
  a.qp = own(ibv_create_qp_ex(a.context.get(), &wish), ibv_destroy_qp);
  connect(a.qp.get(), b.card());
  connect(b.qp.get(), a.card());
  ibv_qp_ex* qp = ibv_qp_to_qp_ex(a.qp.get());
  a.buffer.fill(pattern(100));
  const auto build = [&](std::size_t inline_size) {
    Data text = pattern(inline_size, 9);
    ibv_wr_start(qp);
    qp->wr_flags = 0;
    ibv_wr_rdma_write(qp, b.buffer.region->rkey, b.buffer.address(1000));
    ibv_wr_set_sge(qp, a.buffer.region->lkey, a.buffer.address(), 100);
    qp->wr_id = 7;
    qp->wr_flags = IBV_SEND_SIGNALED;
    ibv_wr_send(qp);
    ibv_wr_set_inline_data(qp, text.data(), text.size());
  };

  b.expect(0, 64);
  build(8);
  ibv_wr_abort(qp);
  build(5000);
  EXPECT_NE(ibv_wr_complete(qp), 0);
  EXPECT_FALSE(poll_for(b.receives.get(), kQuiet));
  EXPECT_TRUE(b.buffer.is_untouched());
  build(20);
  ASSERT_EQ(ibv_wr_complete(qp), 0);
  EXPECT_EQ(next_completion(a.sends.get()).wr_id, 7);
  EXPECT_EQ(b.received().byte_len, 20);
  EXPECT_TRUE(b.buffer.holds(pattern(20, 9)));
  EXPECT_TRUE(b.buffer.holds(pattern(100), 1000));
}

}  // namespace
}  // namespace conformance
