// rdma_getaddrinfo, rdma_create_ep and synchronous ids.

#include <netdb.h>

#include <future>

#include "device/ids.hpp"

namespace conformance {
namespace {

std::shared_ptr<rdma_addrinfo> look_up(std::uint16_t port, rdma_addrinfo hints) {
  rdma_addrinfo* found = nullptr;
  must(rdma_getaddrinfo(own_ip(), std::to_string(port).c_str(), &hints, &found));
  return own(found, rdma_freeaddrinfo);
}

Id make_endpoint(std::uint16_t port, int flags, ibv_qp_type type) {
  const auto address =
      look_up(port, {.ai_flags = flags,
                     .ai_qp_type = type,
                     .ai_port_space = type == IBV_QPT_RC ? RDMA_PS_TCP : RDMA_PS_IB});
  ibv_qp_init_attr wish{.cap = {4, 4, 1, 1, 0}};
  rdma_cm_id* id = nullptr;
  must(rdma_create_ep(&id, address.get(), nullptr, &wish), "rdma_create_ep");
  wish = {};  // A listener must have kept its own copy.
  if ((flags & RAI_PASSIVE) != 0) must(rdma_listen(id, 8));
  return own_id(id);
}

Id take_request(const Id& listener) {
  rdma_cm_id* id = nullptr;
  must(!is_readable(listener->channel->fd) || rdma_get_request(listener.get(), &id));
  return own_id(id);
}

TEST(AddressInfo, FillsTheEndThatWasAskedFor) {
  const auto active = look_up(7, {.ai_port_space = RDMA_PS_UDP});
  EXPECT_EQ(active->ai_qp_type, IBV_QPT_UD);
  EXPECT_EQ(active->ai_dst_len, sizeof(sockaddr_in));
  EXPECT_EQ(std::memcmp(active->ai_dst_addr, Address(7).get(), sizeof(sockaddr_in)), 0);
  const auto passive = look_up(7, {.ai_flags = RAI_PASSIVE, .ai_qp_type = IBV_QPT_RC});
  EXPECT_EQ(passive->ai_port_space, RDMA_PS_TCP);
  EXPECT_NE(passive->ai_src_addr, nullptr);
  EXPECT_EQ(passive->ai_dst_addr, nullptr);

  const rdma_addrinfo numeric{.ai_flags = RAI_NUMERICHOST};
  rdma_addrinfo* found = nullptr;
  EXPECT_EQ(rdma_getaddrinfo("no-number", "7", &numeric, &found), EAI_NONAME);
  EXPECT_EQ(rdma_getaddrinfo(nullptr, nullptr, nullptr, &found), -1);
}

TEST(Endpoints, GiveEachRequestItsOwnQueuePair) {
  const Id listener = make_endpoint(0, RAI_PASSIVE, IBV_QPT_RC);
  EXPECT_EQ(listener->qp, nullptr);
  for (int i = 0; i < 2; ++i) {
    const Id client = make_endpoint(port_of(listener), 0, IBV_QPT_RC);
    auto connected = std::async(std::launch::async, rdma_connect, client.get(), nullptr);
    const Id server = take_request(listener);
    EXPECT_EQ(server->event->event, RDMA_CM_EVENT_CONNECT_REQUEST);
    must(rdma_accept(server.get(), nullptr));
    ASSERT_EQ(connected.get(), 0);
    EXPECT_TRUE(carries_a_message(client, server));
  }
}

TEST(Endpoints, ReportARefusalAsAnError) {
  const Id client = make_endpoint(free_port(), 0, IBV_QPT_RC);
  EXPECT_EQ(rdma_connect(client.get(), nullptr), -1);
  EXPECT_EQ(errno, ECONNREFUSED);
}

TEST(Endpoints, ThatFailHalfWayLeaveNothing) {
  const auto address = look_up(7, {.ai_qp_type = IBV_QPT_RC});
  make_endpoint(7, 0, IBV_QPT_RC);
  const std::size_t descriptors = entries_in("/proc/self/fd");
  ibv_qp_init_attr wish{.cap = {4, 4, 1000, 1, 0}};
  rdma_cm_id* id = nullptr;
  EXPECT_EQ(rdma_create_ep(&id, address.get(), nullptr, &wish), -1);
  EXPECT_EQ(errno, EINVAL);
  EXPECT_EQ(entries_in("/proc/self/fd"), descriptors);
}

TEST(Xrc, ConnectsThroughEndpoints) {
  const Id listener = make_endpoint(0, RAI_PASSIVE, IBV_QPT_XRC_RECV);
  const Id client = make_endpoint(port_of(listener), 0, IBV_QPT_XRC_SEND);
  auto connected = std::async(std::launch::async, rdma_connect, client.get(), nullptr);
  const Id server = take_request(listener);
  ibv_srq_init_attr wish{.attr = {4, 1}};
  std::uint32_t number = 0;
  must(rdma_create_srq(server.get(), nullptr, &wish));
  must(ibv_get_srq_num(server->srq, &number));
  must(rdma_accept(server.get(), nullptr));
  ASSERT_EQ(connected.get(), 0);

  EXPECT_EQ(client->event->param.conn.qp_num, server->qp->qp_num);
  EXPECT_EQ(state_of(server->qp), IBV_QPS_RTS);
  EXPECT_EQ(post(server->qp, {}), EINVAL);
  EXPECT_EQ(post_receive(client->qp, {}), EINVAL);
  EXPECT_TRUE(carries_a_message(client, server, number));
  must(rdma_disconnect(server.get()));
  EXPECT_EQ(state_of(server->qp), IBV_QPS_ERR);
}

}  // namespace
}  // namespace conformance
