// Processes at their limit of descriptors, and programs that close the device's.

#include <fcntl.h>
#include <sys/eventfd.h>
#include <sys/resource.h>

#include "base/unique_fd.hpp"
#include "device/own_process.hpp"

namespace conformance {
namespace {

constexpr rlim_t kDescriptorLimit = 200;
constexpr const char* kLimitNamed = "(RLIMIT_NOFILE, ulimit -n), which is 200";

// Lowers the limit, and takes all but `left` of the descriptors below it.
std::vector<verbena::UniqueFd> use_up_descriptors(std::size_t left = 0) {
  const rlimit limit{kDescriptorLimit, kDescriptorLimit};
  must(setrlimit(RLIMIT_NOFILE, &limit));
  std::vector<verbena::UniqueFd> taken;
  for (int fd = 0; (fd = dup(STDOUT_FILENO)) >= 0;) taken.emplace_back(fd);
  taken.resize(taken.size() - left);
  return taken;
}

std::string with_check(const std::function<void()>& program) {
  return in_own_process({{"VERBENA_CHECK", "1"}}, program);
}

TEST(Descriptors, RunOutWhenAQueuePairIsConnectedAndNotWhenItSends) {
  const std::string said = with_check([] {
    const Node node;
    std::vector<std::shared_ptr<ibv_qp>> all(60);
    for (auto& qp : all) qp = node.make_queue_pair();
    const ibv_gid gid = node.card().gid;
    const auto most = use_up_descriptors(42);
    std::size_t connected = 0;
    try {
      for (; connected < all.size(); ++connected) {
        connect(all[connected].get(), {all[connected ^ 1]->qp_num, gid});
      }
    } catch (const std::runtime_error&) {
      EXPECT_EQ(state_of(all[connected].get()), IBV_QPS_INIT);
    }
    ASSERT_EQ(connected, 21);

    const auto rest = use_up_descriptors();
    for (std::size_t i = 0; i < 20; ++i) must(post_receive(all[i].get(), {}));
    for (std::size_t i = 0; i < 20; ++i) must(post(all[i].get(), {}));
    for (std::size_t i = 0; i < 20; ++i) {
      EXPECT_EQ(next_completion(node.sends.get()).status, IBV_WC_SUCCESS);
    }
  });
  EXPECT_THAT(said, testing::AllOf(testing::HasSubstr("ibv_modify_qp gives EMFILE"),
                                   testing::HasSubstr(kLimitNamed)));
}

TEST(Descriptors, AreKeptForTheFirstDatagramPeerAndNamedForLaterOnes) {
  const std::string said = with_check([] {
    const Datagrams pair;
    std::vector<std::shared_ptr<ibv_qp>> others(2);
    for (auto& qp : others) connect((qp = pair.b.make_queue_pair({.type = IBV_QPT_UD})).get(), {});
    const auto all = use_up_descriptors();
    pair.b.expect(0, 48);
    Request datagram = pair.datagram(8);
    must(pair.a.run(datagram));
    EXPECT_EQ(pair.b.received().status, IBV_WC_SUCCESS);
    datagram.target = others[0]->qp_num;
    must(pair.a.run(datagram));
    datagram.target = others[1]->qp_num;
    EXPECT_EQ(pair.a.run(datagram), IBV_WC_GENERAL_ERR);
  });
  EXPECT_THAT(said, testing::HasSubstr(kLimitNamed));
}

TEST(Descriptors, AListenerWithoutAnyRejectsItsClientsAndSaysWhy) {
  const std::string said = with_check([] {
    Child clients([](const Line& server) {
      const Channel events;
      const auto port = server.hear<std::uint16_t>();
      std::vector<Id> burst(20);
      for (Id& id : burst) add_queue_pair(id = events.resolve(Address(port)));
      for (const Id& id : burst) must(rdma_connect(id.get(), nullptr));
      for (std::size_t i = 0; i < burst.size(); ++i) {
        EXPECT_EQ(events.expect(RDMA_CM_EVENT_REJECTED).status, 3);
      }
      server.say(true);
      server.hear();
      const Id id = start_connecting(events, port);
      events.expect(RDMA_CM_EVENT_ESTABLISHED);
    });
    const Channel events;
    const Id listener = events.listen();
    auto all = use_up_descriptors();
    clients.say(port_of(listener));
    clients.hear();
    all.clear();
    clients.say(true);
    const Id id = accept_next(events);
    EXPECT_TRUE(clients.succeeds());
  });
  EXPECT_THAT(said, testing::AllOf(testing::ContainsRegex("the listener on .* with EMFILE"),
                                   testing::HasSubstr(kLimitNamed),
                                   testing::Not(testing::HasSubstr("nobody listens"))));
}

// An eventfd, which is hardest to tell from the device's own, takes the number.
void replace_with_counter(int fd) {
  const verbena::UniqueFd counter(eventfd(7, EFD_NONBLOCK));
  must(dup2(counter.get(), fd) != fd);
}

eventfd_t count_in(int fd) {
  eventfd_t count = 0;
  return is_readable(fd, 0ms) && eventfd_read(fd, &count) == 0 ? count : 0;
}

TEST(Descriptors, ThatTheProgramHasReusedAreLeftAlone) {
  in_own_process({}, [] {
    std::optional<Pair> pair(std::in_place);
    const int fd = pair->a.channel->fd;
    replace_with_counter(fd);
    EXPECT_TRUE(Child([fd](const Line&) { EXPECT_EQ(count_in(fd), 7); }).succeeds());

    must(eventfd_write(fd, 5) + ibv_req_notify_cq(pair->a.sends.get(), 0));
    must(pair->a.run(pair->request(IBV_WR_RDMA_WRITE, 8)));
    pair.reset();
    EXPECT_EQ(count_in(fd), 5);
  });
}

TEST(Descriptors, ThatADaemonHasReusedSurviveItsFork) {
  in_own_process({}, [] {
    const Channel events;
    const Id listener = events.listen();
    std::vector<int> numbers;
    for (int fd = STDERR_FILENO + 1; fd < 100; ++fd) {
      int listens = 0;
      socklen_t size = sizeof listens;
      getsockopt(fd, SOL_SOCKET, SO_ACCEPTCONN, &listens, &size);
      if (listens != 0) numbers.push_back(fd);
    }
    ASSERT_FALSE(numbers.empty());
    for (const int fd : numbers) replace_with_counter(fd);
    EXPECT_TRUE(Child([&](const Line&) {
                  for (const int fd : numbers) EXPECT_EQ(count_in(fd), 7);
                }).succeeds());
  });
}

}  // namespace
}  // namespace conformance
