// delay-line ROUND_TRIP_MS NEAR FAR: runs two shell commands in network namespaces of their own, at
// 10.9.0.1 and 10.9.0.2, and delays the packets between them. It exits when both have, with 1 if
// either failed. It needs root, or a user namespace.

#include <fcntl.h>
#include <linux/if_tun.h>
#include <net/if.h>
#include <poll.h>
#include <sched.h>
#include <sys/ioctl.h>
#include <sys/prctl.h>
#include <sys/wait.h>

#include <array>
#include <chrono>
#include <csignal>
#include <deque>
#include <iostream>
#include <string>

#include "base/system_error.hpp"
#include "base/unique_fd.hpp"

namespace verbena::bench {
namespace {

using Clock = std::chrono::steady_clock;

constexpr int kMtu = 9000;
constexpr int kPacketsPerTurn = 64;

void require(bool holds, const char* action) {
  if (!holds) throw std::runtime_error(std::string("cannot ") + action + ": " + error_text());
}

pid_t start(const auto& work) {
  const pid_t child = fork();
  require(child >= 0, "fork");
  if (child != 0) return child;
  prctl(PR_SET_PDEATHSIG, SIGKILL);
  work();
  _exit(1);
}

pid_t start_shell(const std::string& command) {
  return start([&] { execl("/bin/sh", "sh", "-ec", command.c_str(), nullptr); });
}

bool succeeds(pid_t child) {
  int status = 1;
  waitpid(child, &status, 0);
  return status == 0;
}

struct Host {
  // This process moves to the new namespace.
  explicit Host(int number) {
    require(unshare(CLONE_NEWNET) == 0, "make a network namespace");
    network.reset(open("/proc/self/ns/net", O_RDONLY | O_CLOEXEC));
    wire.reset(open("/dev/net/tun", O_RDWR | O_NONBLOCK | O_CLOEXEC));
    ifreq request{.ifr_ifrn = {"wire"}, .ifr_ifru = {.ifru_flags = IFF_TUN | IFF_NO_PI}};
    require(wire && ioctl(wire.get(), TUNSETIFF, &request) == 0, "make a tun device");
    require(succeeds(start_shell(
                "ip link set lo up; ip address add 10.9.0." + std::to_string(number) +
                "/24 dev wire; ip link set wire txqueuelen 20000 up mtu " + std::to_string(kMtu))),
            "configure it");
  }

  [[nodiscard]] pid_t run(const std::string& command) const {
    require(setns(network.get(), CLONE_NEWNET) == 0, "enter a network namespace");
    return start_shell(command);
  }

  UniqueFd network;
  UniqueFd wire;
};

// TCP's window bounds what is on its way.
class Direction {
 public:
  Direction(const Host& from, const Host& to, Clock::duration delay)
      : from_(from.wire.get()), to_(to.wire.get()), delay_(delay) {}

  // Returns when it is next due.
  Clock::time_point advance() {
    std::array<char, kMtu> packet;
    for (int i = 0; i < kPacketsPerTurn; ++i) {
      const ssize_t size = read(from_, packet.data(), packet.size());
      if (size <= 0) break;
      on_the_way_.emplace_back(Clock::now() + delay_, std::string(packet.data(), size));
    }
    for (; !on_the_way_.empty(); on_the_way_.pop_front()) {
      const auto& [due, bytes] = on_the_way_.front();
      if (due > Clock::now()) return due;
      require(write(to_, bytes.data(), bytes.size()) > 0, "pass a packet on");
    }
    return Clock::now() + std::chrono::milliseconds(100);
  }

 private:
  const int from_;
  const int to_;
  const Clock::duration delay_;
  std::deque<std::pair<Clock::time_point, std::string>> on_the_way_;
};

void relay(const Host& near, const Host& far, Clock::duration delay) {
  Direction out(near, far, delay);
  Direction back(far, near, delay);
  for (std::array<pollfd, 2> wires{{{near.wire.get(), POLLIN}, {far.wire.get(), POLLIN}}};;) {
    const Clock::time_point due = std::min(out.advance(), back.advance());
    const timespec rest{.tv_nsec = std::max<long>((due - Clock::now()).count(), 0)};
    ppoll(wires.data(), wires.size(), &rest, nullptr);
  }
}

}  // namespace
}  // namespace verbena::bench

int main(int count, char** words) try {
  using namespace verbena::bench;
  if (count != 4) throw std::invalid_argument("usage: delay-line ROUND_TRIP_MS NEAR FAR");
  const auto delay = std::chrono::microseconds(500) * std::stoi(words[1]);
  const Host near(1);
  const Host far(2);
  start([&] { relay(near, far, delay); });
  const pid_t far_end = far.run(words[3]);
  return succeeds(near.run(words[2])) && succeeds(far_end) ? 0 : 1;
} catch (const std::exception& error) {
  std::cerr << "delay-line: " << error.what() << '\n';
  return 1;
}
