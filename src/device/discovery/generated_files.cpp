#include "device/discovery/generated_files.hpp"

#include <arpa/inet.h>
#include <ifaddrs.h>
#include <sys/mman.h>
#include <unistd.h>

#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <optional>

namespace verbena::discovery {
namespace {

in6_addr mapped(in_addr address) {
  in6_addr gid{};
  gid.s6_addr32[2] = htonl(0xffff);
  gid.s6_addr32[3] = address.s_addr;
  return gid;
}

// The device is not asked, since that would count as a use of it.
std::optional<in6_addr> chosen_gid() {
  const char* setting = std::getenv("VERBENA_ADDRESS");
  char text[INET6_ADDRSTRLEN]{};
  if (setting == nullptr || std::sscanf(setting, "%45[^%]", text) != 1) return std::nullopt;
  if (in_addr ipv4{}; inet_pton(AF_INET, text, &ipv4) == 1) return mapped(ipv4);
  if (in6_addr ipv6{}; inet_pton(AF_INET6, text, &ipv6) == 1) return ipv6;
  return std::nullopt;
}

bool has_gid(const sockaddr* address, const in6_addr& gid) {
  if (address == nullptr) return false;
  in6_addr own{};
  if (address->sa_family == AF_INET) {
    own = mapped(reinterpret_cast<const sockaddr_in*>(address)->sin_addr);
  } else if (address->sa_family == AF_INET6) {
    own = reinterpret_cast<const sockaddr_in6*>(address)->sin6_addr;
  }
  return std::memcmp(&own, &gid, sizeof gid) == 0;
}

void write_gid(int file, const in6_addr& gid) {
  for (int i = 0; i < 8; ++i) dprintf(file, "%04x%c", ntohs(gid.s6_addr16[i]), i < 7 ? ':' : '\n');
}

void write_interface(int file, const in6_addr& gid) {
  ifaddrs* list = nullptr;
  if (getifaddrs(&list) != 0) return;
  const ifaddrs* entry = list;
  while (entry != nullptr && !has_gid(entry->ifa_addr, gid)) entry = entry->ifa_next;
  dprintf(file, "%s\n", entry != nullptr ? entry->ifa_name : "lo");
  freeifaddrs(list);
}

long last_cpu() { return sysconf(_SC_NPROCESSORS_CONF) - 1; }

// In words of 32 bits, the highest first.
void write_cpu_mask(int file) {
  const long last = last_cpu();
  dprintf(file, "%x", ~0U >> (31 - last % 32));
  for (long word = 0; word < last / 32; ++word) dprintf(file, ",ffffffff");
  dprintf(file, "\n");
}

int file_with(auto write) {
  const int file = memfd_create("verbena-sysfs", MFD_CLOEXEC);
  if (file >= 0) write(file);
  return file;
}

}  // namespace

int generate_file(std::string_view shown_path) {
  if (shown_path.ends_with("/adapter/local_cpus")) return file_with(write_cpu_mask);
  if (shown_path.ends_with("/adapter/local_cpulist")) {
    return file_with([](int file) { dprintf(file, "0-%ld\n", last_cpu()); });
  }

  const auto gid = chosen_gid();
  if (!gid || !(shown_path.ends_with("/0") || shown_path.ends_with("/1"))) return -1;
  shown_path.remove_suffix(2);
  if (shown_path.ends_with("/1/gids")) return file_with([&](int file) { write_gid(file, *gid); });
  if (!shown_path.ends_with("/1/gid_attrs/ndevs")) return -1;
  return file_with([&](int file) { write_interface(file, *gid); });
}

}  // namespace verbena::discovery
