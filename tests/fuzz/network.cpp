#include <net/if.h>
#include <sched.h>
#include <sys/ioctl.h>
#include <sys/socket.h>
#include <unistd.h>

#include <fstream>

#include "base/unique_fd.hpp"
#include "fuzz/target.hpp"

namespace verbena::fuzz {

bool enter_own_network() {
  const uid_t user = geteuid();
  if (unshare(CLONE_NEWNET) != 0) {
    if (unshare(CLONE_NEWUSER | CLONE_NEWNET) != 0) return false;
    std::ofstream("/proc/self/uid_map") << "0 " + std::to_string(user) + " 1";
  }
  // Closed connections would otherwise use up the ports.
  std::ofstream("/proc/sys/net/ipv4/tcp_max_tw_buckets") << 0;
  ifreq loopback{.ifr_ifrn = {"lo"}, .ifr_ifru = {.ifru_flags = IFF_UP}};
  const UniqueFd control(socket(AF_INET, SOCK_DGRAM | SOCK_CLOEXEC, 0));
  return ioctl(control.get(), SIOCSIFFLAGS, &loopback) == 0;
}

}  // namespace verbena::fuzz
