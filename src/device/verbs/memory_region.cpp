#include "device/verbs/memory_region.hpp"

#include <unistd.h>

#include "device/memory/key_table.hpp"
#include "device/verbs/hooks.hpp"

namespace verbena::device {
namespace {

constexpr unsigned kKnownAccess = (IBV_ACCESS_HUGETLB << 1) - 1;
constexpr unsigned kRemoteChanges = IBV_ACCESS_REMOTE_WRITE | IBV_ACCESS_REMOTE_ATOMIC;

Grant checked_grant(const ibv_pd& domain, void* pointer, std::size_t length, std::uint64_t start,
                    unsigned access) {
  access &= ~static_cast<unsigned>(IBV_ACCESS_OPTIONAL_RANGE);
  require((access & ~kKnownAccess) == 0, EINVAL, "an access flag is unknown");
  const bool writable = (access & IBV_ACCESS_LOCAL_WRITE) != 0;
  require(writable || (access & kRemoteChanges) == 0, EINVAL,
          "remote writes and atomics need IBV_ACCESS_LOCAL_WRITE too");

  const auto address = reinterpret_cast<std::uintptr_t>(pointer);
  const bool on_demand = (access & IBV_ACCESS_ON_DEMAND) != 0;
  if ((access & IBV_ACCESS_ZERO_BASED) != 0) start = 0;
  if (const bool is_implicit = on_demand && address == 0 && length == SIZE_MAX; !is_implicit) {
    require(length <= limits::kRegionSize && address + length >= address && start + length >= start,
            EINVAL, "the region is too long");
    require(
        (address ^ start) % sizeof(std::uint64_t) == 0 || (access & IBV_ACCESS_REMOTE_ATOMIC) == 0,
        EINVAL, "atomics need the address and the iova aligned alike");
  }
  require(on_demand || length == 0 || is_mapped(address, length, writable), EFAULT,
          "the memory is not mapped with these rights");
  return {start, address, length, domain.handle, access | kLocalRead};
}

}  // namespace

ibv_mr* MemoryRegion::create(ibv_pd* domain, void* address, std::size_t length, std::uint64_t start,
                             unsigned access) {
  objects::find<ProtectionDomain>(domain);
  auto region = std::make_shared<MemoryRegion>();
  region->grant_ = checked_grant(*domain, address, length, start, access);
  region->lock_pages(region->grant_);
  const std::uint32_t key = region->key_ = KeyTable::instance().reserve();
  KeyTable::instance().grant(key, region->grant_);
  region->region_ = {domain->context, domain, address, length, 0, key, key};
  return objects::add(region, {domain->context, domain});
}

void MemoryRegion::reregister(int changes, ibv_pd* domain, void* address, std::size_t length,
                              unsigned access) {
  const std::scoped_lock lock(mutex_);
  require(loans_ == 0, EBUSY, "a window is bound to the region");
  if ((changes & IBV_REREG_MR_CHANGE_PD) == 0) domain = region_.pd;
  if ((changes & IBV_REREG_MR_CHANGE_ACCESS) == 0) access = grant_.rights & ~kLocalRead;
  auto start = reinterpret_cast<std::uint64_t>(address);
  if ((changes & IBV_REREG_MR_CHANGE_TRANSLATION) == 0) {
    address = region_.addr;
    length = region_.length;
    start = grant_.start;
  }
  objects::find<ProtectionDomain>(domain);
  require(domain->context == region_.context, EINVAL, "the domain is of another context");
  const Grant grant = checked_grant(*domain, address, length, start, access);
  lock_pages(grant);
  grant_ = grant;

  objects::replace_use(c(), region_.pd, domain);
  KeyTable::instance().revoke(key_);
  KeyTable::instance().grant(key_, grant_);
  region_.pd = domain;
  region_.addr = address;
  region_.length = length;
}

std::optional<Grant> MemoryRegion::lend(const ibv_mw_bind_info& wish, std::uint32_t domain) {
  const std::scoped_lock lock(mutex_);
  const unsigned flags = wish.mw_access_flags;
  const std::uint32_t needed =
      IBV_ACCESS_MW_BIND | ((flags & kRemoteChanges) != 0 ? IBV_ACCESS_LOCAL_WRITE : 0);
  const auto address = grant_.locate(wish.addr, wish.length, {domain, needed});
  if (key_ == 0 || !address || (grant_.rights & IBV_ACCESS_ZERO_BASED) != 0) return std::nullopt;
  ++loans_;
  const std::uint64_t start = (flags & IBV_ACCESS_ZERO_BASED) != 0 ? 0 : wish.addr;
  return Grant{start, *address, wish.length, domain, flags & kRemoteRights};
}

// An adapter counts whole pages, again for each region that has them.
void MemoryRegion::lock_pages(const Grant& grant) {
  DeviceFaultHooks* faults = device_fault_hooks();
  if (faults == nullptr) return;
  const auto page = static_cast<std::uint64_t>(getpagesize());
  const std::uint64_t bytes = (grant.rights & IBV_ACCESS_ON_DEMAND) != 0
                                  ? 0
                                  : (grant.address % page + grant.length + page - 1) / page * page;
  faults->lock_memory(bytes, locked_);
  locked_ = bytes;
}

void MemoryRegion::retire() {
  const std::scoped_lock lock(mutex_);
  DeviceFaultHooks* faults = locked_ != 0 ? device_fault_hooks() : nullptr;
  if (faults != nullptr) faults->unlock_memory(std::exchange(locked_, 0));
  KeyTable::instance().release(std::exchange(key_, 0));
}

void MemoryRegion::advise(ibv_pd* domain, ibv_advise_mr_advice advice, std::uint32_t flags,
                          SgeList sges) {
  objects::find<ProtectionDomain>(domain);
  require(advice <= IBV_ADVISE_MR_ADVICE_PREFETCH_NO_FAULT, EOPNOTSUPP, "the advice is unknown");
  require((flags & ~IBV_ADVISE_MR_FLAG_FLUSH) == 0, EINVAL, "a flag is unknown");
  const bool writes = advice == IBV_ADVISE_MR_ADVICE_PREFETCH_WRITE;
  const Access paged{domain->handle, IBV_ACCESS_ON_DEMAND};
  const Access writable{domain->handle, IBV_ACCESS_LOCAL_WRITE};
  for (const ibv_sge& sge : sges) {
    KeyRefs refs;
    require(KeyTable::instance().find(sge.lkey).has_value(), ENOENT, "the key is unknown");
    require(refs.add({&sge, 1}, paged), EFAULT, "the range is not in an on-demand region");
    require(!writes || is_allowed({&sge, 1}, writable), EPERM, "the region is not writable");
    if (advice == IBV_ADVISE_MR_ADVICE_PREFETCH_NO_FAULT) continue;
    const bool is_in = fault_in(refs.pieces(), sge.length, writes);
    require(is_in || (flags & IBV_ADVISE_MR_FLAG_FLUSH) == 0, EFAULT, "the range is not mapped");
  }
}

}  // namespace verbena::device
