// The connection manager, with event channels.

#include <future>

#include "device/own_process.hpp"

namespace conformance {
namespace {

Data padded(Data data, std::size_t size) {
  data.resize(size);
  return data;
}

void drive(const Id& id, const Node& node, std::uint8_t rnr_timer = 12) {
  for (const ibv_qp_state state : {IBV_QPS_INIT, IBV_QPS_RTR, IBV_QPS_RTS}) {
    ibv_qp_attr attributes{.qp_state = state};
    int mask = 0;
    must(rdma_init_qp_attr(id.get(), &attributes, &mask));
    attributes.min_rnr_timer = rnr_timer;
    must(ibv_modify_qp(node.qp.get(), &attributes, mask));
  }
}

rdma_conn_param terms_with(const Data& data) {
  return {data.data(), static_cast<std::uint8_t>(data.size()), 2, 3, 0, 5, 6};
}

TEST(Manager, ConnectsWithTermsAndPaddedPrivateData) {
  const Channel server_events;
  const Channel client_events;
  const Id listener = server_events.listen();
  listener->context = listener.get();
  const Id client = client_events.resolve(Address(port_of(listener)));
  add_queue_pair(client);
  const Data too_long = pattern(57);
  rdma_conn_param terms = terms_with(too_long);
  terms.private_data_len = 10;
  must(rdma_connect(client.get(), &terms));

  const Event request = server_events.expect(RDMA_CM_EVENT_CONNECT_REQUEST);
  const Id server = own_id(request.id);
  EXPECT_EQ(request.listen_id, listener.get());
  EXPECT_EQ(request.private_data, padded(pattern(10), 56));
  EXPECT_EQ(request.param.conn.responder_resources, 3);
  EXPECT_EQ(request.param.conn.initiator_depth, 2);
  EXPECT_EQ(request.param.conn.retry_count, 5);
  EXPECT_EQ(request.param.conn.qp_num, client->qp->qp_num);
  EXPECT_EQ(server->verbs, client->verbs);
  EXPECT_EQ(rdma_get_dst_port(server.get()), rdma_get_src_port(client.get()));
  EXPECT_EQ(port_of(server), port_of(listener));

  add_queue_pair(server);
  const Data answer = pattern(150);
  terms = terms_with(answer);
  terms.initiator_depth = 2;
  must(rdma_accept(server.get(), &terms));
  EXPECT_EQ(client_events.expect(RDMA_CM_EVENT_ESTABLISHED).private_data, padded(answer, 196));
  server_events.expect(RDMA_CM_EVENT_ESTABLISHED);
  EXPECT_TRUE(carries_a_message(client, server));
  EXPECT_TRUE(carries_a_message(server, client));
}

// Both share one link, whose requests and responses must take turns.
TEST(Manager, ASendGetsThroughWhileThePeerKeepsReading) {
  constexpr std::size_t kLong = 2 << 20;
  const Connection ends;
  const Buffer source(ends.server->pd, kLong);
  const Buffer sink(ends.client->pd, kLong + 8);
  const auto read = [&] {
    must(post(ends.client->qp,
              {IBV_WR_RDMA_READ, {sink.part(0, kLong)}, source.address(), source.region->rkey}));
  };
  must(post_receive(ends.client->qp, {sink.part(kLong, 8)}));
  for (int i = 0; i < 8; ++i) read();
  must(next_completion(ends.client->send_cq).status);
  must(post(ends.server->qp, {.parts = {source.part(0, 8)}}));
  int reads = 0;
  for (; reads < 200 && !poll_for(ends.client->recv_cq, {}); ++reads) {
    read();
    must(next_completion(ends.client->send_cq).status);
  }
  EXPECT_LT(reads, 200);
  for (int i = 0; i < 7; ++i) must(next_completion(ends.client->send_cq).status);
}

TEST(Manager, ConnectsOverIpv6AndFromIpv4ToAWildcard) {
  const Channel server_events;
  const Channel client_events;
  const Id listener = server_events.listen(RDMA_PS_TCP, Address(0, "::"));
  for (const auto& [ip, family] : {std::pair("::1", AF_INET6), std::pair("127.0.0.1", AF_INET)}) {
    const Id client = client_events.resolve(Address(port_of(listener), ip));
    add_queue_pair(client);
    must(rdma_connect(client.get(), nullptr));
    Id server = accept_next(server_events);
    client_events.expect(RDMA_CM_EVENT_ESTABLISHED);
    server_events.expect(RDMA_CM_EVENT_ESTABLISHED);
    EXPECT_EQ(rdma_get_peer_addr(server.get())->sa_family, family);
    EXPECT_TRUE(carries_a_message(client, server));
  }
}

TEST(Manager, ConnectsOverIpv6ToAMappedIpv4Address) {
  for (const char* listening_ip : {"::", "127.0.0.1"}) {
    const Channel server_events;
    const Channel client_events;
    const Id listener = server_events.listen(RDMA_PS_TCP, Address(0, listening_ip));
    const Id client = client_events.resolve(Address(port_of(listener), "::ffff:127.0.0.1"));
    add_queue_pair(client);
    must(rdma_connect(client.get(), nullptr));
    const Id server = accept_next(server_events);
    client_events.expect(RDMA_CM_EVENT_ESTABLISHED);
    EXPECT_TRUE(carries_a_message(client, server));
  }
}

TEST(Manager, RefusesCallsOutOfTurnOrTooLarge) {
  const Channel events;
  const Id fresh = events.make_id();
  ibv_qp_init_attr wish{.cap = {1, 1, 1, 1, 0}, .qp_type = IBV_QPT_RC};
  EXPECT_EQ(rdma_resolve_route(fresh.get(), 100), -1);
  EXPECT_EQ(rdma_connect(fresh.get(), nullptr), -1);
  EXPECT_EQ(rdma_create_qp(fresh.get(), nullptr, &wish), -1);
  EXPECT_EQ(errno, EINVAL);

  const Id client = events.resolve(Address(1));
  add_queue_pair(client);
  const Data too_long = pattern(57);
  rdma_conn_param terms = terms_with(too_long);
  EXPECT_EQ(rdma_connect(client.get(), &terms), -1);
  EXPECT_EQ(errno, EINVAL);
}

TEST(Manager, GivesEachPortToOneIdInEachSpace) {
  const Channel events;
  const Id first = events.listen();
  const Id second = events.make_id();
  EXPECT_EQ(rdma_bind_addr(second.get(), Address(port_of(first)).get()), -1);
  EXPECT_EQ(errno, EADDRINUSE);
  EXPECT_EQ(rdma_bind_addr(second.get(), Address(0, "203.0.113.7").get()), -1);
  EXPECT_NO_THROW(std::ignore = events.listen(RDMA_PS_UDP, Address(port_of(first))));

  const Channel client_events;
  const Id astray = client_events.resolve(Address(port_of(first)), RDMA_PS_IB);
  add_queue_pair(astray);
  must(rdma_connect(astray.get(), nullptr));
  EXPECT_EQ(client_events.expect(RDMA_CM_EVENT_REJECTED).status, 8);
}

TEST(Manager, RejectsWithAReason) {
  const Channel server_events;
  const Channel client_events;
  const std::uint16_t port = free_port();
  Id listener = server_events.listen(RDMA_PS_TCP, Address(port));
  const Id refused = start_connecting(client_events, port);
  const Id server = own_id(server_events.expect(RDMA_CM_EVENT_CONNECT_REQUEST).id);
  must(rdma_reject(server.get(), pattern(20).data(), 20));
  const Event rejection = client_events.expect(RDMA_CM_EVENT_REJECTED);
  EXPECT_EQ(rejection.status, 28);
  EXPECT_EQ(rejection.private_data, padded(pattern(20), 148));
  EXPECT_EQ(state_of(refused->qp), IBV_QPS_ERR);

  const Id unseen = start_connecting(client_events, port);
  ASSERT_TRUE(is_readable(server_events.channel->fd));
  listener.reset();
  EXPECT_EQ(client_events.expect(RDMA_CM_EVENT_REJECTED).status, 28);
  EXPECT_FALSE(is_readable(server_events.channel->fd, 0ms));

  const Id unheard = start_connecting(client_events, port);
  EXPECT_EQ(client_events.expect(RDMA_CM_EVENT_REJECTED).status, 8);
}

TEST(Manager, TellsTheListenerOfARequestThatWasGivenUp) {
  const Channel server_events;
  const Channel client_events;
  const Id listener = server_events.listen();
  Id client = start_connecting(client_events, port_of(listener));
  const Id server = own_id(server_events.expect(RDMA_CM_EVENT_CONNECT_REQUEST).id);
  client.reset();
  EXPECT_EQ(server_events.expect(RDMA_CM_EVENT_REJECTED).id, server.get());
  EXPECT_EQ(rdma_accept(server.get(), nullptr), -1);
}

TEST(Manager, GivesUpOnAListenerThatNeverAnswers) {
  in_own_process({{"VERBENA_CONNECT_TIMEOUT", "1"}}, [] {
    const Channel server_events;
    const Channel client_events;
    const Id listener = server_events.listen();
    const Id client = start_connecting(client_events, port_of(listener));
    EXPECT_EQ(client_events.expect(RDMA_CM_EVENT_UNREACHABLE).status, -ETIMEDOUT);
  });
}

TEST(Manager, DisconnectsBothEndsAndFlushes) {
  const Connection connection;
  must(post_receive(connection.client->qp, {}));
  must(rdma_disconnect(connection.client.get()));
  EXPECT_EQ(next_completion(connection.client->recv_cq).status, IBV_WC_WR_FLUSH_ERR);
  connection.server_events.expect(RDMA_CM_EVENT_DISCONNECTED);
  EXPECT_EQ(state_of(connection.server->qp), IBV_QPS_RTS);
  must(rdma_disconnect(connection.server.get()));
  connection.client_events.expect(RDMA_CM_EVENT_DISCONNECTED);
  connection.client_events.expect(RDMA_CM_EVENT_TIMEWAIT_EXIT);
  connection.server_events.expect(RDMA_CM_EVENT_TIMEWAIT_EXIT);
}

TEST(Manager, DisconnectsAfterTheCompletionsOfWhatWasSent) {
  const Connection connection;
  for (int i = 0; i < 4; ++i) must(post_receive(connection.server->qp, {}));
  for (int i = 0; i < 3; ++i) must(post(connection.client->qp, {}));
  for (int i = 0; i < 3; ++i) must(next_completion(connection.client->send_cq).status);
  must(rdma_disconnect(connection.client.get()));
  connection.server_events.expect(RDMA_CM_EVENT_DISCONNECTED);
  std::array<ibv_wc, 4> arrived{};
  EXPECT_EQ(ibv_poll_cq(connection.server->recv_cq, 4, arrived.data()), 3);
  must(rdma_disconnect(connection.server.get()));
  EXPECT_EQ(next_completion(connection.server->recv_cq).status, IBV_WC_WR_FLUSH_ERR);
}

TEST(Manager, SetsTheLongestRnrTimerAndGivesUpNoSooner) {
  const Channel server_events;
  const Channel client_events;
  const Id listener = server_events.listen();
  const Id client = start_connecting(client_events, port_of(listener));
  const Id server = own_id(server_events.expect(RDMA_CM_EVENT_CONNECT_REQUEST).id);
  add_queue_pair(server);
  rdma_conn_param terms{.rnr_retry_count = 1};
  must(rdma_accept(server.get(), &terms));
  client_events.expect(RDMA_CM_EVENT_ESTABLISHED);
  ibv_qp_attr attributes{};
  ibv_qp_init_attr setup{};
  must(ibv_query_qp(server->qp, &attributes, IBV_QP_MIN_RNR_TIMER, &setup));
  EXPECT_EQ(attributes.min_rnr_timer, 0);
  const auto start = Clock::now();
  must(post(client->qp, {}));
  EXPECT_EQ(next_completion(client->send_cq).status, IBV_WC_RNR_RETRY_EXC_ERR);
  EXPECT_GE(Clock::now() - start, 650ms);
}

TEST(Manager, DestroyingAnIdDisconnectsItsPeer) {
  Connection connection;
  connection.server.reset();
  connection.client_events.expect(RDMA_CM_EVENT_DISCONNECTED);
  must(post(connection.client->qp, {}));
  EXPECT_EQ(next_completion(connection.client->send_cq).status, IBV_WC_RETRY_EXC_ERR);
}

TEST(Manager, QueuePairsThatAreDetachedOutliveTheirIds) {
  for (const bool disconnects : {true, false}) {
    const Channel server_events;
    const Channel client_events;
    const Id listener = server_events.listen();
    const auto queue = own(ibv_create_cq(listener->verbs, 8, nullptr, nullptr, 0), ibv_destroy_cq);
    Id client = start_connecting(client_events, port_of(listener), queue.get());
    Id server = accept_next(server_events, queue.get());
    client_events.expect(RDMA_CM_EVENT_ESTABLISHED);
    server_events.expect(RDMA_CM_EVENT_ESTABLISHED);

    const std::array pairs{own(std::exchange(client->qp, nullptr), ibv_destroy_qp),
                           own(std::exchange(server->qp, nullptr), ibv_destroy_qp)};
    if (disconnects) must(rdma_disconnect(client.get()));
    if (!disconnects) client.reset();
    server_events.expect(RDMA_CM_EVENT_DISCONNECTED);
    server.reset();
    if (disconnects) client_events.expect(RDMA_CM_EVENT_DISCONNECTED);
    client.reset();

    for (const int from : {0, 1}) {
      must(post_receive(pairs[1 - from].get(), {}) + post(pairs[from].get(), {}));
      EXPECT_EQ(next_completion(queue.get()).status, IBV_WC_SUCCESS);
      EXPECT_EQ(next_completion(queue.get()).status, IBV_WC_SUCCESS);
    }
  }
}

TEST(Manager, ServesSeveralListenersOnOneChannel) {
  const Channel server_events;
  const std::array listeners{server_events.listen(), server_events.listen()};
  for (const Id& listener : {listeners[1], listeners[0]}) {
    const Channel client_events;
    const Id client = start_connecting(client_events, port_of(listener));
    const Event request = server_events.expect(RDMA_CM_EVENT_CONNECT_REQUEST);
    EXPECT_EQ(request.listen_id, listener.get());
    rdma_destroy_id(request.id);
  }
}

TEST(Manager, MigratesAnIdWithItsEvents) {
  const Channel first;
  const Channel second;
  const Id id = first.make_id();
  must(rdma_resolve_addr(id.get(), nullptr, Address(1).get(), 2000));
  ASSERT_TRUE(is_readable(first.channel->fd));
  must(rdma_migrate_id(id.get(), second.channel.get()));
  EXPECT_FALSE(is_readable(first.channel->fd, 0ms));
  second.expect(RDMA_CM_EVENT_ADDR_RESOLVED);
  must(rdma_migrate_id(id.get(), nullptr));
  must(rdma_resolve_route(id.get(), 2000));
  EXPECT_EQ(id->event->event, RDMA_CM_EVENT_ROUTE_RESOLVED);
}

TEST(Manager, MigrationWaitsForEventsToBeAcknowledged) {
  const Channel first;
  const Channel second;
  const Id id = first.make_id();
  must(rdma_resolve_addr(id.get(), nullptr, Address(1).get(), 2000));
  rdma_cm_event* event = nullptr;
  must(rdma_get_cm_event(first.channel.get(), &event));
  auto migration = std::async(std::launch::async, rdma_migrate_id, id.get(), second.channel.get());
  EXPECT_EQ(migration.wait_for(kQuiet), std::future_status::timeout);
  rdma_ack_cm_event(event);
  EXPECT_EQ(migration.get(), 0);
}

TEST(Manager, FreesAClientsPortWithItsId) {
  Connection connection;
  const std::uint16_t port = port_of(connection.client);
  must(rdma_disconnect(connection.server.get()));
  connection.client_events.expect(RDMA_CM_EVENT_DISCONNECTED);
  must(rdma_disconnect(connection.client.get()));
  connection.server_events.expect(RDMA_CM_EVENT_DISCONNECTED);
  connection.client.reset();
  EXPECT_EQ(rdma_bind_addr(connection.client_events.make_id().get(), Address(port).get()), 0);
}

TEST(Manager, AppliesOptions) {
  const Channel server_events;
  const Channel client_events;
  const Id listener = server_events.listen();
  const Id client = client_events.resolve(Address(port_of(listener)));
  std::uint8_t timeout = 15;
  EXPECT_EQ(rdma_set_option(client.get(), RDMA_OPTION_ID, 99, &timeout, 1), -1);
  EXPECT_EQ(rdma_set_option(client.get(), RDMA_OPTION_ID, RDMA_OPTION_ID_AFONLY, &timeout, 1), -1);
  must(rdma_set_option(client.get(), RDMA_OPTION_ID, RDMA_OPTION_ID_ACK_TIMEOUT, &timeout, 1));
  add_queue_pair(client);
  must(rdma_connect(client.get(), nullptr));
  const Id server = accept_next(server_events);
  client_events.expect(RDMA_CM_EVENT_ESTABLISHED);
  ibv_qp_attr attributes{};
  ibv_qp_init_attr setup{};
  must(ibv_query_qp(client->qp, &attributes, IBV_QP_TIMEOUT, &setup));
  EXPECT_EQ(attributes.timeout, 15);
}

TEST(Manager, LetsTheProgramDriveItsQueuePairs) {
  const Node a;
  const Node b;
  const Channel server_events;
  const Channel client_events;
  const Id listener = server_events.listen();
  const Id client = client_events.resolve(Address(port_of(listener)));
  rdma_conn_param terms{nullptr, 0, 1, 1, 0, 7, 7, 0, a.qp->qp_num};
  must(rdma_connect(client.get(), &terms));
  const Id server = own_id(server_events.expect(RDMA_CM_EVENT_CONNECT_REQUEST).id);
  drive(server, b);
  terms.qp_num = b.qp->qp_num;
  must(rdma_accept(server.get(), &terms));
  client_events.expect(RDMA_CM_EVENT_CONNECT_RESPONSE);
  EXPECT_FALSE(is_readable(server_events.channel->fd, kQuiet));
  drive(client, a);
  must(rdma_establish(client.get()));
  server_events.expect(RDMA_CM_EVENT_ESTABLISHED);

  b.buffer.fill(pattern(64));
  EXPECT_EQ(
      a.run({IBV_WR_RDMA_READ, {a.buffer.part(0, 64)}, b.buffer.address(), b.buffer.region->rkey}),
      IBV_WC_SUCCESS);
  EXPECT_TRUE(a.buffer.holds(pattern(64)));
}

TEST(Manager, WaitingForThePeersQueuePairCostsNoRnrRetry) {
  const Node a;
  const Node b;
  const Channel server_events;
  const Channel client_events;
  const Id listener = server_events.listen();
  const Id client = client_events.resolve(Address(port_of(listener)));
  rdma_conn_param terms{.retry_count = 7, .rnr_retry_count = 6, .qp_num = a.qp->qp_num};
  must(rdma_connect(client.get(), &terms));
  const Id server = own_id(server_events.expect(RDMA_CM_EVENT_CONNECT_REQUEST).id);
  drive(server, b);
  terms.qp_num = b.qp->qp_num;
  must(rdma_accept(server.get(), &terms));
  client_events.expect(RDMA_CM_EVENT_CONNECT_RESPONSE);

  must(post(b.qp.get(), {}));
  EXPECT_FALSE(poll_for(b.sends.get(), kQuiet));
  drive(client, a, 28);  // 164 ms a retry
  must(rdma_establish(client.get()));
  EXPECT_FALSE(poll_for(b.sends.get(), kQuiet));
  a.expect(0, 8);
  EXPECT_EQ(next_completion(b.sends.get()).status, IBV_WC_SUCCESS);
}

TEST(Manager, ResolvesADatagramService) {
  const Channel server_events;
  const Channel client_events;
  const Id listener = server_events.listen(RDMA_PS_UDP);
  const Id client = client_events.resolve(Address(port_of(listener)), RDMA_PS_UDP);
  add_queue_pair(client, IBV_QPT_UD);
  must(rdma_connect(client.get(), nullptr));
  const Event request = server_events.expect(RDMA_CM_EVENT_CONNECT_REQUEST);
  EXPECT_EQ(request.private_data.size(), 180);
  const Id server = own_id(request.id);
  add_queue_pair(server, IBV_QPT_UD);
  const Buffer buffer(server->pd, 4096);
  must(post_receive(server->qp, {buffer.part(0, 100)}));
  must(rdma_accept(server.get(), nullptr));

  rdma_ud_param found = client_events.expect(RDMA_CM_EVENT_ESTABLISHED).param.ud;
  EXPECT_EQ(found.qp_num, server->qp->qp_num);
  const auto handle = own(ibv_create_ah(client->pd, &found.ah_attr), ibv_destroy_ah);
  must(post(client->qp, {.key = found.qkey, .handle = handle.get(), .target = found.qp_num}));
  EXPECT_EQ(next_completion(server->recv_cq).src_qp, client->qp->qp_num);

  const Id refused = client_events.resolve(Address(port_of(listener)), RDMA_PS_UDP);
  rdma_conn_param terms{};
  must(rdma_connect(refused.get(), &terms));
  must(rdma_reject(own_id(server_events.expect(RDMA_CM_EVENT_CONNECT_REQUEST).id).get(), nullptr,
                   0));
  EXPECT_EQ(client_events.expect(RDMA_CM_EVENT_UNREACHABLE).status, 2);
}

}  // namespace
}  // namespace conformance
