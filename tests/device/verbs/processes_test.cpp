// Peers in other processes: absent, dead or stopped ones, forks, and many connections.

#include <malloc.h>
#include <sys/resource.h>

#include <fstream>
#include <thread>

#include "device/ids.hpp"

namespace conformance {
namespace {

// Serves one connection's memory, and never calls the library again.
void idle_target(const Line& parent) {
  const Node node({.buffer = 4 << 20});
  meet(node, parent, {.timeout = 14});
  parent.hear();
}

void idle_server(const Line& parent) {
  const Channel events;
  const Id listener = events.listen();
  parent.say(port_of(listener));
  const Id server = accept_next(events);
  parent.hear();
}

// Nothing orders this with the WRITEs that it watches.
__attribute__((no_sanitize("thread"))) bool has_changed(const Buffer& buffer) {
  return *static_cast<const volatile std::uint8_t*>(buffer.memory.get()) != 0;
}

TEST(Processes, OneSidedRequestsNeedNothingOfTheTarget) {
  const Child child(idle_target);
  const Node node({.buffer = 4 << 20});
  const Card peer = meet(node, child);
  node.buffer.fill(pattern(1 << 20));
  must(node.run({IBV_WR_RDMA_WRITE, {node.buffer.part(0, 1 << 20)}, peer.address, peer.key}));
  must(node.run(
      {IBV_WR_ATOMIC_FETCH_AND_ADD, {node.buffer.part(3 << 20, 8)}, peer.address, peer.key}));
  must(node.run({IBV_WR_RDMA_READ, {node.buffer.part(1 << 20, 1 << 20)}, peer.address, peer.key}));
  EXPECT_TRUE(node.buffer.holds(pattern(1 << 20), 1 << 20));
  EXPECT_TRUE(node.buffer.holds(pattern(8), 3 << 20));
}

TEST(Processes, TheLastByteOfAWriteLandsLast) {
  constexpr std::size_t kSize = 1'300'000;
  constexpr int kRounds = 40;
  Child child([](const Line& parent) {
    const Node node({.buffer = kSize});
    const Card peer = meet(node, parent);
    for (int round = 1; round <= kRounds; ++round) {
      node.buffer.fill(Data(kSize, static_cast<std::uint8_t>(round)));
      must(node.run({IBV_WR_RDMA_WRITE, {node.buffer.part(0, kSize)}, peer.address, peer.key}));
      parent.hear();
    }
  });
  const Node node({.buffer = kSize});
  meet(node, child);
  const std::atomic_ref last(node.buffer.memory.get()[kSize - 1]);
  for (int round = 1; round <= kRounds; ++round) {
    const Data expected(kSize, static_cast<std::uint8_t>(round));
    for (const auto end = Clock::now() + kDeadline; last != round;) ASSERT_LT(Clock::now(), end);
    ASSERT_TRUE(node.buffer.holds(expected));
    std::ignore =
        state_of(node.qp.get());  // Shows ThreadSanitizer that the next write comes after.
    child.say(true);
  }
  EXPECT_TRUE(child.succeeds());
}

// A device may let an acknowledgement wait for the reply, once it has seen that replies come.
TEST(Processes, ASendCompletesWhateverItsReceiverDoesNext) {
  static constexpr std::uint64_t kRounds = 300;
  const std::array<void (*)(), 3> endings{[] { _exit(0); }, [] { raise(SIGSTOP); },
                                          [] { pause(); }};
  for (const auto ending : endings) {
    const Child child([ending](const Line& parent) {
      const Node node;
      meet(node, parent);
      node.expect(0, 8);
      for (std::uint64_t round = 0; round < kRounds; ++round) {
        must(node.received().status);
        node.expect(0, 8);
        must(node.run({IBV_WR_SEND, {node.buffer.part(0, 8)}}));
      }
      must(node.received().status);
      ending();
    });
    const Node node;
    meet(node, child);
    for (std::uint64_t round = 0; round < kRounds; ++round) {
      const Data data = pattern(8, static_cast<unsigned>(round));
      node.buffer.fill(data);
      node.expect(8, 8);
      must(post(node.qp.get(), {.parts = {node.buffer.part(0, 8)}, .id = round}));
      const ibv_wc sent = next_completion(node.sends.get());
      ASSERT_EQ(sent.status, IBV_WC_SUCCESS);
      ASSERT_EQ(sent.wr_id, round);
      ASSERT_EQ(node.received().status, IBV_WC_SUCCESS);
      ASSERT_TRUE(node.buffer.holds(data, 8));
    }
    EXPECT_EQ(node.run({IBV_WR_SEND, {node.buffer.part(0, 8)}}), IBV_WC_SUCCESS);
  }
}

// A device may look for the completion while it arms the queue, once it has seen that they come
// soon.
TEST(Processes, EveryArmingOfAQuickExchangeGivesItsEvent) {
  const auto exchange = [](const Line& line, bool begins) {
    const Node node;
    const Request message{IBV_WR_SEND, {node.buffer.part(0, 8)}};
    meet(node, line);
    node.expect(8, 8);
    if (begins) must(node.run(message));
    for (int round = 1; round <= 500; ++round) {
      must(ibv_req_notify_cq(node.receives.get(), 0));
      if (!poll_for(node.receives.get(), {})) {
        ibv_cq* queue = nullptr;
        void* context = nullptr;
        do {
          must(!is_readable(node.channel->fd), "waiting for an event");
          must(ibv_get_cq_event(node.channel.get(), &queue, &context));
          ibv_ack_cq_events(queue, 1);
          must(ibv_req_notify_cq(queue, 0));
        } while (!poll_for(queue, {}));
      }
      node.expect(8, 8);
      // Now and then the answer is late, and finds the peer asleep.
      if (round % 100 == 0) std::this_thread::sleep_for(std::chrono::milliseconds(3));
      must(node.run(message));
    }
    line.say(true);
    line.hear();
  };
  Child child([&](const Line& parent) { exchange(parent, false); });
  exchange(child, true);
  EXPECT_TRUE(child.succeeds());
}

TEST(Processes, NoWriteLandsAfterDeregistration) {
  constexpr std::size_t kSize = 2 << 20;
  Child child([](const Line& parent) {
    const Node node({.buffer = kSize});
    const Card peer = meet(node, parent);
    node.buffer.fill(pattern(kSize));
    const Request write{IBV_WR_RDMA_WRITE, {node.buffer.part(0, kSize)}, peer.address, peer.key};
    ibv_wc_status status = node.run(write);
    parent.say(true);
    while (status == IBV_WC_SUCCESS) status = node.run(write);
    EXPECT_EQ(status, IBV_WC_REM_ACCESS_ERR);
  });
  Node node({.buffer = kSize});
  meet(node, child);
  child.hear();
  node.buffer.region.reset();
  std::memset(node.buffer.memory.get(), 0, kSize);
  EXPECT_TRUE(child.succeeds());
  EXPECT_TRUE(node.buffer.is_untouched());
}

TEST(Processes, AStoppedReaderDoesNotHoldUpDeregistration) {
  constexpr std::size_t kSize = 4 << 20;
  const Child child([](const Line& parent) {
    const Node node({.buffer = kSize});
    const Card peer = meet(node, parent);
    const Request read{IBV_WR_RDMA_READ, {node.buffer.part(0, kSize)}, peer.address, peer.key};
    for (int i = 0; i < 16; ++i) must(post(node.qp.get(), read));
    parent.say(true);
    while (node.run(read) == IBV_WC_SUCCESS) {
    }
  });
  const Node node;
  Buffer memory(node.domain.get(), kSize);
  Card card = node.card();
  child.say(Card{card.number, card.gid, memory.address(), memory.region->rkey});
  connect(node.qp.get(), child.hear<Card>());
  child.say(child.hear());
  child.hear();
  child.stop();
  ibv_mr* region = ibv_reg_mr(node.domain.get(), memory.memory.get(), kSize, 0);
  memory.region.reset();
  EXPECT_EQ(ibv_dereg_mr(region), 0);
}

// The WRITEs take longer than the retry time, and are all posted in one call.
TEST(Processes, APeerThatIsBusyWritingIsNotTakenForSilent) {
  constexpr std::size_t kSize = 8 << 20;
  // Enough to outlast the retry time. The sanitizer makes each over ten times as slow.
#ifdef __SANITIZE_THREAD__
  constexpr std::uint32_t kWrites = 200;
#else
  constexpr std::uint32_t kWrites = 1000;
#endif
  const Child child([](const Line& parent) {
    const Node node({.buffer = kSize, .depth = kWrites});
    const Card peer = meet(node, parent);
    must(post_receive(node.qp.get(), {}));
    node.buffer.fill({1});
    ibv_sge all = node.buffer.part(0, kSize);
    std::vector<ibv_send_wr> writes(kWrites, {.sg_list = &all,
                                              .num_sge = 1,
                                              .opcode = IBV_WR_RDMA_WRITE,
                                              .wr = {.rdma = {peer.address, peer.key}}});
    for (std::uint32_t i = 1; i < kWrites; ++i) writes[i - 1].next = &writes[i];
    ibv_send_wr* refused = nullptr;
    must(ibv_post_send(node.qp.get(), writes.data(), &refused));
    parent.hear();
  });
  const Node node({.buffer = kSize});
  meet(node, child, {.timeout = 14});
  for (const auto end = Clock::now() + kDeadline; !has_changed(node.buffer);) {
    ASSERT_LT(Clock::now(), end);
  }
  EXPECT_EQ(node.run({}), IBV_WC_SUCCESS);
}

TEST(Processes, ADeadPeerDisconnectsAndFailsTheQueuePair) {
  Child child(idle_server);
  const Channel events;
  const Id client = start_connecting(events, child.hear<std::uint16_t>());
  events.expect(RDMA_CM_EVENT_ESTABLISHED);
  must(post_receive(client->qp, {}));
  must(post(client->qp, {}));  // It waits for a receive that never comes.
  child.kill();
  events.expect(RDMA_CM_EVENT_DISCONNECTED);
  EXPECT_EQ(next_completion(client->send_cq).status, IBV_WC_RETRY_EXC_ERR);
  EXPECT_EQ(next_completion(client->recv_cq).status, IBV_WC_WR_FLUSH_ERR);
}

TEST(Processes, ADeadPeerConnectedByHandFailsTheNextRequest) {
  Child child(idle_target);
  const Node node;
  const Card peer = meet(node, child, {.timeout = 14});
  const Request write{IBV_WR_RDMA_WRITE, {node.buffer.part(0, 8)}, peer.address, peer.key};
  must(node.run(write));
  child.kill();
  EXPECT_EQ(node.run(write), IBV_WC_RETRY_EXC_ERR);
}

TEST(Processes, ASilentPeerIsGivenTheRetryTime) {
  const Child child(idle_server);
  const Channel events;
  const Id client = events.resolve(Address(child.hear<std::uint16_t>()));
  std::uint8_t timeout = 14;  // 537 ms with the retries.
  must(rdma_set_option(client.get(), RDMA_OPTION_ID, RDMA_OPTION_ID_ACK_TIMEOUT, &timeout, 1));
  add_queue_pair(client);
  must(rdma_connect(client.get(), nullptr));
  events.expect(RDMA_CM_EVENT_ESTABLISHED);
  child.stop();
  const auto start = Clock::now();
  must(post(client->qp, {}));
  EXPECT_EQ(next_completion(client->send_cq).status, IBV_WC_RETRY_EXC_ERR);
  EXPECT_GE(Clock::now() - start, 400ms);
  events.expect(RDMA_CM_EVENT_DISCONNECTED);
}

TEST(Fork, LeavesTheParentAloneAndTheChildFreeToStartAnew) {
  const Pair pair;
  const Request write = pair.request(IBV_WR_RDMA_WRITE, 8);
  must(pair.a.run(write));
  const Node peer;
  Child child([&](const Line& parent) {
    EXPECT_NE(post(pair.a.qp.get(), write), 0);
    Node inherited = pair.a;
    inherited.qp = inherited.make_queue_pair();
    meet(inherited, parent);
    inherited.buffer.fill(pattern(32));
    EXPECT_EQ(inherited.run({.parts = {inherited.buffer.part(0, 32)}}), IBV_WC_SUCCESS);
    EXPECT_EQ(ibv_destroy_qp(pair.b.qp.get()), 0);
    EXPECT_EQ(ibv_dereg_mr(pair.b.buffer.region.get()), 0);
  });
  meet(peer, child);
  peer.expect(0, 32);
  EXPECT_EQ(peer.received().byte_len, 32);
  EXPECT_TRUE(peer.buffer.holds(pattern(32)));
  EXPECT_TRUE(child.succeeds());
  EXPECT_EQ(pair.a.run(write), IBV_WC_SUCCESS);
}

TEST(Fork, AChildDoesNotKeepItsDeadParentsConnectionOpen) {
  Child child([](const Line& parent) {
    const Channel events;
    const Id listener = events.listen();
    parent.say(port_of(listener));
    const Id server = accept_next(events);
    events.expect(RDMA_CM_EVENT_ESTABLISHED);
    if (fork() == 0) _exit(is_readable(parent.fd, 2 * kDeadline));  // Until the test ends.
    parent.say(true);
    pause();
  });
  const Channel events;
  const Id client = start_connecting(events, child.hear<std::uint16_t>());
  events.expect(RDMA_CM_EVENT_ESTABLISHED);
  child.hear();
  child.kill();
  EXPECT_NO_THROW(events.expect(RDMA_CM_EVENT_DISCONNECTED));
}

struct Holdings {
  static std::size_t shared_mappings() {
    std::ifstream maps("/proc/self/maps");
    std::size_t count = 0;
    for (std::string line; std::getline(maps, line);) count += line.find("memfd:") != line.npos;
    return count;
  }

  // A thread that has been joined may be listed for a moment more.
  void expect_same_now() const {
    for (const auto end = Clock::now() + kDeadline;
         entries_in("/proc/self/task") > threads && Clock::now() < end;) {
      std::this_thread::yield();
    }
    const Holdings now;
    EXPECT_LE(now.threads, threads);
    EXPECT_EQ(now.descriptors, descriptors);
    EXPECT_EQ(now.mappings, mappings);
    EXPECT_LT(now.heap, heap + (512 << 10));  // Hash tables keep their largest size.
  }

  std::size_t threads = entries_in("/proc/self/task");
  std::size_t descriptors = entries_in("/proc/self/fd");
  std::size_t mappings = shared_mappings();
  std::size_t heap = mallinfo2().uordblks;
};

// Makes `at_once` connections, sends a message on each and closes them, `rounds` times over.
void expect_no_trace_of(int rounds, int at_once) {
  rlimit files{};
  getrlimit(RLIMIT_NOFILE, &files);
  files.rlim_cur = files.rlim_max;
  setrlimit(RLIMIT_NOFILE, &files);
  std::ignore = Connection();  // The manager's context comes with first use, and stays.
  const Holdings before;
  {
    const Channel server_events;
    const Channel client_events;
    const Id listener = server_events.listen();
    const auto queue =
        own(ibv_create_cq(listener->verbs, 4 * at_once, nullptr, nullptr, 0), ibv_destroy_cq);
    for (int round = 0; round < rounds; ++round) {
      std::vector<Id> clients;
      std::vector<Id> servers;
      for (int i = 0; i < at_once; ++i) {
        clients.push_back(start_connecting(client_events, port_of(listener), queue.get()));
        servers.push_back(accept_next(server_events, queue.get()));
        must(post_receive(servers.back()->qp, {}));
        client_events.expect(RDMA_CM_EVENT_ESTABLISHED);
        server_events.expect(RDMA_CM_EVENT_ESTABLISHED);
      }
      for (const Id& client : clients) must(post(client->qp, {}));
      for (int i = 0; i < 2 * at_once; ++i) must(next_completion(queue.get()).status);
    }
  }
  before.expect_same_now();
}

TEST(Scale, AThousandConnectionsAtOnceLeaveNoTrace) { expect_no_trace_of(1, 1000); }
TEST(Scale, TenThousandMadeAndClosedLeaveNoTrace) { expect_no_trace_of(1000, 10); }

TEST(Idle, AConnectionWakesNoThread) {
  const auto wake_ups = [] {
    rusage all{};
    rusage own{};
    getrusage(RUSAGE_SELF, &all);
    getrusage(RUSAGE_THREAD, &own);
    return all.ru_nvcsw - own.ru_nvcsw;
  };
  const Connection connection;
  ASSERT_TRUE(carries_a_message(connection.client, connection.server));
  const long before = wake_ups();
  EXPECT_FALSE(is_readable(connection.client_events.channel->fd, 300ms));
  EXPECT_LT(wake_ups() - before, 40);  // Polling ends, and its timers run out.
}

}  // namespace
}  // namespace conformance
