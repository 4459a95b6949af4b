// The calls of rdma-core 65, as a program that was built with its headers makes them.

#include <dlfcn.h>

#include "device/own_process.hpp"

namespace conformance {
namespace {

template <class Result, class... Arguments>
Result call(const char* name, const char* version, Arguments... arguments) {
  void* function = dlvsym(RTLD_DEFAULT, name, version);
  if (function == nullptr) throw std::runtime_error(std::string("there is no ") + name);
  return reinterpret_cast<Result (*)(Arguments...)>(function)(arguments...);
}

struct RegionAttributes {
  std::size_t length;
  int access;
  std::uint64_t comp_mask;
  std::uint64_t iova;
  void* address;
  std::array<std::uint64_t, 4> rest;
};

TEST(RecentCalls, AnAllocatedBufferCarriesData) {
  const Pair pair;
  ibv_pd* domain = pair.b.domain.get();
  void* buffer = nullptr;
  char* memory = call<char*>("ibv_alloc_buf", "IBVERBS_1.17", domain, std::size_t{5000}, &buffer);
  ASSERT_NE(memory, nullptr);
  EXPECT_EQ(reinterpret_cast<std::uintptr_t>(memory) % getpagesize(), 0);
  const auto register_part = [&](std::ptrdiff_t offset, std::size_t length) {
    return call<ibv_mr*>("ibv_reg_buf_mr", "IBVERBS_1.17", domain, buffer, memory + offset, length,
                         kAllRights);
  };
  EXPECT_EQ(error_of(register_part(8, 4993)), EINVAL);
  EXPECT_EQ(error_of(register_part(-8, 16)), EINVAL);
  auto region = own(register_part(8, 4992), ibv_dereg_mr);

  pair.a.buffer.fill(pattern(100));
  must(pair.a.run({IBV_WR_RDMA_WRITE,
                   {pair.a.buffer.part(0, 100)},
                   reinterpret_cast<std::uintptr_t>(memory + 8),
                   region->rkey}));
  EXPECT_EQ(Data(memory + 8, memory + 108), pattern(100));
  region.reset();
  call<void>("ibv_free_buf", "IBVERBS_1.17", buffer);
  EXPECT_EQ(msync(memory, 1, MS_ASYNC), -1);
}

TEST(RecentCalls, RegisterWithAttributes) {
  const Pair pair;
  RegionAttributes wish{64, kAllRights, 1 | 2, 0x1000, pair.b.buffer.memory.get()};
  const auto register_it = [&] {
    return call<ibv_mr*>("ibv_reg_mr_ex", "IBVERBS_1.15", pair.b.domain.get(), &wish);
  };
  const auto region = own(register_it(), ibv_dereg_mr);
  pair.a.buffer.fill(pattern(8));
  must(pair.a.run({IBV_WR_RDMA_WRITE, {pair.a.buffer.part(0, 8)}, 0x1008, region->rkey}));
  EXPECT_TRUE(pair.b.buffer.holds(pattern(8), 8));

  wish.comp_mask = 4;  // A dma-buf.
  EXPECT_EQ(error_of(register_it()), EOPNOTSUPP);
  wish.comp_mask = 0;
  EXPECT_EQ(error_of(register_it()), EINVAL);
}

TEST(RecentCalls, TellTheSpeedAndRefuseWhatIsLacking) {
  const auto context = open_device();
  std::uint64_t speed = 0;
  EXPECT_EQ(call<int>("ibv_query_port_speed", "IBVERBS_1.16", context.get(), 1, &speed), 0);
  EXPECT_EQ(speed, 1000);
  EXPECT_EQ(call<int>("ibv_query_port_speed", "IBVERBS_1.16", context.get(), 2, &speed), EINVAL);
  EXPECT_EQ(error_of(call<void*>("ibv_alloc_dmah", "IBVERBS_1.15", context.get(), &speed)),
            EOPNOTSUPP);
  EXPECT_EQ(call<int>("_ibv_query_comp_cntr_caps", "IBVERBS_1.18", context.get(), &speed, 8),
            EOPNOTSUPP);
}

TEST(RecentCalls, ResolveANameWithAnEvent) {
  const Channel events;
  const Id id = events.make_id();
  rdma_addrinfo* found = nullptr;
  const auto query = [&] {
    return call<int>("rdma_query_addrinfo", "RDMACM_1.4", id.get(), &found);
  };
  const auto resolve = [&](const char* node) {
    const rdma_addrinfo hints{.ai_flags = RAI_NUMERICHOST};
    must(call<int>("rdma_resolve_addrinfo", "RDMACM_1.4", id.get(), node, "7471", &hints));
    return std::string(rdma_event_str(events.next().event));
  };
  EXPECT_EQ(query(), -1);
  EXPECT_EQ(resolve("no address"), "RDMA_CM_EVENT_ADDRINFO_ERROR");
  EXPECT_EQ(resolve("127.0.0.1"), "RDMA_CM_EVENT_ADDRINFO_RESOLVED");
  for (int copy = 0; copy < 2; ++copy) {
    must(query());
    EXPECT_EQ(std::memcmp(found->ai_dst_addr, Address(7471).get(), sizeof(sockaddr_in)), 0);
    rdma_freeaddrinfo(found);
  }
}

TEST(RecentCalls, WriteAnEventOfTheProgramsOwn) {
  const Channel events;
  const Id id = events.make_id();
  const auto write = [&id](int type) {
    return call<int>("rdma_write_cm_event", "RDMACM_1.4", id.get(), type, 5, std::uint64_t{77});
  };
  EXPECT_EQ(write(RDMA_CM_EVENT_ESTABLISHED), -1);
  must(write(18));
  const Event event = events.next();
  EXPECT_STREQ(rdma_event_str(event.event), "RDMA_CM_EVENT_USER");
  EXPECT_EQ(std::pair(event.id, event.status), std::pair(id.get(), 5));
  EXPECT_EQ(reinterpret_cast<std::uintptr_t>(event.param.conn.private_data), 77);
}

// The installed library stands in for a later one: its own definitions of calls that the device has
// go the way that an unknown call would.
TEST(FutureCalls, FailInTheirOwnConventions) {
  in_own_process({}, [] {
    const Node node;
    void* real = dlopen("libibverbs.so.1", RTLD_NOW | RTLD_LOCAL);
    must(real == nullptr, "loading the real library");
    const auto alloc_pd = reinterpret_cast<decltype(&ibv_alloc_pd)>(dlsym(real, "ibv_alloc_pd"));
    const auto resize_cq = reinterpret_cast<decltype(&ibv_resize_cq)>(dlsym(real, "ibv_resize_cq"));
    EXPECT_EQ(error_of(alloc_pd(node.context.get())), EOPNOTSUPP);
    EXPECT_EQ(resize_cq(node.sends.get(), 1), EOPNOTSUPP);
  });
}

}  // namespace
}  // namespace conformance
