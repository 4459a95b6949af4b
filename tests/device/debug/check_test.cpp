// Small wrong programs, and the line that VERBENA_CHECK has for each.

#include <thread>

#include "device/own_process.hpp"

namespace conformance {
namespace {

using testing::AllOf;
using testing::ContainsRegex;
using testing::HasSubstr;

std::string checked(const std::function<void()>& program) {
  return in_own_process({{"VERBENA_CHECK", "1"}}, program);
}

// For a request that `spoil` has made wrong.
std::string checked_request(ibv_wr_opcode opcode, const std::function<void(Pair&, Request&)>& spoil,
                            const Tuning& tuning = {}) {
  return checked([&] {
    Pair pair({}, tuning);
    Request request = pair.request(opcode, 8);
    spoil(pair, request);
    EXPECT_NE(pair.a.run(request), IBV_WC_SUCCESS);
  });
}

void leave_alone(Pair& /*pair*/, Request& /*request*/) {}

TEST(Check, SaysNothingOfACorrectProgram) {
  EXPECT_EQ(checked([] {
              const Connection connection;
              EXPECT_TRUE(carries_a_message(connection.client, connection.server));
              // The reply shows that the buffer is free, though its completion was not polled.
              const Pair pair;
              pair.a.expect(0, 8);
              pair.b.expect(0, 8);
              pair.b.buffer.fill(pattern(8), 8);
              must(post(pair.a.qp.get(), pair.request(IBV_WR_SEND, 8)) + pair.b.received().status);
              must(pair.b.run({.parts = {pair.b.buffer.part(8, 8)}}) + pair.a.received().status);
              must(next_completion(pair.a.sends.get()).status);
              // Migration writes from memory that is changing.
              must(post(pair.a.qp.get(), pair.request(IBV_WR_RDMA_WRITE, 8)));
              pair.a.buffer.fill(pattern(8, 2));
              must(next_completion(pair.a.sends.get()).status);
            }),
            "");
}

// Between queue pairs that are connected by hand, the reply can pass the acknowledgement.
TEST(Check, LetsAReplyLandInTheBufferOfItsQuestion) {
  const auto converse = [] {
    const Pair pair;
    for (int round = 0; round < 1000; ++round) {
      pair.a.buffer.fill(pattern(8, 1));
      pair.b.buffer.fill(pattern(8, 2), 8);
      pair.a.expect(0, 8);
      pair.b.expect(0, 8);
      must(post(pair.a.qp.get(), pair.request(IBV_WR_SEND, 8)));
      must(pair.b.received().status);
      must(pair.b.run({.parts = {pair.b.buffer.part(8, 8)}}));
      must(pair.a.received().status + next_completion(pair.a.sends.get()).status);
    }
  };
  EXPECT_EQ(in_own_process({{"VERBENA_CHECK", "1"}, {"VERBENA_LINK", "tcp"}}, converse), "");
}

TEST(Check, NamesTheRuleThatARemoteAccessBroke) {
  EXPECT_THAT(checked_request(IBV_WR_RDMA_WRITE,
                              [](Pair& pair, Request& request) {
                                request.address = pair.b.buffer.address(65533);
                              }),
              ContainsRegex("queue pair 0x[0-9a-f]+: WRITE of 8 bytes .*REM_ACCESS_ERR.*region of "
                            "65536 bytes.* by 5 bytes"));
  EXPECT_THAT(checked_request(IBV_WR_RDMA_READ,
                              [](Pair& pair, Request& request) {
                                pair.b.buffer =
                                    Buffer(pair.b.domain.get(), 4096, IBV_ACCESS_LOCAL_WRITE);
                                request = pair.request(IBV_WR_RDMA_READ, 8);
                              }),
              HasSubstr("lacks IBV_ACCESS_REMOTE_READ"));
  EXPECT_THAT(checked_request(IBV_WR_RDMA_WRITE,
                              [](Pair& pair, Request&) { pair.b.buffer.region.reset(); }),
              HasSubstr("has been deregistered"));
  EXPECT_THAT(checked_request(
                  IBV_WR_RDMA_WRITE,
                  [](Pair& pair, Request& request) { request.key = pair.a.buffer.region->rkey; }),
              HasSubstr("another protection domain"));
  EXPECT_THAT(checked_request(IBV_WR_RDMA_WRITE, leave_alone, {.rights = IBV_ACCESS_REMOTE_READ}),
              HasSubstr("qp_access_flags lack IBV_ACCESS_REMOTE_WRITE"));
  EXPECT_THAT(checked_request(IBV_WR_ATOMIC_FETCH_AND_ADD,
                              [](Pair&, Request& request) { ++request.address; }),
              HasSubstr("not a multiple of 8"));
}

TEST(Check, ExplainsTheOtherErrorCompletions) {
  EXPECT_THAT(
      checked_request(IBV_WR_SEND, [](Pair&, Request& request) { request.parts[0].addr -= 3; }),
      ContainsRegex("LOC_PROT_ERR.*start 3 bytes before"));
  EXPECT_THAT(checked_request(IBV_WR_SEND, leave_alone, {.rnr_retry = 0}),
              HasSubstr("no receive posted, and rnr_retry is 0"));
  EXPECT_THAT(checked_request(IBV_WR_SEND, [](Pair& pair, Request&) { pair.b.expect(0, 6); }),
              ContainsRegex(
                  "a receive .*LOC_LEN_ERR: a message of 8 bytes overruns the receive of 6 by 2"));
  EXPECT_THAT(checked_request(IBV_WR_SEND, [](Pair& pair, Request&) { pair.b.qp.reset(); }),
              ContainsRegex("RETRY_EXC_ERR.*does not answer"));
}

TEST(Check, ExplainsRefusedCallsAndFailedConnections) {
  const std::string said = checked([] {
    const Node node;
    ibv_qp_attr wish{.qp_state = IBV_QPS_INIT, .port_num = 1};
    EXPECT_EQ(ibv_modify_qp(node.qp.get(), &wish, IBV_QP_STATE | IBV_QP_PORT | IBV_QP_PKEY_INDEX),
              EINVAL);
    EXPECT_EQ(post(node.qp.get(), {}) + post_receive(node.qp.get(), {}), 2 * EINVAL);
    EXPECT_EQ(ibv_dealloc_pd(node.domain.get()), EBUSY);
    const Channel events;
    const Id bound = events.make_id();
    EXPECT_EQ(rdma_resolve_route(bound.get(), 1), -1);
    must(rdma_bind_addr(bound.get(), Address().get()));
    const Id client = start_connecting(events, port_of(bound));
    events.expect(RDMA_CM_EVENT_REJECTED);
  });
  EXPECT_THAT(
      said,
      AllOf(
          ContainsRegex(
              "ibv_modify_qp gives EINVAL: queue pair .* RESET to INIT lacks IBV_QP_ACCESS_FLAGS"),
          ContainsRegex("ibv_post_send gives EINVAL.*state RESET"),
          HasSubstr("ibv_post_recv gives EINVAL"), HasSubstr("still used by 1 ibv_mr, 1 ibv_qp"),
          HasSubstr("rdma_resolve_route gives EINVAL"),
          HasSubstr("REJECTED, status 8: nobody listens")));
  EXPECT_EQ(std::ranges::count(said, '\n'), 6) << said;
}

TEST(Check, CountsRnrWaitsAtAnAdaptersPrice) {
  for (const bool destroys : {true, false}) {
    const std::string said =
        in_own_process({{"VERBENA_CHECK", "1"}, {"VERBENA_FAULTS", "rnr,every=2"}}, [destroys] {
          const Connection connection;
          for (int i = 0; i < 6; ++i)
            must(!carries_a_message(connection.client, connection.server));
          if (!destroys) std::exit(0);
        });
    EXPECT_THAT(said, HasSubstr("each RNR wait takes at least 655.36 ms"));
    EXPECT_THAT(said, HasSubstr("had 3 RNR waits, which on an adapter would take 1966.08 ms"));
  }
}

TEST(Check, SeesADatagramDroppedForItsLength) {
  EXPECT_THAT(checked([] {
                const Datagrams pair;
                pair.b.expect(0, 48);
                must(pair.a.run(pair.datagram(11)) + pair.a.run(pair.datagram(8)));
                must(pair.b.received().status);
              }),
              HasSubstr("a message of 51 bytes overruns the receive of 48 by 3"));
}

TEST(Check, SeesABufferChangeUnderItsSend) {
  EXPECT_THAT(
      checked([] {
        const Pair pair;
        pair.b.expect(0, 8);
        must(post(pair.a.qp.get(), pair.request(IBV_WR_SEND, 8)) + pair.b.received().status);
        pair.a.buffer.fill(pattern(8));
        must(next_completion(pair.a.sends.get()).status);
      }),
      HasSubstr("changed while their SEND"));
}

TEST(Check, SeesQueuesFillAndOverrun) {
  EXPECT_THAT(checked([] {
                const Pair pair({.depth = 7});
                while (post(pair.a.qp.get(), {.opcode = IBV_WR_RDMA_WRITE, .flags = 0}) == 0) {
                }
              }),
              HasSubstr("all 7 places hold unsignalled requests"));
  EXPECT_THAT(checked([] {
                const Pair pair({.completions = 3});
                for (int i = 0; i < 4; ++i)
                  must(post(pair.a.qp.get(), {.opcode = IBV_WR_RDMA_WRITE}));
                next_event(pair.a.context.get());
              }),
              HasSubstr("a completion queue of 3 overruns"));
}

TEST(Check, SeesADestroyWaitForAnAcknowledgement) {
  EXPECT_THAT(checked([] {
                const Channel events;
                Id id = events.make_id();
                rdma_cm_event* event = nullptr;
                must(rdma_resolve_addr(id.get(), nullptr, Address(1).get(), 1) +
                     rdma_get_cm_event(events.channel.get(), &event));
                const std::jthread late([event] {
                  while (lseek(STDERR_FILENO, 0, SEEK_END) == 0) std::this_thread::sleep_for(10ms);
                  rdma_ack_cm_event(event);
                });
                id.reset();
              }),
              HasSubstr("until rdma_ack_cm_event is called for 1 more"));
}

TEST(Check, ListsWhatIsLeftAtExit) {
  EXPECT_THAT(
      checked([] {
        ibv_alloc_pd(ibv_open_device(*own(ibv_get_device_list(nullptr), ibv_free_device_list)));
      }),
      ContainsRegex("exits without destroying 1 ibv_context, 1 ibv_pd "
                    ".ibv_context 0x[0-9a-f]+, ibv_pd 0x[0-9a-f]+.\n"));
}

TEST(Check, NamesTheProcessTheCallAndTheObject) {
  const auto misbehave = [] {
    const Node node;
    std::fprintf(stderr, "%s[%d] rank 3: ibv_dealloc_pd gives EBUSY: ibv_pd %p: \n",
                 program_invocation_short_name, getpid(), static_cast<void*>(node.domain.get()));
    EXPECT_EQ(ibv_dealloc_pd(node.domain.get()), EBUSY);
    EXPECT_EQ(ibv_destroy_cq(node.sends.get()), EBUSY);
    EXPECT_EQ(ibv_reg_mr(node.domain.get(), nullptr, 1, 0), nullptr);
    ibv_gid_entry entry;
    EXPECT_EQ(ibv_query_gid_ex(node.context.get(), 1, 9, &entry, 0), EINVAL);
  };
  const std::string said = in_own_process({{"VERBENA_CHECK", "1"}, {"PMI_RANK", "3"}}, misbehave);
  EXPECT_THAT(said, AllOf(HasSubstr("verbena0: check: " + said.substr(0, said.find('\n'))),
                          ContainsRegex(": ibv_destroy_cq gives EBUSY: ibv_cq 0x.*queue pair 0x"),
                          HasSubstr(": ibv_reg_mr gives EFAULT: ibv_pd 0x"),
                          HasSubstr(": ibv_query_gid_ex gives EINVAL: ibv_context 0x")));
}

TEST(Check, CountsRepeats) {
  const std::string said = checked([] {
    const Node node;
    for (std::uint64_t id = 0; id < 1000; ++id) EXPECT_EQ(post(node.qp.get(), {.id = id}), EINVAL);
    std::vector<std::shared_ptr<ibv_qp>> others;
    for (int i = 0; i < 20; ++i) {
      EXPECT_EQ(move_to(others.emplace_back(node.make_queue_pair()).get(), IBV_QPS_RTS), EINVAL);
    }
  });
  EXPECT_THAT(said, AllOf(HasSubstr("repeated 999 more times, last as: ibv_post_send gives"),
                          HasSubstr("repeated 12 more times, last as: ibv_modify_qp gives")));
  EXPECT_EQ(std::ranges::count(said, '\n'), 1 + 1 + 8 + 1) << said;
}

TEST(Check, SeesAProgramRelyOnAnEventForAnOldCompletion) {
  for (const bool polls : {false, true}) {
    const std::string said = checked([polls] {
      const Pair pair;
      must(move_to(pair.a.qp.get(), IBV_QPS_ERR) + post(pair.a.qp.get(), {}));
      must(ibv_req_notify_cq(pair.a.sends.get(), 0));
      if (polls) next_completion(pair.a.sends.get());
      ibv_cq* queue = nullptr;
      void* context = nullptr;
      must(ibv_get_cq_event(pair.a.channel.get(), &queue, &context));
      ibv_ack_cq_events(queue, 1);
    });
    EXPECT_EQ(said.find("was armed while it held a completion") == std::string::npos, polls);
  }
}

TEST(Check, AFaultCanBeLimitedToAProcessOrARank) {
  const auto fires = [](const std::string& conditions) {
    const std::string fault = "reg-fail," + conditions;
    const Settings settings{{"VERBENA_FAULTS", fault.c_str()}, {"OMPI_COMM_WORLD_RANK", "0"}};
    const std::string said = in_own_process(settings, [] {
      const auto context = open_device();
      ibv_reg_mr(ibv_alloc_pd(context.get()), nullptr, 0, 0);
    });
    return said.find("' fires at") != std::string::npos;
  };
  const std::string name = program_invocation_short_name;
  EXPECT_TRUE(fires("rank=0"));
  EXPECT_TRUE(fires("process=" + name));
  EXPECT_FALSE(fires("rank=1"));
  EXPECT_FALSE(fires("process=" + name + "2"));
  EXPECT_FALSE(fires("rank=1,process=" + name));
}

}  // namespace
}  // namespace conformance
