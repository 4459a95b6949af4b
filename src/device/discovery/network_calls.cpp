// Where the device and the host's IP network would get in each other's way.

#include <fcntl.h>
#include <ifaddrs.h>
#include <net/if.h>
#include <sys/socket.h>

#include <cerrno>
#include <cstring>
#include <utility>

#include <rdma/rdma_cma.h>

#include "device/abi/private_options.hpp"
#include "device/discovery/wrapping.hpp"
#include "device/os/descriptors.hpp"

#pragma weak rdma_set_option

namespace verbena::discovery {
namespace {

// The library itself, or a provider that it has loaded.
bool is_in_libfabric(const void* code) {
  Dl_info module{};
  if (dladdr(code, &module) == 0) return false;
  const char* slash = std::strrchr(module.dli_fname, '/');
  const std::string_view name = slash != nullptr ? slash + 1 : module.dli_fname;
  return name.starts_with("libfabric") || name.ends_with("-fi.so");
}

bool is_loopback(const ifaddrs& entry) { return (entry.ifa_flags & IFF_LOOPBACK) != 0; }

// The entries trade contents, because freeifaddrs needs the first to stay the first.
void move_loopback_last(ifaddrs* list) {
  ifaddrs* place = list;
  for (ifaddrs* entry = list; entry != nullptr; entry = entry->ifa_next) {
    if (is_loopback(*entry)) continue;
    std::swap(*place, *entry);
    std::swap(place->ifa_next, entry->ifa_next);
    place = place->ifa_next;
  }
}

// On an adapter, an RDMA port takes no TCP port. So if the device has the one that the program
// needs, it must give it up. Leaves EADDRINUSE in errno.
bool device_makes_way(int socket, const void* address, socklen_t size) {
  int protocol = 0;
  socklen_t protocol_size = sizeof protocol;
  const bool has_made_way =
      is_on() && rdma_set_option != nullptr &&
      getsockopt(socket, SOL_SOCKET, SO_PROTOCOL, &protocol, &protocol_size) == 0 &&
      protocol == IPPROTO_TCP && fcntl(socket, F_GETSIG) != device::kOwnershipMark &&
      rdma_set_option(nullptr, device::kPrivateLevel, device::kYieldTcpPort,
                      const_cast<void*>(address), size) == 0;
  errno = EADDRINUSE;
  return has_made_way;
}

}  // namespace

// libfabric looks for RDMA devices on every interface but loopback. That is shown to it as an
// ordinary one, and as the last, so that it still prefers any other.
VERBENA_WRAP(int, getifaddrs, (ifaddrs * *list)) {
  const int result = VERBENA_NEXT(getifaddrs)(list);
  if (result != 0 || !is_on() || !is_in_libfabric(__builtin_return_address(0))) return result;
  move_loopback_last(*list);
  for (ifaddrs* entry = *list; entry != nullptr; entry = entry->ifa_next) {
    entry->ifa_flags &= ~static_cast<unsigned>(IFF_LOOPBACK);
  }
  return 0;
}

VERBENA_WRAP(int, bind, (int socket, const sockaddr* address, socklen_t size)) {
  const int result = VERBENA_NEXT(bind)(socket, address, size);
  if (result == 0 || errno != EADDRINUSE || !device_makes_way(socket, address, size)) return result;
  return VERBENA_NEXT(bind)(socket, address, size);
}

// With SO_REUSEADDR, the clash may show only here.
VERBENA_WRAP(int, listen, (int socket, int backlog)) {
  const int result = VERBENA_NEXT(listen)(socket, backlog);
  if (result == 0 || errno != EADDRINUSE) return result;
  sockaddr_storage address{};
  socklen_t size = sizeof address;
  getsockname(socket, reinterpret_cast<sockaddr*>(&address), &size);
  return device_makes_way(socket, &address, size) ? VERBENA_NEXT(listen)(socket, backlog) : result;
}

}  // namespace verbena::discovery
