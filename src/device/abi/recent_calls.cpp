// The calls that rdma-core added after release 44, up to release 65.
//
// The installed headers may or may not declare them. So their types are restated here, and labels
// give the functions their names.

#include <rdma/rdma_cma.h>

#include "device/abi/boundary.hpp"
#include "device/abi/id_calls.hpp"
#include "device/cm/address_info.hpp"
#include "device/verbs/buffer.hpp"
#include "device/verbs/device.hpp"
#include "device/verbs/memory_region.hpp"

namespace verbena::device::recent {

// ibv_mr_init_attr
struct RegionAttributes {
  enum Mask : std::uint64_t { kIova = 1, kAddress = 2, kBuffer = 32 };

  std::size_t length;
  int access;
  std::uint64_t comp_mask;
  std::uint64_t iova;
  void* address;
  int fd;
  std::uint64_t fd_offset;
  void* dma_handle;
  Buffer* buffer;
};

ibv_mr* reg_mr_ex(ibv_pd*, const RegionAttributes*) asm("ibv_reg_mr_ex");
int query_port_speed(ibv_context*, std::uint32_t, std::uint64_t*) asm("ibv_query_port_speed");
void* alloc_buf(ibv_pd*, std::size_t, Buffer**) asm("ibv_alloc_buf");
void free_buf(Buffer*) asm("ibv_free_buf");
ibv_mr* reg_buf_mr(ibv_pd*, Buffer*, void*, std::size_t, int) asm("ibv_reg_buf_mr");
int resolve_addrinfo(rdma_cm_id*, const char*, const char*,
                     const rdma_addrinfo*) asm("rdma_resolve_addrinfo");
int query_addrinfo(rdma_cm_id*, rdma_addrinfo**) asm("rdma_query_addrinfo");
int write_cm_event(rdma_cm_id*, unsigned, int, std::uint64_t) asm("rdma_write_cm_event");

namespace {

ibv_mr* register_region(ibv_pd* domain, const RegionAttributes& wish) {
  using enum RegionAttributes::Mask;
  const auto has = [&wish](std::uint64_t bits) { return (wish.comp_mask & bits) != 0; };
  objects::find<ProtectionDomain>(domain);
  require(!has(~(kIova | kAddress | kBuffer)), EOPNOTSUPP,
          "the device has neither dma-buf nor DMA handles");
  require(has(kAddress | kBuffer), EINVAL, "comp_mask lacks IBV_REG_MR_MASK_ADDR");
  if (has(kBuffer)) objects::find<Buffer>(wish.buffer)->check_range(wish.address, wish.length);
  const auto start = has(kIova) ? wish.iova : reinterpret_cast<std::uintptr_t>(wish.address);
  return MemoryRegion::create(domain, wish.address, wish.length, start, wish.access);
}

}  // namespace

ibv_mr* reg_mr_ex(ibv_pd* domain, const RegionAttributes* wish) {
  return null_on_error([=] { return register_region(domain, given(wish)); }, "ibv_reg_mr_ex");
}

int query_port_speed(ibv_context* context, std::uint32_t port, std::uint64_t* speed) {
  constexpr std::uint64_t k100Gigabit = 1000;  // The unit is 100 Mbit/s.
  return error_of(
      [=] {
        objects::find<Context>(context);
        given(speed) = Device::port_attributes(port).state == IBV_PORT_ACTIVE ? k100Gigabit : 0;
      },
      "ibv_query_port_speed");
}

void* alloc_buf(ibv_pd* domain, std::size_t size, Buffer** handle) {
  return null_on_error(
      [=] {
        objects::find<ProtectionDomain>(domain);
        Buffer*& made = given(handle);
        made = objects::add(std::make_shared<Buffer>(size), {});
        return made->memory();
      },
      "ibv_alloc_buf");
}

void free_buf(Buffer* buffer) {
  error_of([=] { objects::destroy<Buffer>(buffer); }, "ibv_free_buf");
}

ibv_mr* reg_buf_mr(ibv_pd* domain, Buffer* buffer, void* address, std::size_t length, int access) {
  const RegionAttributes wish{.length = length,
                              .access = access,
                              .comp_mask = RegionAttributes::kBuffer,
                              .address = address,
                              .buffer = buffer};
  return null_on_error([&] { return register_region(domain, wish); }, "ibv_reg_buf_mr");
}

// The name is looked up before the call returns, and outside the manager's lock.
int resolve_addrinfo(rdma_cm_id* id, const char* node, const char* service,
                     const rdma_addrinfo* hints) {
  constexpr const char* kName = "rdma_resolve_addrinfo";
  constexpr int kBySubnetAdministrator = 0x10;
  constexpr int kByDns = 0x20;
  rdma_addrinfo* found = nullptr;
  int status = 0;
  const auto look_up = [&] {
    cm::CmId::find(id);
    if (const int flags = hints != nullptr ? hints->ai_flags : 0; flags & kBySubnetAdministrator) {
      refuse((flags & kByDns) != 0 ? EINVAL : EOPNOTSUPP, "RoCE has no subnet administrator");
    }
    status = cm::find_addresses(node, service, hints, found);
  };
  if (minus_one_on_error(look_up, kName) != 0) return -1;

  cm::AddressList addresses(found);
  const auto announce = [&](cm::CmId& target) {
    target.resolved_addresses = std::move(addresses);
    target.post(std::make_unique<cm::Event>(
        status == 0 ? cm::kAddrinfoResolved : cm::kAddrinfoError, status));
  };
  return with_event(id, announce, kName);
}

int query_addrinfo(rdma_cm_id* id, rdma_addrinfo** result) {
  const auto copy = [=](const cm::CmId& found) {
    require(found.resolved_addresses != nullptr, ENOENT, "the id has resolved no name");
    rdma_addrinfo*& list = given(result);
    list = cm::copy_addresses(*found.resolved_addresses).release();
  };
  return with(id, copy, "rdma_query_addrinfo");
}

int write_cm_event(rdma_cm_id* id, unsigned type, int status, std::uint64_t argument) {
  const auto post = [=](cm::CmId& found) {
    require(type == cm::kUserEvent, EINVAL, "only RDMA_CM_EVENT_USER can be written");
    auto event = std::make_unique<cm::Event>(cm::kUserEvent, status);
    std::memcpy(&event->param, &argument, sizeof argument);
    found.post(std::move(event));
  };
  return with(id, post, "rdma_write_cm_event");
}

}  // namespace verbena::device::recent
