// What the machine allows with no protocol at all. It prints one JSON object.
//
//   bare copy|tcp MIB       memory moves to another process's fresh pages, after a line of input
//   bare read|write BYTES   process_vm_readv or process_vm_writev, again and again on one buffer
//   bare stream BYTES       the same through a TCP socket
//   bare pin BYTES          pinning and unpinning huge pages, as an adapter's driver does
//   bare ping BYTES         round trips on a TCP socket that both ends poll
//   bare udp-stream BYTES   that many in RoCE's packets, batched as the RoCE link batches them
//   bare udp-ping BYTES     round trips of one such packet, on UDP sockets that both ends poll

#include <linux/io_uring.h>
#include <netinet/tcp.h>
#include <netinet/udp.h>
#include <sched.h>
#include <sys/mman.h>
#include <sys/prctl.h>
#include <sys/syscall.h>
#include <sys/uio.h>
#include <sys/wait.h>

#include <algorithm>
#include <chrono>
#include <csignal>
#include <cstring>
#include <functional>
#include <iostream>
#include <span>
#include <thread>
#include <vector>

#include "base/socket_address.hpp"
#include "base/system_error.hpp"
#include "base/unique_fd.hpp"

namespace verbena::bench {
namespace {

using Bytes = std::span<std::byte>;
using Clock = std::chrono::steady_clock;
using Seconds = std::chrono::duration<double>;

constexpr std::size_t kMiB = 1 << 20;
constexpr std::size_t kHugePage = 2 * kMiB;
constexpr Seconds kRepeatFor(0.5);

void require(bool holds, const char* action) {
  if (!holds) throw std::runtime_error(std::string("cannot ") + action + ": " + error_text());
}

Bytes map(std::size_t size, bool is_huge) {
  void* start =
      mmap(nullptr, size + kHugePage, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  require(start != MAP_FAILED, "map memory");
  if (is_huge) madvise(start, size + kHugePage, MADV_HUGEPAGE);
  return {static_cast<std::byte*>(start) + -reinterpret_cast<std::uintptr_t>(start) % kHugePage,
          size};
}

std::byte value_at(std::size_t offset) { return static_cast<std::byte>(offset / kMiB % 255 + 1); }

void fill(Bytes bytes) {
  for (std::size_t at = 0; at < bytes.size(); at += kMiB) {
    std::ranges::fill(bytes.subspan(at, std::min(kMiB, bytes.size() - at)), value_at(at));
  }
}

bool is_filled(Bytes bytes) {
  for (std::size_t at = 0; at < bytes.size(); at += kMiB) {
    const Bytes part = bytes.subspan(at, std::min(kMiB, bytes.size() - at));
    if (part[0] != value_at(at) ||
        std::memcmp(part.data(), part.data() + 1, part.size() - 1) != 0) {
      return false;
    }
  }
  return true;
}

// Another process, which runs `work` and then stays until this object ends.
class Peer {
 public:
  explicit Peer(const std::function<void()>& work) : id_(fork()) {
    require(id_ >= 0, "fork");
    if (id_ != 0) return;
    prctl(PR_SET_PDEATHSIG, SIGKILL);
    work();
    while (true) raise(SIGSTOP);
  }
  Peer(const Peer&) = delete;
  Peer& operator=(const Peer&) = delete;
  ~Peer() {
    kill(id_, SIGKILL);
    waitpid(id_, nullptr, 0);
  }

  void await_work() const { waitpid(id_, nullptr, WUNTRACED); }
  void copy(decltype(&process_vm_readv) call, Bytes here, Bytes there) const {
    const iovec local{here.data(), here.size()};
    const iovec remote{there.data(), there.size()};
    require(call(id_, &local, 1, &remote, 1, 0) == std::ssize(here), "copy between processes");
  }

 private:
  pid_t id_;
};

struct Wire {
  Wire() {
    const UniqueFd listener(socket(AF_INET, SOCK_STREAM, 0));
    if (listener.get() < 0 || near.get() < 0) throw std::runtime_error("cannot make a socket");
    const SocketAddress any_port = SocketAddress::loopback(AF_INET);
    require(bind(listener.get(), any_port.get(), any_port.size()) == 0 &&
                listen(listener.get(), 1) == 0,
            "listen");
    const SocketAddress address = SocketAddress::local_end_of(listener.get()).value();
    require(connect(near.get(), address.get(), address.size()) == 0, "connect");
    far.reset(accept(listener.get(), nullptr, nullptr));
    for (const int end : {near.get(), far.get()}) {
      const int yes = 1;
      const int buffer = 512 << 10;  // The fastest here: it stays in the cache.
      setsockopt(end, IPPROTO_TCP, TCP_NODELAY, &yes, sizeof yes);
      setsockopt(end, SOL_SOCKET, SO_SNDBUF, &buffer, sizeof buffer);
    }
  }

  UniqueFd near{socket(AF_INET, SOCK_STREAM, 0)};
  UniqueFd far;
};

void send_all(const UniqueFd& end, Bytes bytes) {
  while (!bytes.empty()) {
    const ssize_t sent = send(end.get(), bytes.data(), std::min(bytes.size(), kMiB / 4), 0);
    require(sent > 0, "send");
    bytes = bytes.subspan(sent);
  }
}

void receive_all(const UniqueFd& end, Bytes bytes, int flags = 0) {
  while (!bytes.empty()) {
    const ssize_t got = recv(end.get(), bytes.data(), bytes.size(), flags);
    require(got > 0 || (got < 0 && errno == EAGAIN), "receive");
    bytes = bytes.subspan(std::max<ssize_t>(got, 0));
  }
}

std::size_t cores() {
  cpu_set_t allowed;
  sched_getaffinity(0, sizeof allowed, &allowed);
  return std::min(CPU_COUNT(&allowed), 8);
}

// Gives each core an equal share of `size` bytes.
void on_each_core(std::size_t size,
                  const std::function<void(std::size_t, std::size_t, std::size_t)>& work) {
  const std::size_t share = (size / cores() + kHugePage - 1) / kHugePage * kHugePage;
  std::vector<std::jthread> threads;
  for (std::size_t core = 0; core * share < size; ++core) {
    threads.emplace_back(work, core, core * share, std::min(share, size - core * share));
  }
}

void report(bool is_verified, const std::string& figures) {
  std::cout << R"({"verified": )" << std::boolalpha << is_verified << ", " << figures << "}\n";
}

std::string figure(const char* name, double value) {
  return '"' + std::string(name) + "\": " + std::to_string(value);
}

void move_once(std::size_t size, bool by_tcp) {
  const Bytes source = map(size, true);
  const Bytes target = map(size, true);
  const std::vector<Wire> wires(by_tcp ? cores() : 0);
  const Wire signal;
  std::array<std::byte, 1> token{};
  const Peer peer([&] {
    fill(source);
    send_all(signal.far, token);
    receive_all(signal.far, token);
    if (by_tcp)
      on_each_core(size, [&](auto core, auto at, auto count) {
        send_all(wires[core].far, source.subspan(at, count));
      });
  });
  receive_all(signal.near, token);
  std::cerr << "It moves when you press Enter\n";
  std::cin.get();

  const Clock::time_point start = Clock::now();
  send_all(signal.near, token);
  on_each_core(size, [&](std::size_t core, std::size_t first, std::size_t count) {
    if (by_tcp) return receive_all(wires[core].near, target.subspan(first, count));
    for (std::size_t at = first; at < first + count; at += kMiB) {
      peer.copy(process_vm_readv, target.subspan(at, kMiB), source.subspan(at, kMiB));
    }
  });
  const Seconds time = Clock::now() - start;
  report(is_filled(target), figure("total_ms", time.count() * 1e3));
}

// As perftest reckons: the mean rate, and the median time.
std::string repeat(std::size_t size, double share_of_step, const std::function<void()>& step) {
  step();
  std::vector<Seconds> times;
  const Clock::time_point start = Clock::now();
  Clock::time_point now = start;
  while (now - start < kRepeatFor) {
    step();
    const Clock::time_point before = std::exchange(now, Clock::now());
    times.emplace_back(now - before);
  }
  std::ranges::sort(times);
  return figure("gb_s",
                static_cast<double>(size * times.size()) / Seconds(now - start).count() / 1e9) +
         ", " + figure("latency_us", times[times.size() / 2].count() * share_of_step * 1e6);
}

void copy_repeatedly(std::size_t size, bool reads) {
  const Bytes buffer = map(size, false);
  const Peer peer([&] { reads ? fill(buffer) : void(); });
  peer.await_work();
  if (!reads) fill(buffer);
  const std::string figures = repeat(
      size, 1, [&] { peer.copy(reads ? process_vm_readv : process_vm_writev, buffer, buffer); });
  const Bytes theirs = map(size, false);
  peer.copy(process_vm_readv, theirs, buffer);
  report(is_filled(buffer) && is_filled(theirs), figures);
}

void send_repeatedly(std::size_t size, bool in_turns) {
  const Bytes buffer = map(size, false);
  const int flags = in_turns ? MSG_DONTWAIT : 0;
  const Wire wire;
  const Peer peer([&] {
    for (fill(buffer);; in_turns ? receive_all(wire.far, buffer, flags) : void()) {
      send_all(wire.far, buffer);
    }
  });
  const std::string figures = repeat(size, in_turns ? 0.5 : 1, [&] {
    receive_all(wire.near, buffer, flags);
    if (in_turns) send_all(wire.near, buffer);
  });
  report(is_filled(buffer), figures);
}

constexpr std::size_t kRoceOverhead = 16;  // The base transport header and the ICRC.

struct UdpEnd {
  UdpEnd() {
    const SocketAddress any_port = SocketAddress::loopback(AF_INET);
    require(bind(fd.get(), any_port.get(), any_port.size()) == 0, "bind a UDP socket");
    address = SocketAddress::local_end_of(fd.get()).value();
    set(SOL_SOCKET, SO_RCVBUF, 4 << 20);
    set(SOL_SOCKET, SO_SNDBUF, 4 << 20);
    set(SOL_UDP, UDP_GRO, 1);
  }
  void set(int level, int name, int value) const {
    setsockopt(fd.get(), level, name, &value, sizeof value);
  }

  UniqueFd fd{socket(AF_INET, SOCK_DGRAM, 0)};
  SocketAddress address;
};

// Cuts `space` into one buffer for each message.
template <std::size_t Count>
struct Messages {
  Messages(Bytes space, const SocketAddress* to) {
    for (std::size_t i = 0; i < Count; ++i) {
      pieces[i] = {&space[i * (space.size() / Count)], space.size() / Count};
      headers[i].msg_hdr = {to ? const_cast<sockaddr*>(to->get()) : nullptr, to ? to->size() : 0,
                            &pieces[i], 1};
    }
  }

  std::array<iovec, Count> pieces{};
  std::array<mmsghdr, Count> headers{};
};

// Nothing holds the sender back, so the rate is that of what arrives.
void stream_packets(std::size_t size) {
  constexpr std::size_t kPacket = 4096 + kRoceOverhead;
  constexpr std::size_t kCall = 2 * 15 * kPacket;
  const UdpEnd near;
  const Peer peer([&] {
    const UdpEnd far;
    far.set(SOL_UDP, UDP_SEGMENT, kPacket);
    const Bytes source = map(size + kCall, false);
    std::ranges::fill(source, value_at(0));
    for (std::size_t at = 0;; at = at + kCall < size ? at + kCall : 0) {
      Messages<2> runs(source.subspan(at, kCall), &near.address);
      require(sendmmsg(far.fd.get(), runs.headers.data(), 2, 0) == 2, "send");
    }
  });
  const Bytes space = map(8 << 16, false);
  Messages<8> batch(space, nullptr);
  std::size_t arrived = 0;
  const std::string figures = repeat(size, 1, [&] {
    while (arrived < size) {
      const int count = recvmmsg(near.fd.get(), batch.headers.data(), 8, MSG_WAITFORONE, nullptr);
      require(count > 0, "receive");
      for (int i = 0; i < count; ++i) arrived += batch.headers[i].msg_len / kPacket * 4096;
    }
    arrived -= size;
  });
  report(is_filled(space.first(kPacket)), figures);
}

void ping_packets(std::size_t size) {
  const Bytes packet = map(size + kRoceOverhead, false);
  const UdpEnd near;
  const UdpEnd far;
  const auto give = [&](const UdpEnd& from, const UdpEnd& to) {
    sendto(from.fd.get(), packet.data(), packet.size(), 0, to.address.get(), to.address.size());
  };
  const Peer peer([&] {
    for (fill(packet);; receive_all(far.fd, packet, MSG_DONTWAIT)) give(far, near);
  });
  const std::string figures = repeat(size, 0.5, [&] {
    receive_all(near.fd, packet, MSG_DONTWAIT);
    give(near, far);
  });
  report(is_filled(packet), figures);
}

// io_uring pins its buffers by the same call as the RDMA stack, and needs no device.
void pin_repeatedly(std::size_t size) {
  const Bytes buffer = map(size, true);
  fill(buffer);
  io_uring_params settings{};
  const UniqueFd ring(static_cast<int>(syscall(SYS_io_uring_setup, 1, &settings)));
  const iovec piece{buffer.data(), buffer.size()};
  const std::string figures = repeat(size, 1, [&] {
    require(syscall(SYS_io_uring_register, ring.get(), IORING_REGISTER_BUFFERS, &piece, 1) == 0 &&
                syscall(SYS_io_uring_register, ring.get(), IORING_UNREGISTER_BUFFERS, 0, 0) == 0,
            "pin memory with io_uring");
  });
  report(is_filled(buffer), figures);
}

}  // namespace
}  // namespace verbena::bench

int main(int count, char** words) try {
  using namespace verbena::bench;
  const std::string work = count == 3 ? words[1] : "";
  const std::size_t size = count == 3 ? std::stoull(words[2]) : 0;
  if (work == "copy" || work == "tcp") {
    move_once(size * kMiB, work == "tcp");
  } else if (work == "read" || work == "write") {
    copy_repeatedly(size, work == "read");
  } else if (work == "stream" || work == "ping") {
    send_repeatedly(size, work == "ping");
  } else if (work == "udp-stream" || work == "udp-ping") {
    work == "udp-ping" ? ping_packets(size) : stream_packets(size);
  } else if (work == "pin") {
    pin_repeatedly(size);
  } else {
    throw std::invalid_argument(
        "usage: bare copy|tcp MIB, or bare read|write|stream|pin|ping|udp-stream|udp-ping BYTES");
  }
} catch (const std::exception& error) {
  std::cerr << "bare: " << error.what() << '\n';
  return 1;
}
