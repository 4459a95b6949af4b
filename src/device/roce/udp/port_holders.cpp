#include "device/roce/udp/port_holders.hpp"

#include <unistd.h>

#include <cstdio>
#include <memory>
#include <vector>

#include "base/concat.hpp"
#include "device/os/descriptors.hpp"
#include "device/os/errors.hpp"
#include "device/roce/protocol/wire.hpp"

namespace verbena::device::roce {
namespace {

struct Holder {
  SocketAddress address;
  uid_t user;
};

void add_holders(const char* table, std::vector<Holder>& holders) {
  const std::unique_ptr<std::FILE, int (*)(std::FILE*)> file(std::fopen(table, "re"), std::fclose);
  if (!file && is_descriptor_shortage(errno)) refuse(errno, "cannot list the UDP sockets");
  std::array<char, 512> line;
  while (file && std::fgets(line.data(), line.size(), file.get()) != nullptr) {
    std::array<char, 33> digits{};
    unsigned port = 0;
    uid_t user = 0;
    if (std::sscanf(line.data(), "%*s %32[0-9A-F]:%x %*s %*s %*s %*s %*s %u", digits.data(), &port,
                    &user) != 3 ||
        port != kUdpPort) {
      continue;
    }
    // Each word is printed as the number that it is in memory.
    in6_addr ip{};
    std::uint32_t* words = ip.s6_addr32;
    if (std::sscanf(digits.data(), "%8x%8x%8x%8x", words, words + 1, words + 2, words + 3) == 1) {
      words[3] = std::exchange(words[0], 0);
      words[2] = htonl(0xffff);
    }
    holders.push_back({SocketAddress::from_ipv6(ip), user});
  }
}

// The calling thread's, which may have a network namespace of its own.
std::vector<Holder> holders_for(const SocketAddress& address) {
  std::vector<Holder> holders;
  add_holders(
      address.family() == AF_INET ? "/proc/thread-self/net/udp" : "/proc/thread-self/net/udp6",
      holders);
  return holders;
}

}  // namespace

bool is_bound_by_this_user(const SocketAddress& address) {
  const std::vector<Holder> holders = holders_for(address);
  const bool has_soft_roce = access("/sys/module/rdma_rxe", F_OK) == 0;
  return std::ranges::any_of(holders, [&](const Holder& holder) {
    const bool is_kernel = has_soft_roce && holder.user == 0 && address.is_any();
    return holder.user == geteuid() && to_gid(holder.address) == to_gid(address) && !is_kernel;
  });
}

std::string describe_holder(const SocketAddress& address) {
  constexpr std::string_view kElsewhere = "use another address, or a network namespace of your own";
  for (const Holder& holder : holders_for(address)) {
    if (!holder.address.is_any() && !address.is_any() &&
        to_gid(holder.address) != to_gid(address)) {
      continue;
    }
    if (holder.user == 0 && holder.address.is_any() && access("/sys/module/rdma_rxe", F_OK) == 0) {
      return "the kernel's Soft-RoCE has it on every address; use that device, run `rmmod "
             "rdma_rxe`, or use a network namespace of your own";
    }
    if (holder.user != geteuid()) {
      return concat("user ", holder.user, " has it on ", holder.address.ip_text(),
                    "; run as that user, ", kElsewhere);
    }
  }
  return concat("another program has it, which `ss -uap sport ", kUdpPort, "` names; end that, ",
                kElsewhere);
}

}  // namespace verbena::device::roce
