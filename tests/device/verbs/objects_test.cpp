// Queries, limits, and the life of objects.

#include <fcntl.h>

#include <set>

#include "device/support.hpp"

namespace conformance {
namespace {

TEST(Device, IsOneActiveRocePortWithIpv4AtIndexOne) {
  const auto context = open_device();
  ibv_port_attr port{};
  ASSERT_EQ(ibv_query_port(context.get(), 1, &port), 0);
  EXPECT_EQ(port.state, IBV_PORT_ACTIVE);
  EXPECT_EQ(port.link_layer, IBV_LINK_LAYER_ETHERNET);
  EXPECT_EQ(ibv_query_port(context.get(), 2, &port), EINVAL);

  ibv_gid_entry entry{};
  ASSERT_EQ(ibv_query_gid_ex(context.get(), 1, 1, &entry, 0), 0);
  EXPECT_EQ(entry.gid_type, IBV_GID_TYPE_ROCE_V2);
  EXPECT_EQ(entry.gid.raw[10] & entry.gid.raw[11], 0xff);
  EXPECT_NE(entry.ndev_ifindex, 0);
  EXPECT_EQ(ibv_query_gid(context.get(), 1, 1 << 20, &entry.gid), -1);
}

TEST(Device, EnforcesTheLimitsThatItReports) {
  const Node node;
  ibv_device_attr limits{};
  must(ibv_query_device(node.context.get(), &limits));
  const auto queue_error = [&](int size) {
    return error_of(ibv_create_cq(node.context.get(), size, nullptr, nullptr, 0));
  };
  EXPECT_EQ(queue_error(limits.max_cqe + 1), EINVAL);
  EXPECT_EQ(queue_error(0), EINVAL);

  for (const auto& [field, limit] : {std::pair(&ibv_qp_cap::max_send_wr, limits.max_qp_wr),
                                     std::pair(&ibv_qp_cap::max_recv_wr, limits.max_qp_wr),
                                     std::pair(&ibv_qp_cap::max_send_sge, limits.max_sge),
                                     std::pair(&ibv_qp_cap::max_recv_sge, limits.max_sge)}) {
    ibv_qp_init_attr wish = node.wish_for({});
    wish.cap.*field = limit + 1;
    EXPECT_EQ(error_of(ibv_create_qp(node.domain.get(), &wish)), EINVAL);
  }
  ibv_srq_init_attr wish{.attr = {static_cast<std::uint32_t>(limits.max_srq_wr) + 1, 1}};
  EXPECT_EQ(error_of(ibv_create_srq(node.domain.get(), &wish)), EINVAL);
}

TEST(Device, RunsOutOfDomainsAtItsLimit) {
  const auto context = open_device();
  ibv_device_attr limits{};
  must(ibv_query_device(context.get(), &limits));
  int made = 0;
  while (made <= limits.max_pd && ibv_alloc_pd(context.get()) != nullptr) ++made;
  EXPECT_EQ(errno, ENOMEM);
  EXPECT_LE(made, limits.max_pd);
  EXPECT_GE(made, limits.max_pd - 1);  // The connection manager may have one.
}

TEST(Device, GrantsInlineSpaceUnasked) {
  const Node node;
  ibv_qp_init_attr wish = node.wish_for({});
  wish.cap.max_inline_data = 0;
  own(ibv_create_qp(node.domain.get(), &wish), ibv_destroy_qp);
  EXPECT_GE(wish.cap.max_inline_data, 64);
}

TEST(Device, DescriptorsCloseOnExec) {
  const Node node;
  for (const int fd : {node.context->async_fd, node.channel->fd}) {
    EXPECT_NE(fcntl(fd, F_GETFD) & FD_CLOEXEC, 0);
  }
}

TEST(Objects, InUseCannotBeDestroyed) {
  const Node node({.has_shared_queue = true});
  EXPECT_EQ(ibv_dealloc_pd(node.domain.get()), EBUSY);
  EXPECT_EQ(ibv_destroy_cq(node.sends.get()), EBUSY);
  EXPECT_EQ(ibv_destroy_srq(node.shared_queue.get()), EBUSY);
  EXPECT_EQ(ibv_destroy_comp_channel(node.channel.get()), EBUSY);
}

TEST(Objects, WithAWrongHandleAreRefused) {
  const Node node;
  const std::uint32_t handle = std::exchange(node.domain->handle, 0xdeadbeef);
  EXPECT_NE(error_of(ibv_reg_mr(node.domain.get(), node.buffer.memory.get(), 64, 0)), 0);
  EXPECT_EQ(ibv_dealloc_pd(node.domain.get()), ENOENT);
  node.domain->handle = handle;
}

TEST(Objects, NullStaleOrForeignAreRefused) {
  const Node node;
  const Node other;
  ibv_pd* stale = ibv_alloc_pd(node.context.get());
  must(ibv_dealloc_pd(stale));
  EXPECT_EQ(ibv_dealloc_pd(stale), EINVAL);
  EXPECT_EQ(ibv_destroy_qp(nullptr), EINVAL);
  EXPECT_EQ(ibv_destroy_cq(reinterpret_cast<ibv_cq*>(node.domain.get())), EINVAL);
  ibv_qp_init_attr wish = other.wish_for({});
  EXPECT_EQ(error_of(ibv_create_qp(node.domain.get(), &wish)), EINVAL);
}

TEST(Regions, NeedMappedMemoryAndSoundRights) {
  // No queue pair, since the threads that start with one could map something into the hole.
  const auto context = open_device();
  const auto owned_domain = own(ibv_alloc_pd(context.get()), ibv_dealloc_pd);
  constexpr std::size_t kSize = 64 << 10;
  auto* memory = static_cast<char*>(
      mmap(nullptr, 3 * kSize, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0));
  mprotect(memory + kSize, kSize, PROT_READ);
  ibv_pd* domain = owned_domain.get();
  EXPECT_EQ(error_of(ibv_reg_mr(domain, memory, kSize, IBV_ACCESS_REMOTE_WRITE)), EINVAL);
  EXPECT_EQ(error_of(ibv_reg_mr(domain, memory, 2 * kSize, IBV_ACCESS_LOCAL_WRITE)), EFAULT);
  munmap(memory + 2 * kSize, kSize);
  EXPECT_EQ(error_of(ibv_reg_mr(domain, memory, 3 * kSize, 0)), EFAULT);
  EXPECT_NO_THROW(own(ibv_reg_mr(domain, memory, 2 * kSize, IBV_ACCESS_REMOTE_READ), ibv_dereg_mr));
  munmap(memory, 2 * kSize);
}

TEST(Regions, HaveKeysThatCannotBeGuessed) {
  const Pair pair;
  std::vector<std::shared_ptr<ibv_mr>> regions;
  std::set<std::uint32_t> leading_bytes;
  for (int i = 0; i < 3000; ++i) {
    regions.push_back(own(
        ibv_reg_mr(pair.b.domain.get(), pair.b.buffer.memory.get(), 64, kAllRights), ibv_dereg_mr));
    leading_bytes.insert(regions.back()->rkey >> 24);
  }
  EXPECT_GT(leading_bytes.size(), 200);
  for (std::size_t i = 0; i < regions.size(); i += 97) {
    Request write = pair.request(IBV_WR_RDMA_WRITE, 64);
    write.key = regions[i]->rkey;
    ASSERT_EQ(pair.a.run(write), IBV_WC_SUCCESS);
  }
}

TEST(Regions, AreAddressedByTheirIova) {
  const Pair pair;
  const std::uint64_t iova = 1ULL << 40;
  const auto region =
      own(ibv_reg_mr_iova(pair.b.domain.get(), pair.b.buffer.memory.get(), 4096, iova, kAllRights),
          ibv_dereg_mr);
  pair.a.buffer.fill(pattern(100));
  EXPECT_EQ(pair.a.run({IBV_WR_RDMA_WRITE, {pair.a.buffer.part(0, 100)}, iova + 8, region->rkey}),
            IBV_WC_SUCCESS);
  EXPECT_TRUE(pair.b.buffer.holds(pattern(100), 8));
}

TEST(Regions, CanBeRegisteredAgain) {
  const Pair pair;
  ibv_mr* region = pair.b.buffer.region.get();
  ASSERT_EQ(ibv_rereg_mr(region, IBV_REREG_MR_CHANGE_TRANSLATION, nullptr,
                         pair.b.buffer.memory.get() + 4096, 4096, 0),
            0);
  EXPECT_EQ(region->length, 4096);
  Request request{
      IBV_WR_RDMA_WRITE, {pair.a.buffer.part(0, 8)}, pair.b.buffer.address(4096), region->rkey};
  EXPECT_EQ(pair.a.run(request), IBV_WC_SUCCESS);
  ASSERT_EQ(
      ibv_rereg_mr(region, IBV_REREG_MR_CHANGE_ACCESS, nullptr, nullptr, 0, IBV_ACCESS_REMOTE_READ),
      0);
  request.key = region->rkey;
  EXPECT_EQ(pair.a.run(request), IBV_WC_REM_ACCESS_ERR);
}

TEST(Regions, CanBeRegisteredAgainOnlyWithSoundInputAndRights) {
  const Node node;
  const auto change = [&node](int what, void* address, std::size_t length, int rights) {
    return ibv_rereg_mr(node.buffer.region.get(), what, nullptr, address, length, rights);
  };
  EXPECT_EQ(change(IBV_REREG_MR_CHANGE_TRANSLATION, nullptr, 0, 0), IBV_REREG_MR_ERR_INPUT);
  EXPECT_EQ(change(IBV_REREG_MR_CHANGE_ACCESS, nullptr, 0, IBV_ACCESS_REMOTE_WRITE),
            IBV_REREG_MR_ERR_CMD);
  EXPECT_EQ(change(IBV_REREG_MR_CHANGE_TRANSLATION, reinterpret_cast<void*>(4096), 8, 0),
            IBV_REREG_MR_ERR_CMD);
}

TEST(Regions, OnDemandFollowTheMapping) {
  const Pair pair;
  const Buffer paged(pair.b.domain.get(), 64 << 10, kAllRights | IBV_ACCESS_ON_DEMAND);
  ibv_sge all = paged.part(0, paged.size);
  const auto advise = [&](ibv_sge& part) {
    return ibv_advise_mr(pair.b.domain.get(), IBV_ADVISE_MR_ADVICE_PREFETCH_WRITE,
                         IBV_ADVISE_MR_FLAG_FLUSH, &part, 1);
  };
  EXPECT_EQ(advise(all), 0);
  unsigned char is_resident = 0;
  mincore(paged.memory.get(), 1, &is_resident);
  EXPECT_EQ(is_resident & 1, 1);
  ++all.length;
  EXPECT_EQ(advise(all), EFAULT);

  madvise(paged.memory.get(), paged.size, MADV_DONTNEED);
  pair.a.buffer.fill(pattern(64));
  const Request write{
      IBV_WR_RDMA_WRITE, {pair.a.buffer.part(0, 64)}, paged.address(), paged.region->rkey};
  EXPECT_EQ(pair.a.run(write), IBV_WC_SUCCESS);
  EXPECT_TRUE(paged.holds(pattern(64)));
}

TEST(States, TransitionsTakeExactlyTheirAttributes) {
  const Node node;
  ibv_qp* qp = node.qp.get();
  ibv_qp_attr init{.qp_state = IBV_QPS_INIT, .port_num = 1};
  constexpr int kMask = IBV_QP_STATE | IBV_QP_PKEY_INDEX | IBV_QP_PORT | IBV_QP_ACCESS_FLAGS;
  EXPECT_EQ(move_to(qp, IBV_QPS_RTS), EINVAL);
  EXPECT_EQ(ibv_modify_qp(qp, &init, kMask & ~IBV_QP_PORT), EINVAL);
  EXPECT_EQ(ibv_modify_qp(qp, &init, kMask | IBV_QP_QKEY), EINVAL);
  init.port_num = 2;
  EXPECT_EQ(ibv_modify_qp(qp, &init, kMask), EINVAL);
  EXPECT_EQ(state_of(qp), IBV_QPS_RESET);
}

TEST(States, AreReportedWithTheirAttributes) {
  const Pair pair({}, {.timeout = 15, .rnr_retry = 3});
  ibv_qp_attr attributes{};
  ibv_qp_init_attr setup{};
  must(ibv_query_qp(pair.a.qp.get(), &attributes, IBV_QP_STATE | IBV_QP_DEST_QPN, &setup));
  EXPECT_EQ(attributes.qp_state, IBV_QPS_RTS);
  EXPECT_EQ(attributes.dest_qp_num, pair.b.qp->qp_num);
  EXPECT_EQ(attributes.timeout, 15);
  EXPECT_EQ(attributes.rnr_retry, 3);
  EXPECT_EQ(setup.send_cq, pair.a.sends.get());
}

TEST(States, RefusePostsThatComeTooEarly) {
  const Node node;
  EXPECT_EQ(post_receive(node.qp.get(), {node.buffer.part(0, 8)}), EINVAL);
  connect(node.qp.get(), node.card(), {}, IBV_QPS_RTR);
  EXPECT_EQ(post_receive(node.qp.get(), {node.buffer.part(0, 8)}), 0);
  EXPECT_EQ(post(node.qp.get(), {}), EINVAL);
}

TEST(States, ErrorFlushesBothQueuesInOrder) {
  const Pair pair;
  pair.a.expect(0, 8, 1);
  must(post(pair.a.qp.get(), {.flags = 0, .id = 3}));  // It waits: the peer has no receive.
  must(move_to(pair.a.qp.get(), IBV_QPS_ERR));
  pair.a.expect(0, 8, 2);
  must(post(pair.a.qp.get(), {.flags = 0, .id = 4}));
  for (const std::uint64_t id : {1, 2, 3, 4}) {
    const ibv_wc flushed = next_completion((id < 3 ? pair.a.receives : pair.a.sends).get());
    EXPECT_EQ(flushed.wr_id, id);
    EXPECT_EQ(flushed.status, IBV_WC_WR_FLUSH_ERR);
    EXPECT_EQ(flushed.qp_num, pair.a.qp->qp_num);
  }
}

TEST(States, ResetAllowsANewConnection) {
  const Pair pair;
  const Node third;
  EXPECT_EQ(pair.a.run(pair.request(IBV_WR_RDMA_WRITE, 8)), IBV_WC_SUCCESS);
  pair.a.expect(0, 8, 1);
  must(move_to(pair.a.qp.get(), IBV_QPS_RESET));
  connect(pair.a.qp.get(), third.card());
  connect(third.qp.get(), pair.a.card());
  pair.a.expect(0, 8, 2);
  EXPECT_EQ(third.run({}), IBV_WC_SUCCESS);
  EXPECT_EQ(pair.a.received().wr_id, 2);
}

TEST(States, DrainingFinishesWhatWasBegunAndHoldsTheRest) {
  const Pair pair;
  ibv_qp* qp = pair.a.qp.get();
  must(post(qp, {.id = 1}));
  ibv_qp_attr drain{.qp_state = IBV_QPS_SQD, .en_sqd_async_notify = 1};
  must(ibv_modify_qp(qp, &drain, IBV_QP_STATE | IBV_QP_EN_SQD_ASYNC_NOTIFY));
  must(post(qp, {.id = 2}));
  EXPECT_FALSE(is_readable(pair.a.context->async_fd, kQuiet));
  pair.b.expect(0, 8);
  pair.b.expect(0, 8);
  EXPECT_EQ(next_completion(pair.a.sends.get()).wr_id, 1);
  EXPECT_EQ(next_event(pair.a.context.get()).event_type, IBV_EVENT_SQ_DRAINED);
  EXPECT_FALSE(poll_for(pair.a.sends.get(), kQuiet));
  must(move_to(qp, IBV_QPS_RTS));
  EXPECT_EQ(next_completion(pair.a.sends.get()).wr_id, 2);
}

TEST(States, ARequestWaitsForAPeerThatIsNotReadyYet) {
  const Node a;
  const Node b;
  connect(a.qp.get(), b.card(), {.timeout = 16});
  connect(b.qp.get(), a.card(), {}, IBV_QPS_INIT);
  b.expect(0, 8);
  must(post(a.qp.get(), {}));
  EXPECT_FALSE(poll_for(a.sends.get(), kQuiet));
  connect(b.qp.get(), a.card(), {}, IBV_QPS_RTR);
  EXPECT_EQ(next_completion(a.sends.get()).status, IBV_WC_SUCCESS);
  EXPECT_EQ(b.received().status, IBV_WC_SUCCESS);
}

}  // namespace
}  // namespace conformance
