#include "device/roce/multicast.hpp"

#include "device/verbs/device.hpp"

namespace verbena::device::roce {
namespace {

PrivateFd join_ip_group(const SocketAddress& group) {
  const SocketAddress own = to_address(Device::instance().gid_at(Device::gid_index_for(group)));
  group_req request{.gr_interface = interface_with(own)};
  std::memcpy(&request.gr_group, group.get(), group.size());
  if (group.family() == AF_INET6) {
    reinterpret_cast<sockaddr_in6&>(request.gr_group).sin6_scope_id = request.gr_interface;
  }
  PrivateFd socket = open_udp_socket(group);
  bind_roce_port(socket.get(),
                 *SocketAddress::from(reinterpret_cast<sockaddr*>(&request.gr_group)));
  checked(setsockopt(socket.get(), group.family() == AF_INET ? IPPROTO_IP : IPPROTO_IPV6,
                     MCAST_JOIN_GROUP, &request, sizeof request),
          "cannot join the IP multicast group");
  return socket;
}

}  // namespace

class MulticastGroups::Members final : public Receiver::Sink {
 public:
  void add(const std::shared_ptr<QueuePair>& member) {
    const std::scoped_lock lock(mutex_);
    if (std::ranges::find(members_, member) != members_.end()) return;
    require(members_.size() < limits::kGroupMembers, ENOMEM, "the group is full");
    members_.push_back(member);
  }

  // True if it was the last.
  bool remove(const QueuePair& member) {
    const std::scoped_lock lock(mutex_);
    std::erase_if(members_, [&member](const auto& one) { return one.get() == &member; });
    return members_.empty();
  }

  bool take(std::span<const Arrival> arrivals, bool is_crowded) override {
    const std::scoped_lock lock(mutex_);
    for (const auto& member : members_) {
      with_roce(*member, [&](RoceTransport& to) { to.take(arrivals, is_crowded); });
    }
    return false;
  }

 private:
  std::mutex mutex_;
  std::vector<std::shared_ptr<QueuePair>> members_;
};

void MulticastGroups::attach(const Gid& group, const std::shared_ptr<QueuePair>& member) {
  const std::scoped_lock lock(mutex_);
  if (const auto found = groups_.find(group); found != groups_.end()) {
    return found->second.members->add(member);
  }
  require(groups_.size() < limits::kMulticastGroups, ENOMEM, "too many multicast groups");
  const auto members = std::make_shared<Members>();
  members->add(member);
  const SocketAddress address = to_address(group);
  groups_.emplace(group,
                  Group{members, Receiver::start(join_ip_group(address), address, members, false)});
}

void MulticastGroups::detach(const Gid& group, const QueuePair& member) {
  const std::scoped_lock lock(mutex_);
  if (groups_.at(group).members->remove(member)) groups_.extract(group).mapped().receiver->close();
}

}  // namespace verbena::device::roce
