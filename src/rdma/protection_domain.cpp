#include "rdma/protection_domain.hpp"

#include <sys/mman.h>
#include <sys/resource.h>
#include <unistd.h>

#include <algorithm>
#include <system_error>

#include <fmt/format.h>

#include "base/try.hpp"

namespace verbena::rdma {
namespace {

// The connection manager carries read depths in one byte, in which 255 means "the most".
std::uint8_t read_depth(int reported) {
  return static_cast<std::uint8_t>(std::clamp(reported, 1, 128));
}

const char* transport_of(const ibv_device& device, const ibv_port_attr& port) {
  if (device.transport_type == IBV_TRANSPORT_IWARP) return "iwarp";
  return port.link_layer == IBV_LINK_LAYER_ETHERNET ? "roce" : "infiniband";
}

Expected<DeviceInfo> describe(const Library& library, const rdma_cm_id& id) {
  ibv_device_attr device{};
  ibv_port_attr port{};
  if (const int error = library.query_device(id.verbs, &device)) {
    return cannot("query the RDMA device", error);
  }
  if (const int error = library.query_port(id.verbs, id.port_num, &port)) {
    return cannot("query the RDMA port", error);
  }
  return DeviceInfo{
      .name = library.get_device_name(id.verbs->device),
      .transport = transport_of(*id.verbs->device, port),
      .max_message = port.max_msg_sz,
      .max_queue_depth = static_cast<std::uint32_t>(std::min(device.max_qp_wr, device.max_cqe)),
      .max_reads_issued = read_depth(device.max_qp_init_rd_atom),
      .max_reads_served = read_depth(device.max_qp_rd_atom),
      .pins = !library.is_soft};
}

std::uint64_t locked_memory_limit() {
  rlimit limit{RLIM_INFINITY, RLIM_INFINITY};
  getrlimit(RLIMIT_MEMLOCK, &limit);
  return limit.rlim_cur;
}

std::uint64_t size_of_pages_under(std::span<const std::byte> memory) {
  const auto page = static_cast<std::uint64_t>(getpagesize());
  return (reinterpret_cast<std::uintptr_t>(memory.data()) % page + memory.size() + page - 1) /
         page * page;
}

}  // namespace

Expected<std::shared_ptr<ProtectionDomain>> ProtectionDomain::open(const Library& library,
                                                                   const rdma_cm_id& id) {
  DeviceInfo device = VERBENA_TRY(describe(library, id));
  auto domain = VERBENA_TRY(
      own(library.alloc_pd(id.verbs), library.dealloc_pd, "allocate a protection domain"));
  return std::make_shared<ProtectionDomain>(library, std::move(domain), std::move(device));
}

Expected<Registration> ProtectionDomain::register_memory(std::span<std::byte> memory,
                                                         Access access) const {
  int flags = IBV_ACCESS_REMOTE_READ;
  if (access == Access::kLocal) {
    // On iWARP the answer to a READ arrives as a remote write.
    flags = IBV_ACCESS_LOCAL_WRITE | (device_.transport == "iwarp" ? IBV_ACCESS_REMOTE_WRITE : 0);
  } else if (access == Access::kRemoteWrite) {
    flags = IBV_ACCESS_LOCAL_WRITE | IBV_ACCESS_REMOTE_WRITE;
  }
  auto pins = device_.pins ? std::make_shared<OwnPins>(size_of_pages_under(memory)) : nullptr;
  if (ibv_mr* registration = (library_.reg_mr)(get(), memory.data(), memory.size(), flags)) {
    return Registration(registration, {library_.dereg_mr, std::move(pins)});
  }
  const int error = errno;
  return fail(error == EFAULT ? ErrorCode::kUnsupported : ErrorCode::kSystem,
              fmt::format("cannot register {} bytes with {}: {}", memory.size(), device_.name,
                          registration_error_text(error)));
}

// ENOMEM stands for the locked-memory limit too.
std::string ProtectionDomain::registration_error_text(int error) const {
  const std::uint64_t limit = locked_memory_limit();
  const bool is_other_limit = has_memory_limit() && (!device_.pins || limit == RLIM_INFINITY);
  if ((error != ENOMEM && error != EPERM) || is_other_limit) return error_text(error);
  return fmt::format("{}; raise the locked-memory limit (RLIMIT_MEMLOCK, ulimit -l){}",
                     std::generic_category().message(error),
                     limit == RLIM_INFINITY ? "" : fmt::format(", which is {} KiB", limit >> 10));
}

// Privilege lifts the limit, and some devices pin nothing. One that pins would allocate the trial's
// pages, so it is given inaccessible ones: Linux holds their number to the limit before it finds
// out.
std::optional<std::uint64_t> ProtectionDomain::enforced_limit_below(std::uint64_t wanted) const {
  const std::uint64_t limit = locked_memory_limit();
  if (limit >= wanted) return std::nullopt;
  const Expected<Pages> trial = Pages::create(limit + getpagesize());
  if (!trial) return std::nullopt;
  if (device_.pins) mprotect(trial->bytes().data(), trial->bytes().size(), PROT_NONE);
  const Expected<Registration> registered = register_memory(trial->bytes(), Access::kRemoteRead);
  if (registered || registered.error().code == ErrorCode::kUnsupported) return std::nullopt;
  return limit;
}

// The usual limit is spoken for, and of a higher one the application needs its share.
std::uint64_t ProtectionDomain::room_to_grow() const {
  constexpr std::uint64_t kUsualLimit = 8 << 20;
  constexpr std::uint64_t kAmpleLimit = 256 << 20;
  const std::uint64_t limit = enforced_limit_below(kAmpleLimit).value_or(kAmpleLimit);
  return (std::max(limit, kUsualLimit) - kUsualLimit) / 8;
}

Expected<> ProtectionDomain::check_pin_all(std::uint64_t size) const {
  const std::optional<std::uint64_t> limit = enforced_limit_below(size);
  if (!limit) return {};
  return fail(ErrorCode::kSystem,
              fmt::format("cannot pin all {} KiB: the locked-memory limit (RLIMIT_MEMLOCK, ulimit "
                          "-l) is {} KiB; raise it, or leave out `pin_all`",
                          (size + 1023) >> 10, *limit >> 10));
}

Expected<Pages> Pages::create(std::size_t size, std::size_t huge_page) {
  void* mapped = mmap(nullptr, size + huge_page, PROT_READ | PROT_WRITE,
                      MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
  if (mapped == MAP_FAILED) return cannot(fmt::format("map {} bytes of memory", size));
  auto* memory = static_cast<std::byte*>(mapped);
  if (huge_page != 0) {
    const std::size_t before = -reinterpret_cast<std::uintptr_t>(mapped) % huge_page;
    if (before != 0) munmap(mapped, before);
    memory += before;
    // Past the last page, which `size` may not fill.
    const std::size_t slack = -size % static_cast<std::size_t>(getpagesize());
    munmap(memory + size + slack, huge_page - before);
    madvise(memory, size, MADV_HUGEPAGE);
  }
  // After a fork, copy-on-write would part this process from the pages that an adapter holds.
  madvise(memory, size, MADV_DONTFORK);
  return Pages(memory, size);
}

void Pages::Unmap::operator()(std::byte* memory) const noexcept { munmap(memory, size); }

Expected<Buffer> Buffer::create(const ProtectionDomain& domain, std::size_t size, Access access,
                                std::size_t huge_page) {
  Pages pages = VERBENA_TRY(Pages::create(size, huge_page));
  auto registration = VERBENA_TRY(domain.register_memory(pages.bytes(), access));
  return Buffer(std::move(pages), std::move(registration));
}

}  // namespace verbena::rdma
