// A process of another user, on the same host.

#include <grp.h>
#include <sched.h>

#include <fstream>

#include "device/ids.hpp"
#include "device/stream/raw_local.hpp"

namespace conformance {
namespace {

constexpr uid_t kOwner = 60001;
constexpr uid_t kStranger = 60002;
constexpr std::size_t kPageSize = 4096;

bool become(uid_t user) {
  // The change makes a process untraceable, which an ordinary one is not, and forgets the signal.
  return setgroups(0, nullptr) == 0 && setgid(user) == 0 && setuid(user) == 0 &&
         prctl(PR_SET_DUMPABLE, 1) == 0 && prctl(PR_SET_PDEATHSIG, SIGKILL) == 0;
}

bool holds_in_child(const std::function<bool()>& condition) {
  return Child([&](const Line&) { _exit(condition() ? 0 : 1); }).succeeds();
}

Child run_as(uid_t user, const std::function<void(const Line&)>& body) {
  return Child([&](const Line& line) {
    must(!become(user), "changing user");
    body(line);
  });
}

bool shares_memory() {
  std::string maps;
  std::getline(std::ifstream("/proc/self/maps"), maps, '\0');
  return maps.find("memfd:verbena0") != std::string::npos;
}

// Whether the device at the port writes anything to memory that it is offered.
bool uses_offered_memory(std::uint16_t port) {
  const SharedFile<LinkMemory> memory;
  const verbena::UniqueFd socket = local_socket(port, ::connect);
  offer_memory(socket.get(), memory);
  shutdown(socket.get(), SHUT_WR);
  must(!is_readable(socket.get()), "waiting for the device to hang up");
  Data seen(sizeof(LinkMemory));
  must(pread(memory.fd(), seen.data(), seen.size(), 0) != std::ssize(seen));
  return seen != Data(seen.size());
}

bool is_given_memory(uid_t user, std::uint16_t port) {
  Child asker = run_as(user, [&](const Line& line) { line.say(uses_offered_memory(port)); });
  return asker.hear();
}

void listen_until_told(const Line& line) {
  const Channel events;
  const Id listener = events.listen();
  line.say(port_of(listener));
  line.hear();
}

class OtherUser : public testing::Test {
  void SetUp() override {
    if (!holds_in_child([] { return become(kOwner); })) {
      GTEST_SKIP() << "this process may not change its user";
    }
  }
};

TEST_F(OtherUser, IsToldNothingThroughSharedMemory) {
  const Child owner = run_as(kOwner, listen_until_told);
  const auto port = owner.hear<std::uint16_t>();
  EXPECT_TRUE(is_given_memory(kOwner, port));
  EXPECT_FALSE(is_given_memory(kStranger, port));
}

// There, every user that is not mapped has the same number.
TEST_F(OtherUser, IsNotMistakenForOursInAUserNamespace) {
  if (!holds_in_child([] { return become(kOwner) && unshare(CLONE_NEWUSER) == 0; })) {
    GTEST_SKIP() << "the kernel allows no user namespace";
  }
  const Child owner = run_as(kOwner, [](const Line& line) {
    must(unshare(CLONE_NEWUSER));
    listen_until_told(line);
  });
  EXPECT_FALSE(is_given_memory(kStranger, owner.hear<std::uint16_t>()));
}

TEST_F(OtherUser, IsOfferedNoMemoryWhenWeConnectToIt) {
  Child stranger = run_as(kStranger, [](const Line& line) {
    setenv("VERBENA_LINK", "tcp", 1);
    const Channel events;
    const Id listener = events.listen();
    const verbena::UniqueFd lure = local_socket(port_of(listener), ::bind);
    must(listen(lure.get(), 1));
    line.say(port_of(listener));
    must(!is_readable(lure.get()), "waiting for the owner to try the local link");
    const verbena::UniqueFd caught(accept(lure.get(), nullptr, nullptr));
    char byte = 0;
    EXPECT_TRUE(caught && recv(caught.get(), &byte, 1, 0) == 0);
    const Id id = accept_next(events);
    events.expect(RDMA_CM_EVENT_ESTABLISHED);
    events.expect(RDMA_CM_EVENT_DISCONNECTED);
  });
  Child owner = run_as(kOwner, [port = stranger.hear<std::uint16_t>()](const Line&) {
    const Channel events;
    const Id id = start_connecting(events, port);
    events.expect(RDMA_CM_EVENT_ESTABLISHED);
    EXPECT_FALSE(shares_memory());
  });
  EXPECT_TRUE(owner.succeeds());
  EXPECT_TRUE(stranger.succeeds());
}

TEST_F(OtherUser, IsStillReachedByThoseWhoKnewItsListenerAsTheirOwn) {
  Child server([](const Line& line) {
    const Channel events;
    const Id listener = events.listen();
    const Node node;
    must(!become(kOwner), "changing user");
    line.say(port_of(listener));
    const Id id = accept_next(events);
    meet(node, line);
    line.hear();
    std::ignore = state_of(node.qp.get());  // Shows ThreadSanitizer that the write came before.
    EXPECT_TRUE(node.buffer.holds(pattern(node.buffer.size)));
  });
  const auto port = server.hear<std::uint16_t>();
  EXPECT_FALSE(is_given_memory(kStranger, port));
  const Channel events;
  const Id id = start_connecting(events, port);
  events.expect(RDMA_CM_EVENT_ESTABLISHED);

  const Node node;
  const Card peer = meet(node, server);
  node.buffer.fill(pattern(node.buffer.size));
  EXPECT_EQ(
      node.run(
          {IBV_WR_RDMA_WRITE, {node.buffer.part(0, node.buffer.size)}, peer.address, peer.key}),
      IBV_WC_SUCCESS);
  server.say(true);
  EXPECT_TRUE(server.succeeds());
}

// The middle one of three pages is granted. The other keys cover all three.
struct Grants {
  std::uint16_t port;
  std::uint64_t address;
  std::uint32_t key;
  std::uint32_t local_key;
  std::uint32_t other_domains_key;
};

void grant_one_page(const Line& line) {
  const Channel events;
  const Id listener = events.listen();
  const Buffer memory(listener->pd, 3 * kPageSize, IBV_ACCESS_LOCAL_WRITE);
  memory.fill(Data(memory.size, 0x5a));
  const auto granted =
      own(ibv_reg_mr(listener->pd, memory.memory.get() + kPageSize, kPageSize, kAllRights),
          ibv_dereg_mr);
  const auto domain = own(ibv_alloc_pd(listener->verbs), ibv_dealloc_pd);
  const auto foreign =
      own(ibv_reg_mr(domain.get(), memory.memory.get(), memory.size, kAllRights), ibv_dereg_mr);
  line.say(Grants{port_of(listener), memory.address(kPageSize), granted->rkey, memory.region->lkey,
                  foreign->rkey});
  while (line.hear()) {
    const Id id = accept_next(events);
    events.expect(RDMA_CM_EVENT_ESTABLISHED);
    EXPECT_FALSE(shares_memory());
    events.expect(RDMA_CM_EVENT_DISCONNECTED);
  }
  EXPECT_TRUE(memory.holds(Data(kPageSize, 0x5a)));
  EXPECT_TRUE(memory.holds(pattern(kPageSize), kPageSize));
  EXPECT_TRUE(memory.holds(Data(kPageSize, 0x5a), 2 * kPageSize));
}

TEST_F(OtherUser, ReachesOnlyWhatItWasGranted) {
  Child owner = run_as(kOwner, grant_one_page);
  const auto grants = owner.hear<Grants>();
  // A refusal ends the connection, so each access has its own.
  const auto succeeds = [&](ibv_wr_opcode opcode, std::int64_t offset, std::uint32_t key) {
    owner.say(true);
    const Channel events;
    const Id id = start_connecting(events, grants.port);
    events.expect(RDMA_CM_EVENT_ESTABLISHED);
    EXPECT_FALSE(shares_memory());
    const Buffer own_page(id->pd, kPageSize);
    own_page.fill(pattern(kPageSize));
    must(post(id->qp, {opcode, {own_page.part(0, kPageSize)}, grants.address + offset, key}));
    const ibv_wc_status status = next_completion(id->send_cq).status;
    EXPECT_TRUE(status == IBV_WC_SUCCESS || status == IBV_WC_REM_ACCESS_ERR) << status;
    const bool has_read = opcode == IBV_WR_RDMA_READ && status == IBV_WC_SUCCESS;
    EXPECT_TRUE(own_page.holds(has_read ? Data(kPageSize, 0x5a) : pattern(kPageSize)));
    return status == IBV_WC_SUCCESS;
  };
  Child stranger = run_as(kStranger, [&](const Line&) {
    for (const ibv_wr_opcode opcode : {IBV_WR_RDMA_READ, IBV_WR_RDMA_WRITE}) {
      EXPECT_TRUE(succeeds(opcode, 0, grants.key));
      for (const int offset : {-4096, -1, 1, 4096})
        EXPECT_FALSE(succeeds(opcode, offset, grants.key));
      for (const std::uint32_t key :
           {0U, grants.key ^ 1, grants.local_key, grants.other_domains_key}) {
        EXPECT_FALSE(succeeds(opcode, -1, key));
        EXPECT_FALSE(succeeds(opcode, 0, key));
      }
    }
  });
  EXPECT_TRUE(stranger.succeeds());
  owner.say(false);
  EXPECT_TRUE(owner.succeeds());
}

}  // namespace
}  // namespace conformance
