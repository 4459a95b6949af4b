// Requests that break a rule, and memory windows.

#include "device/own_process.hpp"

namespace conformance {
namespace {

constexpr std::array<std::size_t, 2> kShortAndLong{8, 40'000};

TEST(RemoteAccess, OutsideTheGrantFailsAndChangesNothing) {
  const std::vector<std::function<void(const Pair&, Request&)>> mistakes{
      [](const Pair&, Request& request) { request.key ^= 0x100; },
      [](const Pair&, Request& request) { request.key ^= 1; },
      [](const Pair&, Request& request) { request.address -= 8; },
      [](const Pair& pair, Request& request) {
        request.address += pair.b.buffer.size - request.parts[0].length + 8;
      },
      [](const Pair&, Request& request) { request.address = UINT64_MAX - 7; },
      [](const Pair& pair, Request& request) {  // A true key of another protection domain.
        request.address = pair.a.buffer.address();
        request.key = pair.a.buffer.region->rkey;
      }};
  for (const auto opcode : {IBV_WR_RDMA_WRITE, IBV_WR_RDMA_READ, IBV_WR_ATOMIC_FETCH_AND_ADD}) {
    for (std::size_t i = 0; i < mistakes.size(); ++i) {
      SCOPED_TRACE("opcode " + std::to_string(opcode) + ", mistake " + std::to_string(i));
      const Pair pair;
      const bool writes = opcode == IBV_WR_RDMA_WRITE;
      (writes ? pair.a : pair.b).buffer.fill(pattern(pair.a.buffer.size));
      Request request = pair.request(opcode, opcode == IBV_WR_ATOMIC_FETCH_AND_ADD ? 8 : 40'000);
      mistakes[i](pair, request);
      EXPECT_EQ(pair.a.run(request), IBV_WC_REM_ACCESS_ERR);
      EXPECT_TRUE((writes ? pair.b : pair.a).buffer.is_untouched());
      EXPECT_EQ(state_of(pair.a.qp.get()), IBV_QPS_ERR);
    }
  }
}

TEST(RemoteAccess, NeedsTheRightOnRegionAndQueuePair) {
  for (const auto& [opcode, right] :
       {std::pair(IBV_WR_RDMA_WRITE, IBV_ACCESS_REMOTE_WRITE),
        std::pair(IBV_WR_RDMA_READ, IBV_ACCESS_REMOTE_READ),
        std::pair(IBV_WR_ATOMIC_CMP_AND_SWP, IBV_ACCESS_REMOTE_ATOMIC)}) {
    const Pair open;
    const Buffer guarded(open.b.domain.get(), 4096, kAllRights & ~right);
    EXPECT_EQ(
        open.a.run({opcode, {open.a.buffer.part(0, 8)}, guarded.address(), guarded.region->rkey}),
        IBV_WC_REM_ACCESS_ERR);
    const Pair closed({}, {.rights = static_cast<unsigned>(kAllRights & ~right)});
    EXPECT_EQ(closed.a.run(closed.request(opcode, 8)), IBV_WC_REM_INV_REQ_ERR);
  }
}

TEST(RemoteAccess, FailureStopsTheTargetAndTellsIt) {
  const Pair pair;
  pair.b.expect(0, 8);
  Request write = pair.request(IBV_WR_RDMA_WRITE, 8);
  ++write.key;
  must(post(pair.a.qp.get(), write));
  must(post(pair.a.qp.get(), {}));
  EXPECT_EQ(next_completion(pair.a.sends.get()).status, IBV_WC_REM_ACCESS_ERR);
  EXPECT_EQ(next_completion(pair.a.sends.get()).status, IBV_WC_WR_FLUSH_ERR);
  EXPECT_EQ(pair.b.received().status, IBV_WC_WR_FLUSH_ERR);
  const ibv_async_event event = next_event(pair.b.context.get());
  EXPECT_EQ(event.event_type, IBV_EVENT_QP_ACCESS_ERR);
  EXPECT_EQ(event.element.qp, pair.b.qp.get());
}

TEST(RemoteAccess, EndsWithDeregistration) {
  Pair pair;
  const Request read = pair.request(IBV_WR_RDMA_READ, 64);
  EXPECT_EQ(pair.a.run(read), IBV_WC_SUCCESS);
  pair.b.buffer.region.reset();
  EXPECT_EQ(pair.a.run(read), IBV_WC_REM_ACCESS_ERR);
}

TEST(RemoteAccess, ToMemoryThatWasUnmappedFailsWithoutACrash) {
  for (const auto opcode : {IBV_WR_RDMA_WRITE, IBV_WR_RDMA_READ, IBV_WR_ATOMIC_FETCH_AND_ADD}) {
    for (const std::size_t size : kShortAndLong) {
      const Pair pair;
      mprotect(pair.b.buffer.memory.get(), pair.b.buffer.size, PROT_NONE);
      EXPECT_EQ(pair.a.run(pair.request(opcode, size)), IBV_WC_REM_ACCESS_ERR) << opcode;
    }
  }
}

TEST(Atomics, MustBeAligned) {
  const Pair pair;
  Request add = pair.request(IBV_WR_ATOMIC_FETCH_AND_ADD, 8);
  add.address += 4;
  EXPECT_EQ(pair.a.run(add), IBV_WC_REM_INV_REQ_ERR);
}

TEST(LocalAccess, IsCheckedAfterEarlierRequestsAreDone) {
  for (const std::size_t size : kShortAndLong) {
    const Pair pair;
    pair.b.expect(0, size);
    pair.b.expect(0, size);
    Request send = pair.request(IBV_WR_SEND, size);
    must(post(pair.a.qp.get(), send));
    send.parts[0].lkey ^= 0x100;
    must(post(pair.a.qp.get(), send));
    EXPECT_EQ(next_completion(pair.a.sends.get()).status, IBV_WC_SUCCESS);
    EXPECT_EQ(next_completion(pair.a.sends.get()).status, IBV_WC_LOC_PROT_ERR);
  }
}

TEST(LocalAccess, ReadingNeedsLocalWrite) {
  const Pair pair;
  const Buffer read_only(pair.a.domain.get(), 4096, 0);
  Request read = pair.request(IBV_WR_RDMA_READ, 8);
  read.parts = {read_only.part(0, 8)};
  EXPECT_EQ(pair.a.run(read), IBV_WC_LOC_PROT_ERR);
}

TEST(LocalAccess, OfAFetchIsCheckedOnlyWhenTheAnswerComes) {
  for (const auto opcode : {IBV_WR_RDMA_READ, IBV_WR_ATOMIC_FETCH_AND_ADD}) {
    for (const bool is_remote_key_bad : {false, true}) {
      const Pair pair;
      Request fetch = pair.request(opcode, 8);
      fetch.compare_or_add = 1;
      fetch.parts[0].lkey ^= 0x100;
      if (is_remote_key_bad) fetch.key ^= 0x100;
      EXPECT_EQ(pair.a.run(fetch), is_remote_key_bad ? IBV_WC_REM_ACCESS_ERR : IBV_WC_LOC_PROT_ERR);
      std::ignore =
          state_of(pair.b.qp.get());  // Shows ThreadSanitizer that the atomic came before.
      EXPECT_EQ(pair.b.buffer.is_untouched(), opcode == IBV_WR_RDMA_READ || is_remote_key_bad);
    }
  }
}

TEST(Receive, ThatARefusedRequestUsesUpCarriesTheError) {
  for (const auto opcode : {IBV_WR_RDMA_WRITE_WITH_IMM, IBV_WR_SEND_WITH_INV}) {
    const Pair pair;
    pair.b.expect(0, 8, 1);
    pair.b.expect(0, 8, 2);
    Request request = pair.request(opcode, 8);
    request.immediate = request.key ^= 0x100;
    EXPECT_EQ(pair.a.run(request), IBV_WC_REM_ACCESS_ERR);
    const ibv_wc used = pair.b.received();
    EXPECT_EQ(used.wr_id, 1);
    EXPECT_EQ(used.status, IBV_WC_LOC_ACCESS_ERR);
    EXPECT_EQ(pair.b.received().status, IBV_WC_WR_FLUSH_ERR);
  }
}

TEST(Receive, TooShortFailsBothEnds) {
  for (const std::size_t size : kShortAndLong) {
    const Pair pair;
    pair.a.buffer.fill(pattern(size));
    pair.b.expect(0, size - 1);
    EXPECT_EQ(pair.a.run(pair.request(IBV_WR_SEND, size)), IBV_WC_REM_INV_REQ_ERR);
    EXPECT_EQ(pair.b.received().status, IBV_WC_LOC_LEN_ERR);
    EXPECT_TRUE(pair.b.buffer.holds(Data(pair.b.buffer.size - size + 1), size - 1));
  }
}

TEST(Receive, WithABadKeyFailsBothEnds) {
  for (const std::size_t size : kShortAndLong) {
    const Pair pair;
    ibv_sge part = pair.b.buffer.part(0, size);
    part.lkey ^= 0x100;
    must(post_receive(pair.b.qp.get(), {part}));
    EXPECT_EQ(pair.a.run(pair.request(IBV_WR_SEND, size)), IBV_WC_REM_OP_ERR);
    EXPECT_EQ(pair.b.received().status, IBV_WC_LOC_PROT_ERR);
  }
}

TEST(Receive, MissingExhaustsTheRnrRetries) {
  for (const std::uint8_t retries : {std::uint8_t{0}, std::uint8_t{3}}) {
    const Pair pair({}, {.rnr_retry = retries, .rnr_timer = 20});
    const auto start = Clock::now();
    EXPECT_EQ(pair.a.run({}), IBV_WC_RNR_RETRY_EXC_ERR);
    EXPECT_GE(Clock::now() - start, retries * 10ms);
    EXPECT_EQ(state_of(pair.b.qp.get()), IBV_QPS_RTS);
  }
}

TEST(Grace, HoldsASendUntilItsReceiveComesOrTheTimeIsUp) {
  in_own_process({{"VERBENA_RNR_GRACE_US", "50000"}}, [] {
    const Pair brief({}, {.rnr_retry = 0});
    const auto start = Clock::now();
    EXPECT_EQ(brief.a.run({}), IBV_WC_RNR_RETRY_EXC_ERR);
    EXPECT_GE(Clock::now() - start, 50ms);
  });
  in_own_process({{"VERBENA_RNR_GRACE_US", "60000000"}}, [] {
    const Pair patient({}, {.rnr_retry = 0});
    const std::jthread late([&] {
      std::this_thread::sleep_for(50ms);
      patient.b.expect(0, 8);
    });
    EXPECT_EQ(patient.a.run({}), IBV_WC_SUCCESS);
  });
}

TEST(Grace, KeepsASendOutOfABufferUntilItsCompletionIsPolled) {
  in_own_process({{"VERBENA_RNR_GRACE_US", "1000"}}, [] {
    const Pair pair;
    for (const unsigned seed : {1, 2}) {
      pair.b.expect(0, 8);
      pair.a.buffer.fill(pattern(8, seed));
      must(pair.a.run(pair.request(IBV_WR_SEND, 8)));
    }
    for (const unsigned seed : {1, 2}) {
      must(pair.b.received().status);
      EXPECT_TRUE(pair.b.buffer.holds(pattern(8, seed)));
    }
  });
}

TEST(Peer, InErrorOrDestroyedExhaustsTheRetries) {
  for (const bool destroys : {false, true}) {
    Pair pair({}, {.timeout = 14});
    const Request write = pair.request(IBV_WR_RDMA_WRITE, 8);
    EXPECT_EQ(pair.a.run(write), IBV_WC_SUCCESS);
    must(move_to(pair.b.qp.get(), IBV_QPS_ERR));
    if (destroys) pair.b.qp.reset();
    pair.a.buffer.fill(pattern(8));
    const auto began = Clock::now();
    EXPECT_EQ(pair.a.run(write), IBV_WC_RETRY_EXC_ERR);
    EXPECT_GE(Clock::now() - began, 50ms) << "it could overtake other queue pairs' successes";
    EXPECT_TRUE(pair.b.buffer.is_untouched());
  }
}

TEST(Peer, ConnectedToAnotherTakesNothingFromUs) {
  const Pair pair;
  const Node intruder;
  connect(intruder.qp.get(), pair.b.card(), {.timeout = 12});
  intruder.buffer.fill(pattern(8));
  EXPECT_EQ(intruder.run({IBV_WR_RDMA_WRITE,
                          {intruder.buffer.part(0, 8)},
                          pair.b.buffer.address(),
                          pair.b.buffer.region->rkey}),
            IBV_WC_RETRY_EXC_ERR);
  EXPECT_TRUE(pair.b.buffer.is_untouched());
}

TEST(Queues, RefuseWhatDoesNotFit) {
  const Pair pair({.depth = 7});
  ibv_qp* qp = pair.a.qp.get();
  const ibv_sge part = pair.a.buffer.part(0, 8);
  EXPECT_EQ(post(qp, {.parts = std::vector(33, part)}), EINVAL);
  EXPECT_EQ(post_receive(qp, std::vector(33, part)), EINVAL);
  EXPECT_EQ(post(qp, {.parts = {pair.a.buffer.part(0, 5000)}, .flags = IBV_SEND_INLINE}), EINVAL);
  for (int i = 0; i < 7; ++i) must(post_receive(qp, {part}) + post(qp, {}));
  EXPECT_EQ(post_receive(qp, {part}), ENOMEM);
  EXPECT_EQ(post(qp, {}), ENOMEM);
}

TEST(Queues, GetTheirPlacesBackOnlyByPolling) {
  const Pair pair({.depth = 7});
  for (int i = 0; i < 7; ++i) {
    pair.b.expect(0, 8);
    must(post(pair.a.qp.get(), {.flags = i == 4 ? unsigned{IBV_SEND_SIGNALED} : 0}));
    must(pair.b.received().status);
  }
  const Request write = pair.request(IBV_WR_RDMA_WRITE, 8);
  EXPECT_EQ(post(pair.a.qp.get(), write), ENOMEM);
  next_completion(pair.a.sends.get());
  for (int i = 0; i < 5; ++i) EXPECT_EQ(post(pair.a.qp.get(), write), 0);
  EXPECT_EQ(post(pair.a.qp.get(), write), ENOMEM);
}

TEST(Unreliable, DropsWhatItCannotTakeAndGoesOn) {
  for (const std::size_t size : kShortAndLong) {
    const Pair pair({.type = IBV_QPT_UC});
    pair.a.buffer.fill(pattern(size));
    Request write = pair.request(IBV_WR_RDMA_WRITE, size);
    write.key ^= 0x100;
    EXPECT_EQ(pair.a.run(write), IBV_WC_SUCCESS);
    EXPECT_EQ(pair.a.run(pair.request(IBV_WR_SEND, size)), IBV_WC_SUCCESS);
    EXPECT_FALSE(poll_for(pair.b.receives.get(), kQuiet));
    EXPECT_TRUE(pair.b.buffer.is_untouched());
    EXPECT_EQ(post(pair.a.qp.get(), pair.request(IBV_WR_RDMA_READ, 8)), EINVAL);
    pair.b.expect(0, size);
    EXPECT_EQ(pair.a.run(pair.request(IBV_WR_SEND, 5)), IBV_WC_SUCCESS);
    EXPECT_EQ(pair.b.received().byte_len, 5);
  }
}

// The second 4 KiB of b's memory, which the region itself lets no peer touch.
struct Windowed : Pair {
  explicit Windowed(ibv_mw_type type)
      : window(own(ibv_alloc_mw(b.domain.get(), type), ibv_dealloc_mw)) {}

  [[nodiscard]] ibv_mw_bind_info range() const {
    return {memory.region.get(), memory.address(4096), 4096, IBV_ACCESS_REMOTE_WRITE};
  }
  [[nodiscard]] ibv_wc_status bind(std::uint32_t key, const ibv_mw_bind_info& wish) const {
    ibv_send_wr request{.opcode = IBV_WR_BIND_MW, .send_flags = IBV_SEND_SIGNALED};
    request.bind_mw = {window.get(), key, wish};
    ibv_send_wr* refused = nullptr;
    must(ibv_post_send(b.qp.get(), &request, &refused));
    return next_completion(b.sends.get()).status;
  }
  [[nodiscard]] ibv_wc_status write(std::uint32_t key, std::size_t offset = 4096) const {
    return a.run({IBV_WR_RDMA_WRITE, {a.buffer.part(0, 4096)}, memory.address(offset), key});
  }

  Buffer memory{b.domain.get(), 16384, IBV_ACCESS_LOCAL_WRITE | IBV_ACCESS_MW_BIND};
  std::shared_ptr<ibv_mw> window;
};

TEST(Windows, OfTypeOneGrantTheirRangeAndHoldTheirRegion) {
  const Windowed pair(IBV_MW_TYPE_1);
  ibv_mw_bind bind{0, IBV_SEND_SIGNALED, pair.range()};
  must(ibv_bind_mw(pair.b.qp.get(), pair.window.get(), &bind));
  EXPECT_EQ(next_completion(pair.b.sends.get()).opcode, IBV_WC_BIND_MW);
  pair.a.buffer.fill(pattern(4096));
  EXPECT_EQ(pair.write(pair.window->rkey), IBV_WC_SUCCESS);
  EXPECT_TRUE(pair.memory.holds(pattern(4096), 4096));
  EXPECT_NE(ibv_dereg_mr(pair.memory.region.get()), 0);
  EXPECT_EQ(pair.write(pair.window->rkey, 4097), IBV_WC_REM_ACCESS_ERR);
}

TEST(Windows, OfTypeTwoAreInvalidatedFromEitherEnd) {
  for (const bool is_remote : {false, true}) {
    const Windowed pair(IBV_MW_TYPE_2);
    const std::uint32_t key = ibv_inc_rkey(pair.window->rkey);
    ASSERT_EQ(pair.bind(key, pair.range()), IBV_WC_SUCCESS);
    EXPECT_EQ(pair.write(key), IBV_WC_SUCCESS);
    if (is_remote) {
      pair.b.expect(0, 8);
      EXPECT_EQ(pair.a.run({.opcode = IBV_WR_SEND_WITH_INV, .immediate = key}), IBV_WC_SUCCESS);
      const ibv_wc received = pair.b.received();
      EXPECT_NE(received.wc_flags & IBV_WC_WITH_INV, 0);
      EXPECT_EQ(received.invalidated_rkey, key);
    } else {
      EXPECT_EQ(pair.b.run({.opcode = IBV_WR_LOCAL_INV, .immediate = key}), IBV_WC_SUCCESS);
    }
    EXPECT_EQ(pair.write(key), IBV_WC_REM_ACCESS_ERR);
  }
}

TEST(Windows, CannotReachBeyondTheirRegion) {
  const Windowed pair(IBV_MW_TYPE_2);
  ibv_mw_bind_info wish = pair.range();
  wish.length = pair.memory.size;
  EXPECT_EQ(pair.bind(ibv_inc_rkey(pair.window->rkey), wish), IBV_WC_MW_BIND_ERR);
}

}  // namespace
}  // namespace conformance
