// A local peer that stops in a direct WRITE, after it has checked its key.

#include <sys/ptrace.h>
#include <sys/syscall.h>
#include <sys/uio.h>

#include <future>

#include "device/ids.hpp"

namespace conformance {
namespace {

using CallStop = decltype(PTRACE_SYSCALL_INFO_ENTRY);

// Runs a child's main thread up to the start or the end of its next process_vm_writev. `start` is
// called once none can be missed.
void trace_to_write(pid_t child, CallStop where, const std::function<void()>& start) {
  must(ptrace(PTRACE_SEIZE, child, 0, PTRACE_O_TRACESYSGOOD) != 0 ||
           ptrace(PTRACE_INTERRUPT, child, 0, 0) != 0 || waitpid(child, nullptr, 0) != child,
       "tracing the writer");
  start();
  bool has_begun = false;
  for (__ptrace_syscall_info call{}; !has_begun || call.op != where;) {
    must(ptrace(PTRACE_SYSCALL, child, 0, 0) != 0 || waitpid(child, nullptr, 0) != child ||
             ptrace(PTRACE_GET_SYSCALL_INFO, child, sizeof call, &call) <= 0,
         "waiting for a direct WRITE");
    has_begun = has_begun ||
                (call.op == PTRACE_SYSCALL_INFO_ENTRY && call.entry.nr == SYS_process_vm_writev);
  }
}

struct Target {
  std::uint64_t address;
  std::uint32_t key;
  std::uint32_t length;
};

// Sets its link up with a READ, makes one WRITE when it is told where, and reports the status.
void write_when_told(const Line& owner, ibv_qp* qp) {
  const Buffer source(qp->pd, 1 << 20);
  source.fill(pattern(source.size));
  must(post(qp, {IBV_WR_RDMA_READ}) != 0 || next_completion(qp->send_cq).status != IBV_WC_SUCCESS);
  owner.say(getpid());
  const auto target = owner.hear<Target>();
  must(post(qp, {IBV_WR_RDMA_WRITE, {source.part(0, target.length)}, target.address, target.key}));
  owner.say(next_completion(qp->send_cq).status);
  owner.hear();
}

void write_by_hand(const Line& owner) {
  const Node node;
  meet(node, owner);
  write_when_told(owner, node.qp.get());
}

class StoppedWriter : public testing::Test {
 protected:
  void SetUp() override {
    prctl(PR_SET_PTRACER, PR_SET_PTRACER_ANY);  // Where Yama would keep a child from its parent.
    Child probe([](const Line& parent) {
      char byte = 0;
      static char same_in_parent = 0;
      const iovec here{&byte, 1};
      const iovec there{&same_in_parent, 1};
      parent.say(process_vm_readv(getppid(), &here, 1, &there, 1, 0) == 1 &&
                 ptrace(PTRACE_TRACEME, 0, 0, 0) == 0);
    });
    if (!probe.hear()) GTEST_SKIP() << "the kernel forbids ptrace or process_vm_readv";
  }
  void TearDown() override { prctl(PR_SET_PTRACER, 0); }

  void stop(const Child& writer, const Target& target, CallStop where = PTRACE_SYSCALL_INFO_ENTRY) {
    writer_ = writer.hear<pid_t>();
    trace_to_write(writer_, where, [&] { writer.say(target); });
  }
  void release() const { must(ptrace(PTRACE_DETACH, writer_, 0, 0) != 0); }
  void signal(int number) const { must(tgkill(writer_, writer_, number)); }

  void expect_to_return(const std::function<void()>& call) const {
    auto returned = std::async(std::launch::async, call);
    if (returned.wait_for(kDeadline) != std::future_status::ready) kill(writer_, SIGKILL);
    returned.get();
    ASSERT_EQ(kill(writer_, 0) + waitpid(writer_, nullptr, WNOHANG), 0)
        << "it waited for the writer";
  }

  void expect_to_cancel(const Child& writer, const Buffer& memory,
                        const std::function<void()>& revoke) const {
    expect_to_return(revoke);
    // The writer's helper thread may have done its part of a long WRITE before.
    memory.fill(Data(memory.size));
    release();
    EXPECT_NE(writer.hear<ibv_wc_status>(), IBV_WC_SUCCESS);
    EXPECT_TRUE(memory.is_untouched());
  }

 private:
  pid_t writer_ = 0;
};

TEST_F(StoppedWriter, WritesNothingOnceItsRightsHaveEnded) {
  const std::vector<std::function<void(Node&)>> revocations{
      [](Node& node) { node.buffer.region.reset(); },
      [](Node& node) {
        must(ibv_rereg_mr(node.buffer.region.get(), IBV_REREG_MR_CHANGE_ACCESS, nullptr, nullptr, 0,
                          IBV_ACCESS_LOCAL_WRITE));
      },
      [](Node& node) {
        ibv_qp_attr read_only{.qp_access_flags = IBV_ACCESS_REMOTE_READ};
        must(ibv_modify_qp(node.qp.get(), &read_only, IBV_QP_ACCESS_FLAGS));
      },
      [](Node& node) { must(move_to(node.qp.get(), IBV_QPS_ERR)); },
      [](Node& node) { must(move_to(node.qp.get(), IBV_QPS_RESET)); },
      [](Node& node) { node.qp.reset(); }};
  for (std::size_t i = 0; i < revocations.size(); ++i) {
    for (const std::uint32_t length : {8, 1 << 20}) {
      SCOPED_TRACE("revocation " + std::to_string(i) + ", length " + std::to_string(length));
      const Child writer(write_by_hand);
      Node node({.buffer = length});
      meet(node, writer);
      stop(writer, {node.buffer.address(), node.buffer.region->rkey, length});
      expect_to_cancel(writer, node.buffer, [&] { revocations[i](node); });
    }
  }
}

TEST_F(StoppedWriter, WritesNothingThroughAWindowThatWasInvalidated) {
  const Child writer(write_by_hand);
  const Node node;
  meet(node, writer);
  const Buffer memory(node.domain.get(), 4096, IBV_ACCESS_LOCAL_WRITE | IBV_ACCESS_MW_BIND);
  const auto window = own(ibv_alloc_mw(node.domain.get(), IBV_MW_TYPE_2), ibv_dealloc_mw);
  const std::uint32_t key = ibv_inc_rkey(window->rkey);
  ibv_send_wr bind{.opcode = IBV_WR_BIND_MW};
  bind.bind_mw = {window.get(),
                  key,
                  {memory.region.get(), memory.address(64), 64,
                   IBV_ACCESS_REMOTE_WRITE | IBV_ACCESS_ZERO_BASED}};
  ibv_send_wr* refused = nullptr;
  must(ibv_post_send(node.qp.get(), &bind, &refused));
  stop(writer, {56, key, 8});
  expect_to_cancel(writer, memory,
                   [&] { must(node.run({.opcode = IBV_WR_LOCAL_INV, .immediate = key})); });
}

TEST_F(StoppedWriter, HoldsUpNeitherADisconnectNorTheManager) {
  const Child writer([](const Line& owner) {
    const Channel events;
    const Id id = start_connecting(events, owner.hear<std::uint16_t>());
    events.expect(RDMA_CM_EVENT_ESTABLISHED);
    write_when_told(owner, id->qp);
  });
  const Channel events;
  const Id listener = events.listen();
  writer.say(port_of(listener));
  const Id id = accept_next(events);
  const Buffer memory(id->pd, 4096);
  stop(writer, {memory.address(), memory.region->rkey, 8});
  expect_to_cancel(writer, memory, [&] {
    must(rdma_disconnect(id.get()));
    std::ignore = Connection();
  });
}

TEST_F(StoppedWriter, FinishesItsWriteWhenAnotherRegionGoes) {
  const Child writer(write_by_hand);
  const Node node;
  meet(node, writer);
  // The first lies elsewhere, and the second over the same bytes.
  Buffer apart(node.domain.get(), 4096);
  auto overlapping =
      own(ibv_reg_mr(node.domain.get(), node.buffer.memory.get(), 8, kAllRights), ibv_dereg_mr);
  stop(writer, {node.buffer.address(), node.buffer.region->rkey, 100});
  expect_to_return([&] {
    apart.region.reset();
    overlapping.reset();
  });
  release();
  EXPECT_EQ(writer.hear<ibv_wc_status>(), IBV_WC_SUCCESS);
  std::ignore = state_of(node.qp.get());  // Shows ThreadSanitizer that the write came before.
  EXPECT_TRUE(node.buffer.holds(pattern(100)));
}

TEST_F(StoppedWriter, HoldsUpNothingFromAStopOrASignalHandlerAfterItsCall) {
  for (const int number : {SIGSTOP, SIGUSR1}) {
    const Child writer([](const Line& owner) {
      std::signal(SIGUSR1, [](int) { pause(); });
      write_by_hand(owner);
    });
    Node node;
    meet(node, writer);
    stop(writer, {node.buffer.address(), node.buffer.region->rkey, 8}, PTRACE_SYSCALL_INFO_EXIT);
    signal(number);
    release();
    expect_to_return([&] { node.buffer.region.reset(); });
    EXPECT_TRUE(node.buffer.holds(pattern(8)));
  }
}

}  // namespace
}  // namespace conformance
