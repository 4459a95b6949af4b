// The requester and the responder, in pairs.

#include <gtest/gtest.h>

#include "device/roce/simulated_pair.hpp"

namespace verbena::device::roce::test {
namespace {

Data noise(std::size_t size, std::uint64_t seed = 1) {
  Data data(size);
  std::uint8_t* const bytes = reinterpret_cast<std::uint8_t*>(data.data());
  for (std::size_t i = 0; i < size; ++i) {
    bytes[i] = static_cast<std::uint8_t>((seed = seed * 6364136223846793005 + 1) >> 56);
  }
  return data;
}

// Loses the first packet for which `is_it` holds.
auto once(auto is_it) {
  return [is_it, is_spent = false](const Packet& packet) mutable {
    return is_it(packet) && !std::exchange(is_spent, true);
  };
}

std::vector<std::uint32_t> psns_of(const auto& log) {
  std::vector<std::uint32_t> psns;
  psns.reserve(log.size());
  for (const auto& [time, packet] : log) psns.push_back(packet.psn);
  return psns;
}

// WRITEs go to the first half of the memory and READs to the second, which never changes.
void expect_exactly_once(unsigned seed) {
  constexpr std::array kKinds{
      IBV_WR_SEND,      IBV_WR_SEND_WITH_IMM,       IBV_WR_RDMA_WRITE,
      IBV_WR_RDMA_READ, IBV_WR_RDMA_WRITE_WITH_IMM, IBV_WR_ATOMIC_FETCH_AND_ADD};
  constexpr std::size_t kHalf = 12 << 10;
  std::mt19937 random(seed);
  const auto below = [&](std::size_t limit) {
    return static_cast<std::uint32_t>(random() % limit);
  };
  SimulatedPair pair({.service = seed % 4 == 0 ? Service::kXrc : Service::kRc,
                      .mtu = 256U << below(3),
                      .first_psn = wrap(kPsnSpace - below(100)),
                      .read_depth = 1 + below(4),
                      .largest_window = 2 + below(60)},
                     seed);
  pair.wire.weather = {below(6) / 100.0, below(10) / 100.0, below(10) / 100.0};
  pair.has_receive = [&] { return below(8) != 0; };
  Data memory = pair.memory = noise(2 * kHalf, seed);

  std::vector<SimulatedPair::Received> messages;
  std::vector<Data> results;
  std::uint64_t sum = 0;
  for (std::uint32_t i = 0; i < 20; ++i) {
    const ibv_wr_opcode opcode = kKinds[below(kKinds.size())];
    const std::size_t size = std::array{0U, pair.terms.mtu, below(600), below(kHalf)}[below(4)];
    const auto at = static_cast<std::ptrdiff_t>(below(kHalf - size));
    SimulatedPair::Posted& posted = pair.post(opcode, noise(size, random()), at);
    posted.request.immediate = i;
    if (below(8) == 0) posted.request.flags = IBV_SEND_FENCE;
    const auto immediate = posted.request.has_immediate() ? std::optional(i) : std::nullopt;
    results.push_back(posted.bytes);

    if (posted.request.is_atomic()) {
      posted.bytes.resize(posted.request.length = 8);
      posted.request.compare_or_add = i + 1;
      const Bytes before = std::as_bytes(std::span(&sum, 1));
      results.back().assign(before.begin(), before.end());
      sum += i + 1;
    } else if (opcode == IBV_WR_RDMA_READ) {
      posted.request.remote_address += kHalf;
      std::copy_n(memory.begin() + kHalf + at, size, results.back().begin());
    } else if (posted.request.is_send()) {
      messages.push_back({posted.bytes, immediate});
    } else {
      std::ranges::copy(posted.bytes, memory.begin() + at);
      if (immediate) messages.push_back({{}, immediate});
    }
  }
  pair.run();

  for (std::size_t i = 0; i < results.size(); ++i) {
    ASSERT_EQ(pair.posted[i].status, IBV_WC_SUCCESS) << "request " << i;
    ASSERT_TRUE(pair.posted[i].bytes == results[i]) << "request " << i;
  }
  ASSERT_TRUE(pair.received == messages);
  ASSERT_TRUE(pair.memory == memory);
  ASSERT_EQ(pair.word, sum);
}

TEST(Rc, DoesEveryRequestOnceAndInOrderWhateverTheWireDoes) {
  for (unsigned seed = 1; seed <= 1000; ++seed) {
    ASSERT_NO_FATAL_FAILURE(expect_exactly_once(seed)) << "seed " << seed;
  }
}

TEST(Rc, SendsNothingTwiceOnASoundWireAndAcknowledgesTogether) {
  SimulatedPair pair({.first_psn = 0xfffffe});
  for (int i = 0; i < 4; ++i) pair.post(IBV_WR_SEND, noise(8));
  pair.run();
  EXPECT_EQ(psns_of(pair.sent(true)), (std::vector<std::uint32_t>{0xfffffe, 0xffffff, 0, 1}));
  ASSERT_EQ(psns_of(pair.sent(false)), std::vector<std::uint32_t>{1});
  EXPECT_EQ(pair.sent(false)[0].second.msn, 4);
}

TEST(Rc, GoesBackToAGapAfterOneNak) {
  SimulatedPair pair;
  pair.wire.loses = once([](const Packet& it) { return it.psn == 2; });
  pair.post(IBV_WR_RDMA_WRITE, noise(5 * 256));
  pair.run();
  EXPECT_EQ(psns_of(pair.sent(true)), (std::vector<std::uint32_t>{0, 1, 2, 3, 4, 2, 3, 4}));
  const auto answers = pair.sent(false);
  ASSERT_EQ(psns_of(answers), (std::vector<std::uint32_t>{2, 4}));
  EXPECT_EQ(answers[0].second.syndrome, Syndrome::kNak);
  EXPECT_EQ(answers[0].second.detail, 0);
}

TEST(Rc, TriesASilentPeerAsOftenAndAsSlowlyAsItIsTold) {
  for (const std::uint8_t retries : {std::uint8_t{0}, std::uint8_t{3}, std::uint8_t{7}}) {
    SimulatedPair pair({.retry_count = retries});
    pair.wire.weather.loss = 1;
    const Time start = pair.wire.now;
    pair.post(IBV_WR_SEND, {});
    pair.run();
    EXPECT_EQ(pair.posted[0].status, IBV_WC_RETRY_EXC_ERR);
    ASSERT_EQ(pair.wire.log.size(), retries + 1);
    for (int i = 0; i <= retries; ++i) EXPECT_EQ(pair.wire.log[i].first, start + i * pair.kTimeout);
    EXPECT_EQ(pair.wire.now, start + (retries + 1) * pair.kTimeout);
  }
}

TEST(Rc, ProbesSoonerOnceThePathHasLostAPacket) {
  SimulatedPair pair;
  for (const bool is_known_to_lose : {false, true}) {
    pair.wire.loses = once([](const Packet&) { return true; });
    const Time start = pair.wire.now;
    pair.post(IBV_WR_SEND, {});
    pair.run();
    EXPECT_EQ(pair.posted.back().status, IBV_WC_SUCCESS);
    EXPECT_EQ(pair.wire.now - start < pair.kTimeout, is_known_to_lose);
  }
}

TEST(Rc, WaitsOutTheRnrTimerAsOftenAsItIsTold) {
  SimulatedPair pair({.rnr_retry_count = 2});
  pair.has_receive = [] { return false; };
  pair.post(IBV_WR_SEND, {});
  pair.run();
  EXPECT_EQ(pair.posted[0].status, IBV_WC_RNR_RETRY_EXC_ERR);
  const auto tries = pair.sent(true);
  ASSERT_EQ(tries.size(), 3);
  EXPECT_EQ(tries[1].first - tries[0].first, 1280us + 2 * LossyWire::kDelay);
  EXPECT_EQ(pair.sent(false)[0].second.syndrome, Syndrome::kReceiverNotReady);
  EXPECT_FALSE(pair.failure);
}

TEST(Rc, EachFatalNakFailsItsOwnRequestAfterThoseBeforeIt) {
  using enum Responder::Verdict;
  for (const auto& [verdict, status] : {std::pair(kInvalidRequest, IBV_WC_REM_INV_REQ_ERR),
                                        std::pair(kAccessError, IBV_WC_REM_ACCESS_ERR),
                                        std::pair(kOperationError, IBV_WC_REM_OP_ERR)}) {
    SimulatedPair pair;
    pair.placing = verdict;
    for (const auto opcode : {IBV_WR_RDMA_READ, IBV_WR_SEND, IBV_WR_SEND})
      pair.post(opcode, noise(600));
    pair.run();
    EXPECT_EQ(pair.posted[0].status, IBV_WC_SUCCESS);
    EXPECT_EQ(pair.posted[1].status, status);
    EXPECT_EQ(pair.failure, verdict);
    EXPECT_TRUE(pair.received.empty());
  }
}

TEST(Rc, AnAtomicWhoseAnswerIsLostIsAnsweredAgainAndNotDoneAgain) {
  SimulatedPair pair;
  pair.word = 5;
  pair.wire.loses = once([](const Packet& it) { return !it.is_request(); });
  SendRequest& swap = pair.post(IBV_WR_ATOMIC_CMP_AND_SWP, Data(8)).request;
  swap.compare_or_add = 5;
  swap.swap = 6;
  pair.run();
  EXPECT_EQ(pair.sent(true).size(), 2);
  EXPECT_EQ(pair.sent(false).back().second.original, 5);
  EXPECT_EQ(pair.word, 6);
}

TEST(Rc, AsksAgainForOnlyTheRestOfARead) {
  SimulatedPair pair;
  pair.wire.loses = once([](const Packet& it) { return !it.is_request() && it.psn == 2; });
  pair.post(IBV_WR_RDMA_READ, Data(1000), 40);
  pair.run();
  const Packet again = pair.sent(true).at(1).second;
  EXPECT_EQ(std::tuple(again.psn, again.address, again.length), std::tuple(2, 40 + 512, 488));
  EXPECT_EQ(pair.sent(false).at(4).second.position, Position::kFirst);
  EXPECT_EQ(pair.posted[0].status, IBV_WC_SUCCESS);
}

TEST(Rc, KeepsToItsReadDepthAndRefusesAPeerThatDoesNot) {
  for (const std::uint32_t depth : {2, 3}) {
    SimulatedPair pair({.read_depth = depth, .responder_depth = 2});
    for (int i = 0; i < 9; ++i) pair.post(IBV_WR_RDMA_READ, Data(8));
    pair.run();
    EXPECT_EQ(pair.posted[2].status, depth == 2 ? IBV_WC_SUCCESS : IBV_WC_REM_INV_REQ_ERR);
  }
}

TEST(Rc, APacketOfAnotherPathMtuIsInvalid) {
  SimulatedPair pair;
  pair.responder.change({Service::kRc, 512, 1, 0});
  pair.post(IBV_WR_SEND, noise(600));
  pair.run();
  EXPECT_EQ(pair.posted[0].status, IBV_WC_REM_INV_REQ_ERR);
}

// The packets that the requester sends in the next round trip.
std::size_t next_flight(SimulatedPair& pair) {
  const std::size_t before = pair.sent(true).size();
  pair.run(2 * LossyWire::kDelay);
  return pair.sent(true).size() - before;
}

TEST(Window, GrowsToItsLimitAndHalvesOnANoticeOrALoss) {
  SimulatedPair pair;
  pair.post(IBV_WR_SEND, noise(1 << 20));
  pair.run(1ms);
  EXPECT_EQ(next_flight(pair), 64);
  pair.requester.on_congestion();
  pair.requester.on_congestion();
  EXPECT_NEAR(static_cast<double>(next_flight(pair)), 32, 2);
  pair.wire.loses = once([](const Packet& it) { return it.is_request(); });
  pair.run(4 * LossyWire::kDelay);
  EXPECT_NEAR(static_cast<double>(next_flight(pair)), 17, 3);
}

TEST(Window, HoldsBackTheResponsesToALongRead) {
  SimulatedPair pair({.read_depth = 128, .largest_window = 40});
  pair.post(IBV_WR_RDMA_READ, Data(64 << 10));
  pair.run();
  EXPECT_EQ(pair.posted[0].status, IBV_WC_SUCCESS);
  std::map<Time, int> bursts;
  for (const auto& [time, packet] : pair.sent(false)) EXPECT_LE(++bursts[time], 40);
}

TEST(Overflow, MakesTheResponderAskForWhatNoLaterPacketWouldShow) {
  SimulatedPair pair;
  pair.wire.loses = once([](const Packet& it) { return it.psn == 3; });
  const Time start = pair.wire.now;
  pair.post(IBV_WR_SEND, noise(1000));
  pair.run(LossyWire::kDelay);
  pair.responder.on_overflow();
  pair.run();
  EXPECT_EQ(pair.posted[0].status, IBV_WC_SUCCESS);
  EXPECT_LT(pair.wire.now - start, pair.kTimeout);
}

TEST(Uc, LosesWholeMessagesAndNeverDeliversABrokenOne) {
  SimulatedPair pair({.service = Service::kUc, .first_psn = 0xffff00});
  pair.wire.weather = {.loss = 0.05, .reordering = 0.05};
  for (std::uint32_t i = 0; i < 300; ++i) {
    pair.post(IBV_WR_SEND_WITH_IMM, noise(1000, i)).request.immediate = i;
  }
  pair.run();
  EXPECT_EQ(pair.posted.back().status, IBV_WC_SUCCESS);
  EXPECT_TRUE(pair.sent(false).empty());
  EXPECT_GT(pair.received.size(), 100);
  EXPECT_LT(pair.received.size(), 280);
  for (const auto& [bytes, number] : pair.received)
    EXPECT_TRUE(bytes == noise(1000, number.value()));
}

}  // namespace
}  // namespace verbena::device::roce::test
