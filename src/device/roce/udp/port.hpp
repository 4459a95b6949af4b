#pragma once

#include <map>

#include "device/roce/udp/local_sockets.hpp"
#include "device/roce/udp/receiver.hpp"
#include "device/roce/udp/sender.hpp"
#include "device/roce/udp/socket_group.hpp"

namespace verbena::device::roce {

// The largest path MTU that fits: on the route to an address, or on the interface that has one.
ibv_mtu route_mtu(const SocketAddress& destination);
ibv_mtu interface_mtu(const SocketAddress& own);
constexpr std::uint32_t bytes_in(unsigned mtu) { return 128U << mtu; }

// This process's place among those of the host; see socket_group.hpp. Packets for it that another
// process has read come to its mailbox.
class Slot {
 public:
  explicit Slot(const Mailbox::Handler& on_mail);
  Slot(const Slot&) = delete;
  Slot& operator=(const Slot&) = delete;
  ~Slot();

  [[nodiscard]] std::uint8_t number() const { return number_; }
  static std::string name_of(unsigned number);

 private:
  std::uint8_t number_ = kFirstSlot;
  std::shared_ptr<Mailbox> mailbox_;
};

// False if nobody has that mailbox.
bool forward(const Arrival& arrival, const std::string& mailbox);
// It points into the mail.
std::optional<Arrival> forwarded_in(Bytes mail);

// This process's share of UDP port 4791 on one address. Any thread may use it. Its holders have a
// lease on the reactor.
class Port {
 public:
  Port(const SocketAddress& address, std::shared_ptr<Slot> slot, SocketGroup::Membership membership,
       const std::shared_ptr<Receiver::Sink>& sink);
  Port(const Port&) = delete;
  Port& operator=(const Port&) = delete;
  ~Port();

  [[nodiscard]] Sender& sender() const { return *sender_; }
  [[nodiscard]] const std::shared_ptr<Receiver>& receiver() const { return own_; }
  [[nodiscard]] SocketGroup& group() const { return *group_; }

  // How many packets one queue pair may have in flight. The busy ones share half of a socket's
  // buffer: ours for responses, and for requests the peer's, which is taken to be as large.
  [[nodiscard]] std::uint32_t largest_window(std::uint32_t mtu) const;
  void count_busy(int change) { busy_.fetch_add(change, std::memory_order_relaxed); }

 private:
  const std::shared_ptr<Slot> slot_;
  const std::shared_ptr<SocketGroup> group_;
  const std::shared_ptr<Sender> sender_;
  std::shared_ptr<Receiver> own_;
  std::shared_ptr<Receiver> shared_;
  std::atomic<int> busy_ = 0;
};

// The slot and the ports of this process, each of which lasts while something holds it. Any thread
// may use it, under a queue pair's lock or the manager's.
class Ports {
 public:
  Ports(std::shared_ptr<Receiver::Sink> sink, Mailbox::Handler on_mail)
      : sink_(std::move(sink)), on_mail_(std::move(on_mail)) {}

  std::shared_ptr<Slot> slot();
  [[nodiscard]] std::uint8_t slot_number() const { return slot_number_; }
  std::shared_ptr<Port> open(const Gid& address);
  // Null if it is not open.
  std::shared_ptr<Port> find(const Gid& address);

 private:
  const std::shared_ptr<Receiver::Sink> sink_;
  const Mailbox::Handler on_mail_;
  std::atomic<std::uint8_t> slot_number_ = 0;

  std::mutex opening_mutex_;  // Held while a port opens, which may wait for another process.
  std::mutex mutex_;          // Guards the rest, and comes after that.
  std::weak_ptr<Slot> slot_;
  std::map<Gid, std::weak_ptr<Port>> ports_;
};

// With the interface, if it is link-local.
SocketAddress own_address(const Gid& gid);

}  // namespace verbena::device::roce
