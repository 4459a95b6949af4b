#include "device/roce/udp/socket_group.hpp"

#include <linux/filter.h>
#include <netinet/udp.h>
#include <poll.h>
#include <sys/epoll.h>

#include "base/concat.hpp"
#include "base/system_error.hpp"
#include "device/os/diagnostics.hpp"
#include "device/os/sockets.hpp"
#include "device/roce/protocol/wire.hpp"
#include "device/roce/udp/local_sockets.hpp"
#include "device/roce/udp/port_holders.hpp"

namespace verbena::device::roce {
namespace {

constexpr auto kLongestJoin = std::chrono::seconds(5);
constexpr int kAnswerMilliseconds = 10;
// Linux grants twice this, or twice net.core.rmem_max and wmem_max if those are less.
constexpr int kWantedBuffer = 4 << 20;

std::string name_in_group(const SocketAddress& address, const auto& member) {
  return concat("roce/1/group/", address.with_port(kUdpPort).numeric_text(), "/", member);
}

// An error number alone would not tell the user what to do, and EADDRINUSE would blame the RDMA
// port.
[[noreturn]] void refuse_port(const SocketAddress& address, const std::string& why) {
  const std::string message =
      concat("cannot use UDP port ", kUdpPort, " of ", address.ip_text(), " for RoCE: ", why);
  say(message);
  refuse(EBUSY, message);
}

void steer_by_slot(int socket) {
  constexpr auto load = [](std::uint16_t size, std::uint32_t offset) {
    return sock_filter{static_cast<std::uint16_t>(BPF_LD | BPF_ABS | size), 0, 0, offset};
  };
  constexpr auto skip = [](auto value, std::uint8_t if_equal, std::uint8_t otherwise) {
    return sock_filter{BPF_JMP | BPF_JEQ, if_equal, otherwise, static_cast<std::uint32_t>(value)};
  };
  constexpr sock_filter kChooseLoaded{BPF_RET | BPF_A};
  // A load beyond the packet's end chooses socket 0 too.
  auto code = std::to_array<sock_filter>({
      load(BPF_B, kDestinationOffset),
      skip(0, 1, 0),
      kChooseLoaded,
      load(BPF_H, kAttributeOffset),
      skip(Attribute::kRequest, 1, 0),
      skip(Attribute::kLookupRequest, 0, 1),
      {BPF_RET | BPF_K},
      skip(Attribute::kLookupReply, 0, 2),
      load(BPF_B, kLookupIdOffset),
      kChooseLoaded,
      load(BPF_B, kRemoteIdOffset),
      kChooseLoaded,
  });
  const sock_fprog program{code.size(), code.data()};
  checked(setsockopt(socket, SOL_SOCKET, SO_ATTACH_REUSEPORT_CBPF, &program, sizeof program),
          "the kernel does not let a program steer a group of UDP sockets");
}

// A socket that is connected to itself takes messages from no other.
PrivateFd make_vault() {
  PrivateFd vault = open_socket(AF_UNIX, SOCK_DGRAM);
  sockaddr_storage name{.ss_family = AF_UNIX};
  auto* const address = reinterpret_cast<sockaddr*>(&name);
  socklen_t size = sizeof name;
  checked(bind(vault.get(), address, sizeof name.ss_family), "cannot name a unix socket");
  getsockname(vault.get(), address, &size);
  checked(connect(vault.get(), address, size), "cannot connect a unix socket");
  while (recv(vault.get(), nullptr, 0, 0) >= 0) continue;
  set_option(vault.get(), SOL_SOCKET, SO_SNDBUF, kWantedBuffer);
  return vault;
}

// Empty if the group is not that large. The caller holds the group's lock.
PrivateFd peek(int vault, int index) {
  set_option(vault, SOL_SOCKET, SO_PEEK_OFF, index);
  PrivateFd socket = receive_descriptor(vault, MSG_PEEK);
  if (!socket && errno != EAGAIN) refuse(errno, "cannot take a socket of the RoCE port");
  return socket;
}

// If the process is killed on the way, only the last socket closes, which renumbers none.
void extend(int vault, const SocketAddress& address, int last_index) {
  int index = last_index + 1;
  while (index > 0 && !peek(vault, index - 1)) --index;
  for (; index <= last_index; ++index) {
    const PrivateFd socket = open_udp_socket(address);
    bind_roce_port(socket.get(), address);
    if (index == 0) steer_by_slot(socket.get());
    if (!send_descriptor(vault, socket.get())) refuse(errno, "cannot share the RoCE port");
  }
}

// Asks the members one after another until one answers, since some may be stopped.
class VaultSearch {
 public:
  explicit VaultSearch(const SocketAddress& address) : address_(address) {}

  PrivateFd try_further() {
    for (int tried = 0; tried < kLastSlot; ++tried) {
      slot_ = slot_ % kLastSlot + 1;
      if (asked_.contains(slot_)) continue;
      PrivateFd member = connect_locally(name_in_group(address_, slot_));
      if (member && asked_.emplace(slot_, std::move(member)).second) break;
    }
    std::vector<pollfd> answers;
    answers.reserve(asked_.size());
    for (const auto& [slot, member] : asked_) answers.push_back({member.get(), POLLIN});
    poll(answers.data(), answers.size(), answers.empty() ? 1 : kAnswerMilliseconds);
    for (auto member = asked_.begin(); member != asked_.end();) {
      if (PrivateFd vault = receive_descriptor(member->second.get())) return vault;
      if (errno == EMFILE) refuse(errno, "cannot take the RoCE port's sockets");
      member = errno == EAGAIN ? std::next(member) : asked_.erase(member);
    }
    return {};
  }

  [[nodiscard]] std::string why_not_found() const {
    if (asked_.empty()) return describe_holder(address_);
    return concat("process ", peer_of_user(asked_.begin()->second.get(), geteuid()).value_or(0),
                  " has it, but is stopped and so cannot share it; continue or end that process");
  }

 private:
  const SocketAddress& address_;
  int slot_ = 0;
  std::map<int, PrivateFd> asked_;
};

}  // namespace

PrivateFd open_udp_socket(const SocketAddress& address) {
  PrivateFd socket = open_socket(address.family(), SOCK_DGRAM);
  const auto set = std::bind_front(set_option, socket.get());
  set(SOL_SOCKET, SO_RCVBUF, kWantedBuffer);
  set(SOL_SOCKET, SO_SNDBUF, kWantedBuffer);
  if (address.family() == AF_INET) {
    set(IPPROTO_IP, IP_MTU_DISCOVER, IP_PMTUDISC_DO);
    set(IPPROTO_IP, IP_MULTICAST_ALL, 0);
    set(IPPROTO_IP, IP_RECVTOS, 1);
    set(IPPROTO_IP, IP_RECVTTL, 1);
    set(IPPROTO_IP, IP_PKTINFO, address.is_any());
  } else {
    set(IPPROTO_IPV6, IPV6_V6ONLY, 1);
    set(IPPROTO_IPV6, IPV6_MTU_DISCOVER, IPV6_PMTUDISC_DO);
    set(IPPROTO_IPV6, IPV6_MULTICAST_ALL, 0);
    set(IPPROTO_IPV6, IPV6_RECVTCLASS, 1);
    set(IPPROTO_IPV6, IPV6_RECVHOPLIMIT, 1);
    set(IPPROTO_IPV6, IPV6_RECVPKTINFO, address.is_any());
    set(IPPROTO_UDP, UDP_NO_CHECK6_RX, 1);  // RoCE leaves the UDP checksum out.
  }
  return socket;
}

void bind_roce_port(int socket, const SocketAddress& address) {
  const SocketAddress port = address.with_port(kUdpPort);
  set_option(socket, SOL_SOCKET, SO_REUSEPORT, 1);
  if (bind(socket, port.get(), port.size()) == 0) return;
  if (errno != EADDRINUSE) refuse(errno, concat("cannot bind ", port.text()));
  refuse_port(address, describe_holder(address));
}

SocketGroup::Membership SocketGroup::join(const SocketAddress& address, std::uint8_t slot,
                                          const std::function<void()>& meanwhile) {
  const auto deadline = Clock::now() + kLongestJoin;
  VaultSearch search(address);
  PrivateFd lock;
  PrivateFd vault;
  PrivateFd listener;
  while (true) {
    if (!lock) lock = hold_local_name(name_in_group(address, "lock"));
    if (lock && !vault) {
      // The sockets of a group that has just lost its last member must be gone before a new one is
      // made, or their closing would renumber it.
      vault = is_bound_by_this_user(address) ? search.try_further() : make_vault();
    }
    // This process's own last use of the address may still be ending.
    if (vault) listener = listen_locally(name_in_group(address, slot));
    if (listener) break;
    if (Clock::now() >= deadline) {
      refuse_port(address, lock
                               ? search.why_not_found()
                               : "a process has stopped while taking it; continue or end that one");
    }
    meanwhile();
    if (!lock || vault) std::this_thread::sleep_for(std::chrono::microseconds(200));
  }

  extend(vault.get(), address, slot);
  Membership made{.own_socket = peek(vault.get(), slot), .shared_socket = peek(vault.get(), 0)};
  // What came for the slot's last owner. A flood cannot keep this going.
  for (int i = 0; i < 1 << 16 && recv(made.own_socket.get(), nullptr, 0, 0) >= 0; ++i) continue;
  set_option(made.own_socket.get(), IPPROTO_UDP, UDP_GRO, 1);
  made.group = std::make_shared<SocketGroup>(std::move(vault), std::move(listener));
  made.group->watch(made.group->listener_.get(), EPOLLIN);
  return made;
}

void SocketGroup::on_wake() {
  const auto accept_one = [this] {
    return accept4(listener_.get(), nullptr, nullptr, SOCK_CLOEXEC | SOCK_NONBLOCK);
  };
  while (const PrivateFd newcomer = PrivateFd::using_reserve(accept_one)) {
    if (peer_of_user(newcomer.get(), geteuid())) send_descriptor(newcomer.get(), vault_.get());
  }
}

}  // namespace verbena::device::roce
