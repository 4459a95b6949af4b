#include "device/stream/multicast.hpp"

#include <sys/epoll.h>

#include "device/os/sockets.hpp"
#include "device/stream/transport.hpp"

namespace verbena::device {
namespace {

constexpr std::uint16_t kUdpPort = 47911;
constexpr std::uint32_t kFirstUdpGroup = 0xefc0'0000;  // 239.192.0.0

// Groups that share an address are told apart by their header.
sockaddr_in udp_address_of(const Gid& group) {
  return {.sin_family = AF_INET,
          .sin_port = htons(kUdpPort),
          .sin_addr = {htonl(kFirstUdpGroup | group[14] << 8 | group[15])}};
}

}  // namespace

void MulticastSender::send(const wire::Datagram& header, Pieces payload) {
  if (!socket_) {
    PrivateFd socket = open_socket(AF_INET, SOCK_DGRAM);
    const in_addr loopback{htonl(INADDR_LOOPBACK)};
    checked(setsockopt(socket.get(), IPPROTO_IP, IP_MULTICAST_IF, &loopback, sizeof loopback),
            "multicast needs the loopback interface");
    set_option(socket.get(), IPPROTO_IP, IP_MULTICAST_TTL, 0);
    socket_ = std::move(socket);
  }
  wire::Greeting greeting;
  std::vector<iovec> pieces{{&greeting, sizeof greeting},
                            {const_cast<wire::Datagram*>(&header), sizeof header}};
  pieces.insert(pieces.end(), payload.begin(), payload.end());
  sockaddr_in address = udp_address_of(header.target_gid);
  const msghdr message{.msg_name = &address,
                       .msg_namelen = sizeof address,
                       .msg_iov = pieces.data(),
                       .msg_iovlen = pieces.size()};
  sendmsg(socket_.get(), &message, 0);
}

class MulticastGroups::Group final : public Watcher {
 public:
  explicit Group(const Gid& gid) : gid_(gid), socket_(open_socket(AF_INET, SOCK_DGRAM)) {
    const sockaddr_in address = udp_address_of(gid);
    const ip_mreq membership{address.sin_addr, {htonl(INADDR_LOOPBACK)}};
    set_option(socket_.get(), SOL_SOCKET, SO_REUSEADDR, 1);
    set_option(socket_.get(), SOL_SOCKET, SO_RCVBUF, 8 << 20);
    set_option(socket_.get(), IPPROTO_IP, IP_MULTICAST_ALL, 0);
    checked(bind(socket_.get(), reinterpret_cast<const sockaddr*>(&address), sizeof address),
            "cannot bind the multicast port");
    checked(
        setsockopt(socket_.get(), IPPROTO_IP, IP_ADD_MEMBERSHIP, &membership, sizeof membership),
        "multicast needs the loopback interface");
  }

  void add(const std::shared_ptr<QueuePair>& member) {
    const std::scoped_lock lock(mutex_);
    if (std::ranges::find(members_, member) != members_.end()) return;
    require(members_.size() < limits::kGroupMembers, ENOMEM, "the group is full");
    watch(socket_.get(), EPOLLIN);
    members_.push_back(member);
  }

  // True if it was the last.
  bool remove(const QueuePair& member) {
    const std::scoped_lock lock(mutex_);
    std::erase_if(members_, [&member](const auto& one) { return one.get() == &member; });
    if (members_.empty()) socket_.reset();
    return members_.empty();
  }

  void on_wake() override {
    const std::scoped_lock lock(mutex_);
    std::array<std::byte, wire::kMaxBody> buffer;
    for (int count = 0; count < 256; ++count) {
      // NOLINTNEXTLINE(clang-analyzer-unix.BlockInCriticalSection): the socket does not block.
      const ssize_t size = recv(socket_.get(), buffer.data(), buffer.size(), 0);
      if (size < 0) return;
      Bytes bytes(buffer.data(), static_cast<std::size_t>(size));
      if (wire::take<wire::Greeting>(bytes) != wire::Greeting()) continue;
      const auto header = wire::take<wire::Datagram>(bytes);
      if (!header || header->target_gid != gid_) continue;
      for (const auto& member : members_) {
        member->with_transport(
            [&](Transport&) { member->receive_datagram(from_wire(*header), bytes); });
      }
    }
    wake_soon();
  }

 private:
  const Gid gid_;
  std::mutex mutex_;  // Guards the rest.
  PrivateFd socket_;
  std::vector<std::shared_ptr<QueuePair>> members_;
};

void MulticastGroups::attach(const Gid& group, const std::shared_ptr<QueuePair>& member) {
  const std::scoped_lock lock(mutex_);
  const auto found = groups_.find(group);
  if (found != groups_.end()) return found->second->add(member);
  require(groups_.size() < limits::kMulticastGroups, ENOMEM, "too many multicast groups");
  const auto made = std::make_shared<Group>(group);
  made->add(member);
  groups_.emplace(group, made);
}

void MulticastGroups::detach(const Gid& group, const QueuePair& member) {
  const std::scoped_lock lock(mutex_);
  if (groups_.at(group)->remove(member)) groups_.erase(group);
}

}  // namespace verbena::device
