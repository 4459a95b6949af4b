// Each fault, as a program sees it through standard verbs.

#include "device/own_process.hpp"

namespace conformance {
namespace {

using testing::ElementsAre;
using testing::HasSubstr;

std::string under(const char* faults, const std::function<void()>& body, const char* seed = "1") {
  return in_own_process({{"VERBENA_FAULTS", faults}, {"VERBENA_SEED", seed}}, body);
}

ibv_wc_status write(const Pair& pair, std::size_t length = 8) {
  return pair.a.run(pair.request(IBV_WR_RDMA_WRITE, length));
}

Clock::duration time_of(const std::function<void()>& work) {
  const auto start = Clock::now();
  work();
  return Clock::now() - start;
}

// The lengths that arrive of messages of 1 to `count` bytes. One more, which no fault hits, ends
// it.
std::vector<int> arrivals(const Pair& pair, int count, const std::function<Request(int)>& message,
                          int header = 0) {
  for (int length = 1; length <= count + 1; ++length) {
    pair.b.expect(0, 200);
    must(pair.a.run(message(length)));
  }
  std::vector<int> lengths{0};
  while (lengths.back() != count + 1)
    lengths.push_back(static_cast<int>(pair.b.received().byte_len) - header);
  return {lengths.begin() + 1, lengths.end() - 1};
}

std::vector<int> datagram_arrivals(int count) {
  const Datagrams pair;
  return arrivals(pair, count, [&](int length) { return pair.datagram(length); }, 40);
}

TEST(Faults, CutFailsTheNthRequestOfABatchAndFlushesTheRest) {
  const std::string said = under("cut,nth=3", [] {
    const Pair pair;
    for (std::size_t i = 0; i < 5; ++i) {
      pair.a.buffer.fill(pattern(8), i * 8);
      must(post(pair.a.qp.get(), {IBV_WR_RDMA_WRITE,
                                  {pair.a.buffer.part(i * 8, 8)},
                                  pair.b.buffer.address(i * 8),
                                  pair.b.buffer.region->rkey}));
    }
    for (const auto status : {IBV_WC_SUCCESS, IBV_WC_SUCCESS, IBV_WC_RETRY_EXC_ERR,
                              IBV_WC_WR_FLUSH_ERR, IBV_WC_WR_FLUSH_ERR}) {
      EXPECT_EQ(next_completion(pair.a.sends.get()).status, status);
    }
    EXPECT_TRUE(pair.b.buffer.holds(pattern(8), 8) && pair.b.buffer.holds(Data(24), 16));
    EXPECT_EQ(pair.b.run({}), IBV_WC_RETRY_EXC_ERR);
  });
  EXPECT_THAT(said, HasSubstr("'cut,nth=3' fires at operation 3 of queue pair 1, a WRITE"));
}

TEST(Faults, CutByTheClockEndsAnIdleConnection) {
  under("cut after=300ms qp=1", [] {
    const Connection connection;
    connection.client_events.expect(RDMA_CM_EVENT_DISCONNECTED);
    connection.server_events.expect(RDMA_CM_EVENT_DISCONNECTED);
  });
}

TEST(Faults, AShortSilenceOnlyDelaysAndALongOneExhaustsTheRetries) {
  under("silence,nth=2,for=50ms;silence,nth=3", [] {
    const Pair pair({}, {.timeout = 15});
    must(write(pair));
    EXPECT_GE(time_of([&] { must(write(pair)); }), 50ms);
    EXPECT_GE(time_of([&] { EXPECT_EQ(write(pair), IBV_WC_RETRY_EXC_ERR); }), 900ms);
  });
}

TEST(Faults, SilenceAlsoKeepsThePeerOut) {
  under("silence,nth=2,qp=2", [] {
    const Pair pair({}, {.timeout = 14});
    const Request back{IBV_WR_RDMA_WRITE, {}, pair.a.buffer.address(), pair.a.buffer.region->rkey};
    must(write(pair) + pair.b.run(back) + post(pair.b.qp.get(), back));
    pair.a.buffer.fill(pattern(8));
    EXPECT_EQ(write(pair), IBV_WC_RETRY_EXC_ERR);
    EXPECT_TRUE(pair.b.buffer.is_untouched());
  });
}

ibv_port_state port_state(ibv_context* context) {
  ibv_port_attr port{};
  must(ibv_query_port(context, 1, &port));
  return port.state;
}

TEST(Faults, ThePortGoesDownAndComesBack) {
  under("port-down,nth=1,for=100ms", [] {
    const Pair pair;
    EXPECT_GE(time_of([&] { must(write(pair)); }), 100ms);
    EXPECT_EQ(next_event(pair.b.context.get()).event_type, IBV_EVENT_PORT_ERR);
    EXPECT_EQ(next_event(pair.b.context.get()).event_type, IBV_EVENT_PORT_ACTIVE);
    EXPECT_EQ(port_state(pair.a.context.get()), IBV_PORT_ACTIVE);
  });
  under("port-down,after=20ms", [] {
    const auto context = open_device();
    EXPECT_EQ(next_event(context.get()).element.port_num, 1);
    EXPECT_EQ(port_state(context.get()), IBV_PORT_DOWN);
    const Channel events;
    const Id listener = events.listen();
    const Id client = start_connecting(events, port_of(listener));
    events.expect(RDMA_CM_EVENT_UNREACHABLE);
  });
}

TEST(Faults, APortThatGoesDownWithOneQueuePairWaitsForIt) {
  under("port-down,qp=2,after=1ms", [] {
    const auto context = open_device();
    EXPECT_FALSE(is_readable(context->async_fd, kQuiet));
    const Pair pair;
    EXPECT_EQ(next_event(context.get()).event_type, IBV_EVENT_PORT_ERR);
  });
}

TEST(Faults, DelayJitterAndBandwidthTakeTheirTimeAndKeepTheOrder) {
  under("delay=40ms,on=read", [] {
    const Pair pair;
    EXPECT_GE(time_of([&] { must(pair.a.run(pair.request(IBV_WR_RDMA_READ, 8))); }), 40ms);
  });
  under("bandwidth=1M", [] {
    const Pair pair;
    EXPECT_GE(time_of([&] { must(write(pair, 65536) + write(pair, 65536)); }), 125ms);
  });
  under("jitter=100ms", [] {
    const Pair pair;
    const auto burst = [&] {
      for (std::uint64_t id = 0; id < 40; ++id)
        must(post(pair.a.qp.get(), {.opcode = IBV_WR_RDMA_WRITE, .id = id}));
      for (std::uint64_t id = 0; id < 40; ++id)
        EXPECT_EQ(next_completion(pair.a.sends.get()).wr_id, id);
    };
    EXPECT_GE(time_of(burst), 50ms);
  });
}

TEST(Faults, AChosenRequestFailsWithAChosenStatus) {
  under("fail=IBV_WC_REM_ACCESS_ERR,on=write,after=1K", [] {
    const Pair pair;
    must(pair.a.run(pair.request(IBV_WR_RDMA_READ, 4096)) + write(pair, 1024));
    EXPECT_EQ(write(pair, 1), IBV_WC_REM_ACCESS_ERR);
    EXPECT_EQ(state_of(pair.a.qp.get()), IBV_QPS_ERR);
  });
  under("fail=loc-prot-err,on=recv", [] {
    const Pair pair;
    pair.b.expect(0, 8);
    EXPECT_EQ(pair.a.run({}), IBV_WC_REM_OP_ERR);
    EXPECT_EQ(pair.b.received().status, IBV_WC_LOC_PROT_ERR);
  });
}

TEST(Faults, RnrComesThoughAReceiveIsPosted) {
  under("rnr,for=30ms", [] {
    const Pair impatient({}, {.rnr_retry = 0});
    impatient.b.expect(0, 8);
    EXPECT_EQ(impatient.a.run({}), IBV_WC_RNR_RETRY_EXC_ERR);
    const Pair patient;
    patient.b.expect(0, 8);
    EXPECT_GE(time_of([&] { must(patient.a.run({})); }), 30ms);
  });
}

TEST(Faults, RnrMeetsEveryMessageAndHidesNoneFromOtherFaults) {
  under("rnr;fail=loc-prot-err,on=recv,nth=2", [] {
    const Pair pair;
    pair.b.expect(0, 8);
    pair.b.expect(0, 8);
    must(pair.a.run({}));
    EXPECT_EQ(pair.a.run({}), IBV_WC_REM_OP_ERR);
  });
  under("rnr;rnr,nth=2,for=30ms", [] {
    const Pair pair;
    pair.b.expect(0, 8);
    pair.b.expect(0, 8);
    must(pair.a.run({}));
    EXPECT_GE(time_of([&] { must(pair.a.run({})); }), 30ms);
  });
  under("rnr", [] {
    // A timer of 24 is 40.96 ms.
    const Pair pair({}, {.rnr_retry = 1, .rnr_timer = 24});
    for (int message = 0; message < 2; ++message) {
      pair.b.expect(0, 8);
      EXPECT_GE(time_of([&] { must(pair.a.run({})); }), 40ms);
    }
  });
}

TEST(Faults, MessagesAreLostAndReorderedOnlyWhereAFabricCould) {
  const auto connected = [](ibv_qp_type type) {
    const Pair pair({.type = type});
    return arrivals(pair, 4, [&](int length) { return pair.request(IBV_WR_SEND, length); });
  };
  under("lose,every=2", [&] {
    EXPECT_THAT(datagram_arrivals(4), ElementsAre(1, 3));
    EXPECT_THAT(connected(IBV_QPT_UC), ElementsAre(1, 3));
    EXPECT_THAT(connected(IBV_QPT_RC), ElementsAre(1, 2, 3, 4));
  });
  under("reorder,nth=2", [] { EXPECT_THAT(datagram_arrivals(4), ElementsAre(1, 3, 2, 4)); });
}

TEST(Faults, TheSeedDecides) {
  const auto survivors = [](const char* seed) {
    const std::string said = under(
        "lose,p=50%,times=12", [] { std::cerr << testing::PrintToString(datagram_arrivals(60)); },
        seed);
    return said.substr(said.find('{'));
  };
  EXPECT_EQ(survivors("7"), survivors("7"));
  EXPECT_NE(survivors("7"), survivors("8"));
}

TEST(Faults, ASendCompletesAfterItsReply) {
  under("late-completion=1h,qp=1", [] {
    const Pair pair;
    pair.a.expect(0, 8);
    pair.b.expect(0, 8);
    must(post(pair.a.qp.get(), {}) + pair.b.received().status);
    EXPECT_FALSE(poll_for(pair.a.sends.get(), kQuiet));
    must(pair.b.run({}) + pair.a.received().status);
    EXPECT_EQ(next_completion(pair.a.sends.get()).status, IBV_WC_SUCCESS);
  });
}

// A reply can pass the acknowledgement. Here RNR holds that back.
TEST(Faults, AReceiveThatComesBeforeTheSendIsThroughAlsoEndsItsLateness) {
  under("late-completion=1h,qp=1", [] {
    const Pair pair;
    pair.a.expect(0, 8);
    must(post(pair.a.qp.get(), {}));
    must(pair.b.run({}));
    must(pair.a.received().status);
    pair.b.expect(0, 8);
    EXPECT_EQ(next_completion(pair.a.sends.get()).status, IBV_WC_SUCCESS);
  });
}

TEST(Faults, RegistrationFailsOrIsHeldToALimit) {
  under("reg-fail,nth=2;memlock=1M", [] {
    const Node node({.buffer = 512 << 10});
    const auto again = [&](std::size_t length) {
      return ibv_reg_mr(node.domain.get(), node.buffer.memory.get(), length, 0);
    };
    EXPECT_EQ(error_of(again(1)), ENOMEM);
    auto second = own(again(512 << 10), ibv_dereg_mr);
    EXPECT_EQ(error_of(again(1)), ENOMEM);
    second.reset();
    second = own(again(512 << 10), ibv_dereg_mr);
  });
}

TEST(Faults, ConnectionsFail) {
  under("reject,nth=1;unreachable,nth=2;connect-timeout=50ms,nth=3;no-timewait", [] {
    const Channel events;
    const Id listener = events.listen();
    const auto status_of = [&](rdma_cm_event_type type) {
      const Id client = start_connecting(events, port_of(listener));
      return events.expect(type).status;
    };
    EXPECT_EQ(status_of(RDMA_CM_EVENT_REJECTED), 28);
    EXPECT_EQ(status_of(RDMA_CM_EVENT_UNREACHABLE), -ETIMEDOUT);
    EXPECT_GE(time_of([&] { status_of(RDMA_CM_EVENT_UNREACHABLE); }), 50ms);
    const Connection fourth;
    must(rdma_disconnect(fourth.client.get()));
    fourth.client_events.expect(RDMA_CM_EVENT_DISCONNECTED);
    EXPECT_FALSE(is_readable(fourth.client_events.channel->fd, 1500ms));
  });
}

TEST(Faults, TheSeedAndWhatNeverFiredAreReported) {
  const std::string said = under("cut,nth=9;delay=1us", [] { must(write(Pair())); }, "42");
  EXPECT_THAT(said, HasSubstr("VERBENA_SEED=42"));
  EXPECT_THAT(said, HasSubstr("'cut,nth=9' never fired"));
  EXPECT_THAT(said, testing::Not(HasSubstr("'delay=1us' never")));
  EXPECT_THAT(under("cot", [] { EXPECT_ANY_THROW(open_device()); }),
              HasSubstr("'cot' is no fault"));
}

}  // namespace
}  // namespace conformance
