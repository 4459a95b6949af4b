// The connection manager's protocol, in pairs.

#include <gtest/gtest.h>

#include "device/roce/simulated_managers.hpp"

namespace verbena::device::roce::test {
namespace {

TEST(Exchange, IsMadeAndEndedOnceWhateverTheWireDoes) {
  for (unsigned seed = 1; seed <= 300; ++seed) {
    SCOPED_TRACE(seed);
    TwoHosts hosts(seed);
    hosts.wire.weather = {0.15, 0.3, 0.3};
    const Host::Program& active = hosts.client.connect(5);
    hosts.run(20s);
    ASSERT_EQ(hosts.server.programs.size(), 1);
    const Host::Program& passive = hosts.server.programs.front();
    ASSERT_EQ(active.heard, "accept:hi up ");
    ASSERT_EQ(passive.heard, "up ");

    hosts.server.manager.disconnect(passive.id, hosts.wire.now);
    if (seed % 2 == 0) hosts.client.manager.disconnect(active.id, hosts.wire.now);
    hosts.run(1min);
    ASSERT_TRUE(active.heard.ends_with("ended ") && passive.heard.ends_with("ended "));
    ASSERT_EQ(hosts.server.programs.size(), 1);
    ASSERT_EQ(std::min(hosts.client.manager.alarm(), hosts.server.manager.alarm()), Time::max());
  }
}

TEST(Exchange, CarriesEachEndsTerms) {
  TwoHosts hosts;
  const Host::Program& active = hosts.client.connect(5, IBV_QPT_XRC_SEND);
  hosts.run(1s);
  const auto terms = [](const cm::ConnParams& it) {
    return std::tuple(it.queue_pair, it.queue_pair_type, it.starting_psn, it.path_mtu);
  };
  EXPECT_EQ(terms(hosts.server.programs.front().peer),
            std::tuple(5, IBV_QPT_XRC_SEND, 77, IBV_MTU_1024));
  EXPECT_EQ(terms(active.peer), std::tuple(101, IBV_QPT_XRC_RECV, 88, IBV_MTU_1024));
}

TEST(Exchange, ASlowProgramsManagerSaysThatItHasTheRequest) {
  TwoHosts hosts;
  hosts.server.on_connection = [](Host::Program&) {};
  const Host::Program& active = hosts.client.connect(5);
  hosts.run(5s);
  EXPECT_EQ(hosts.server.count(Attribute::kReceipt), 3);
  EXPECT_EQ(hosts.client.count(Attribute::kRequest), 4);
  hosts.server.accept(hosts.server.programs.front());
  hosts.run(1s);
  EXPECT_EQ(active.heard, "accept:hi up ");
}

TEST(Exchange, AnEndThatGivesUpSaysSo) {
  TwoHosts hosts;
  hosts.server.on_connection = [](Host::Program&) {};
  const Host::Program& active = hosts.client.connect(5);
  hosts.run(21s);
  EXPECT_EQ(active.heard, "failed ");
  EXPECT_EQ(hosts.server.programs.front().heard, "reject:4 ");
}

TEST(Exchange, ALostAnswerIsGivenAgainFromTimeWait) {
  for (const bool is_lookup : {false, true}) {
    TwoHosts hosts;
    hosts.wire.loses = [&](const Packet&) { return hosts.wire.log.size() == 1; };
    hosts.server.on_connection = [&](Host::Program& program) {
      if (is_lookup) return hosts.server.accept(program);
      hosts.server.manager.reject(program.id, cm::kRejectByProgram, {}, hosts.wire.now);
      program.close();
    };
    const Host::Program& active = hosts.client.connect(5, is_lookup ? IBV_QPT_UD : IBV_QPT_RC);
    hosts.run(1s);
    EXPECT_EQ(active.heard, is_lookup ? "accept:hi " : "reject:28 ");
    EXPECT_EQ(hosts.server.programs.size(), 1);
  }
}

TEST(Exchange, APeerMayUseTheIdOfAnEndedConnectionAgain) {
  TwoHosts hosts;
  hosts.client.only_id = 7;
  for (int i = 0; i < 3; ++i) {
    Host::Program& active = hosts.client.connect(5);
    hosts.run(1s);
    EXPECT_EQ(active.heard, "accept:hi up ");
    active.close();
    hosts.run(1s);
  }
}

TEST(Exchange, APeerThatNamesItsQueuePairAgainEndsTheStaleConnection) {
  TwoHosts hosts;
  hosts.client.connect(5);
  hosts.run(1s);
  Host restarted(hosts.wire, "192.0.2.1");
  restarted.other = &hosts.server;
  hosts.server.other = &restarted;
  for (const char* outcome : {"reject:10 ", "accept:hi up "}) {
    const Host::Program& again = restarted.connect(5);
    hosts.run(100ms);
    EXPECT_EQ(again.heard, outcome);
  }
  EXPECT_EQ(hosts.server.programs.front().heard, "up failed ");
  EXPECT_GT(hosts.server.count(Attribute::kDisconnectRequest), 0);
}

TEST(Exchange, APeerThatIsKilledIsMissedAndOneThatLivesIsNot) {
  TwoHosts hosts;
  const Host::Program& active = hosts.client.connect(5);
  hosts.run(1s);
  hosts.client.manager.keep_alive(active.id, 4s, hosts.wire.now);
  hosts.run(10min);
  EXPECT_EQ(active.heard, "accept:hi up ");
  hosts.server.is_alive = false;
  hosts.run(8s);
  EXPECT_EQ(active.heard, "accept:hi up failed ");
}

TEST(Exchange, AnswersToStrangersAreLimited) {
  TwoHosts hosts;
  hosts.server.on_connection = nullptr;
  const Route route{to_gid(hosts.server.address), to_gid(hosts.client.address)};
  for (std::uint32_t id = 1; id <= 10'000; ++id) {
    const auto kind = std::array{Attribute::kRequest, Attribute::kReply,
                                 Attribute::kDisconnectRequest, Attribute::kLookupRequest}[id % 4];
    hosts.server.manager.on_message(route, {.attribute = kind, .local_id = id},
                                    hosts.wire.now + id * 100us);
  }
  EXPECT_NEAR(static_cast<double>(hosts.server.sent.size()), 400, 2);
}

TEST(Exchange, AMessageNeedsBothIdsAndBothAddresses) {
  TwoHosts hosts;
  const Host::Program& active = hosts.client.connect(5);
  hosts.run(1s);
  const Host::Program& passive = hosts.server.programs.front();
  const Gid own = to_gid(hosts.server.address);
  const Gid peer = to_gid(hosts.client.address);
  const auto reject = [&](const Gid& from, Manager::Id local, Manager::Id remote) {
    const Mad mad{
        .attribute = Attribute::kReject, .local_id = local, .remote_id = remote, .reason = 1};
    return hosts.server.manager.on_message({own, from}, mad, hosts.wire.now);
  };
  EXPECT_NE(reject(own, active.id, passive.id), nullptr);
  EXPECT_NE(reject(peer, active.id + 1, passive.id), nullptr);
  EXPECT_NE(reject(peer, active.id, passive.id + 1), nullptr);
  EXPECT_EQ(passive.heard, "up ");
  EXPECT_EQ(reject(peer, active.id, passive.id), nullptr);
}

}  // namespace
}  // namespace verbena::device::roce::test
