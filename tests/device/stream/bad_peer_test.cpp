// Peers that speak the links' framing badly.

#include <sys/syscall.h>

#include <thread>

#include <rapidcheck.h>

#include "device/ids.hpp"
#include "device/memory/grant.hpp"
#include "device/own_process.hpp"
#include "device/stream/raw_local.hpp"
#include "device/stream/raw_peer.hpp"

namespace conformance {
namespace {

TEST(BadPeer, StrangersAreDroppedAndKeepNobodyOut) {
  const Channel server_events;
  const Channel client_events;
  const Id listener = server_events.listen();
  const RawPeer idle(port_of(listener));
  const RawPeer browser(port_of(listener));
  const std::string request = "GET / HTTP/1.1\r\n\r\n";
  browser.send_bytes(request.data(), request.size());
  EXPECT_EQ(browser.read_to_end(false), Data());
  EXPECT_FALSE(is_readable(server_events.channel->fd, 0ms));

  const Id client = start_connecting(client_events, port_of(listener));
  const Id server = accept_next(server_events);
  EXPECT_NO_THROW(client_events.expect(RDMA_CM_EVENT_ESTABLISHED));
}

template <class T>
T near(T value) {
  return *rc::gen::weightedElement<T>({{8, value}, {1, value + 1}, {1, value - 1}, {1, ~value}});
}

std::uint32_t some_length() { return near(*rc::gen::element(0U, 8U, 100U, 4096U, 9000U)); }

// Mostly plausible, so that it gets past the first checks.
void send_some_frame(const RawPeer& peer, std::uint64_t address, std::uint32_t key) {
  const auto some = [](int limit) {
    return static_cast<std::uint8_t>(*rc::gen::resize(100, rc::gen::inRange(0, limit)));
  };
  const std::uint32_t length = some_length();
  const Data payload((some(2) == 0 ? length : some_length()) % 9100, 0xee);
  if (some(4) != 0) {
    const wire::Request request{static_cast<wire::Operation>(near(1 + some(5))),
                                static_cast<std::uint8_t>(some(3) == 0 ? some(32) : 1), length,
                                near(address + *rc::gen::element(0, 8, 4088)), near(key)};
    peer.send_frame(wire::Kind::kRequest, request, payload);
  } else {
    const auto kind = static_cast<wire::Kind>(some(2) == 0 ? 9 + some(2) : some(19));
    peer.send_frame(kind, std::uint8_t{0xee}, some(2) == 0 ? payload : Data());
  }
}

TEST(BadPeer, ReachesNothingOutsideItsGrant) {
  constexpr std::size_t kPage = 4096;
  int runs_that_wrote = 0;
  EXPECT_TRUE(rc::check([&] {
    const Node node({.type = *rc::gen::element(IBV_QPT_RC, IBV_QPT_UC), .buffer = 4 * kPage});
    const Data secret(node.buffer.size, 0x5a);
    node.buffer.fill(secret);
    node.buffer.fill(Data(2 * kPage), kPage);
    const auto granted =
        own(ibv_reg_mr(node.domain.get(), node.buffer.memory.get() + kPage, kPage, kAllRights),
            ibv_dereg_mr);
    connect(node.qp.get(), {77, node.card().gid});
    node.expect(2 * kPage, kPage);

    const RawPeer peer(node.qp->qp_num >> 8);
    peer.send_frame(wire::Kind::kHello,
                    wire::Hello{.target = node.qp->qp_num,
                                .source = 77,
                                .queue_pair_type = static_cast<std::uint8_t>(node.qp->qp_type)});
    for (int i = 0; i < 6; ++i) send_some_frame(peer, node.buffer.address(kPage), granted->rkey);
    const Data answers = peer.read_to_end(true);
    must(move_to(node.qp.get(), IBV_QPS_ERR));

    RC_ASSERT(std::ranges::search_n(answers, 4, 0x5a).empty());
    RC_ASSERT(node.buffer.holds(Data(kPage, 0x5a), 0));
    RC_ASSERT(node.buffer.holds(Data(kPage, 0x5a), 3 * kPage));
    runs_that_wrote += !node.buffer.holds(Data(2 * kPage), kPage);
  }));
  EXPECT_GT(runs_that_wrote, 0);
}

TEST(BadPeer, AnswersThatWereNotAskedForFailTheRequest) {
  EXPECT_TRUE(rc::check([] {
    const Channel events;
    const Id listener = events.listen();
    const RawPeer peer(port_of(listener));
    peer.send_frame(wire::Kind::kConnect, wire::Connect{.port_space = RDMA_PS_TCP,
                                                        .params = {.queue_pair = 77,
                                                                   .queue_pair_type = IBV_QPT_RC,
                                                                   .responder_resources = 1,
                                                                   .gid = {1}}});
    const Id server = accept_next(events);
    const Buffer buffer(server->pd, 8192);
    must(post(server->qp, {IBV_WR_RDMA_READ, {buffer.part(0, 100)}}));
    const std::size_t length = *rc::gen::element(1, 99, 101, 5000);
    peer.send_frame(*rc::gen::element(wire::Kind::kReadData, wire::Kind::kAtomicResult),
                    std::uint8_t{1}, Data(length - 1, 1));
    peer.send_frame(wire::Kind::kAck, wire::Ack{*rc::gen::element(1U, 2U, ~0U)});
    std::ignore = peer.read_to_end(false);
    RC_ASSERT(next_completion(server->send_cq).status != IBV_WC_SUCCESS);
    RC_ASSERT(buffer.holds(Data(8092), 100));
  }));
}

// Queue pairs that are connected by hand have a link for each direction.
TEST(BadPeer, ThatSendsButNeverAnswersIsGivenFiveSecondsMore) {
  const verbena::UniqueFd listener(socket(AF_INET, SOCK_STREAM | SOCK_CLOEXEC, 0));
  if (listener.get() < 0) FAIL() << "cannot make a socket";
  const std::uint16_t port = free_port();
  must(bind(listener.get(), Address(port).get(), sizeof(sockaddr_in)) || listen(listener.get(), 1));
  const std::uint32_t number = std::uint32_t{port} << 8;
  const Node node;
  connect(node.qp.get(), {number, node.card().gid}, {.timeout = 16});  // 1.9 s with the retries.
  const auto start = Clock::now();
  must(post(node.qp.get(), {}));

  const RawPeer peer(node.qp->qp_num >> 8);
  peer.send_frame(
      wire::Kind::kHello,
      wire::Hello{.target = node.qp->qp_num, .source = number, .queue_pair_type = IBV_QPT_RC});
  peer.send_frame(wire::Kind::kRequest,
                  wire::Request{wire::Operation::kWrite, wire::Request::kRestart, 1000,
                                node.buffer.address(), node.buffer.region->rkey});
  std::optional<ibv_wc> sent;
  for (; !sent; sent = poll_for(node.sends.get(), 0s)) {
    ASSERT_LT(Clock::now() - start, kDeadline);
    peer.send_frame(wire::Kind::kRequestData, std::uint8_t{1});
    std::this_thread::sleep_for(50ms);
  }
  EXPECT_EQ(sent->status, IBV_WC_RETRY_EXC_ERR);
  EXPECT_GE(Clock::now() - start, 5s);
}

// What a local peer is allowed to do by itself, if it makes its direct WRITEs with this system
// call.
std::uint32_t rights_of_direct_peer(std::uint32_t system_call) {
  const Node node;
  connect(node.qp.get(), {77, node.card().gid});
  const SharedFile<LinkMemory> memory;
  const SharedFile<verbena::device::SharedGrantTable> keys;
  const std::uint64_t identity = 0x1000 + system_call;
  auto& [own_end, devices_end] = memory->area.ends;
  keys->owner = own_end.identity = identity;
  own_end.identity_address = reinterpret_cast<std::uintptr_t>(&identity);
  own_end.key_file = keys.fd();
  own_end.direct_writes = 1;  // This claim must hold nothing up.
  memory->area.writes[0].system_call = system_call;

  const std::pair frame(
      wire::Header::of(wire::Kind::kHello, sizeof(wire::Hello)),
      wire::Hello{.target = node.qp->qp_num, .source = 77, .queue_pair_type = IBV_QPT_RC});
  std::ranges::copy(wire::bytes_of(frame), memory->rings[0].begin());
  own_end.written = sizeof frame;
  const verbena::UniqueFd socket =
      local_socket(static_cast<std::uint16_t>(node.qp->qp_num >> 8), ::connect);
  offer_memory(socket.get(), memory);
  for (const auto end = Clock::now() + kDeadline; devices_end.written == 0;) {
    must(Clock::now() > end, "waiting for the device's welcome");
  }
  std::ignore = Buffer(node.domain.get(), 4096);
  return devices_end.exposure & (IBV_ACCESS_REMOTE_READ | IBV_ACCESS_REMOTE_WRITE);
}

TEST(BadPeer, WhoseWritesCannotBeCancelledIsAllowedNone) {
  char byte = 0;
  const iovec same{&byte, 1};
  if (process_vm_readv(getpid(), &same, 1, &same, 1, 0) != 1) {
    GTEST_SKIP() << "the kernel forbids process_vm_readv";
  }
  EXPECT_EQ(rights_of_direct_peer(SYS_process_vm_writev),
            IBV_ACCESS_REMOTE_READ | IBV_ACCESS_REMOTE_WRITE);
  EXPECT_EQ(rights_of_direct_peer(0), IBV_ACCESS_REMOTE_READ);
  in_own_process({{"VERBENA_DIRECT_COPY", "off"}}, [] {
    EXPECT_EQ(rights_of_direct_peer(SYS_process_vm_writev) & IBV_ACCESS_REMOTE_WRITE, 0);
  });
}

}  // namespace
}  // namespace conformance
