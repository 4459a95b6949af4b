#pragma once

// How the processes of one user share port 4791 of an address, with no daemon.
//
// Each process has a *slot*: a number that is the top byte of its queue pairs' numbers and of its
// connection ids. The port has a group of SO_REUSEPORT sockets, and a BPF program makes the kernel
// give each packet to the socket whose index is that byte. Socket 0 gets the requests for new
// connections, and every process reads it.
//
// The kernel renumbers a group when one of its sockets closes. So none closes while any process
// lives: all lie unread in the queue of one unix socket, the *vault*, which every process holds. A
// newcomer gets the vault from any of them, and peeks at the sockets that it needs.

#include <functional>

#include "base/socket_address.hpp"
#include "device/os/reactor.hpp"

namespace verbena::device::roce {

inline constexpr std::uint8_t kFirstSlot = 1;
inline constexpr std::uint8_t kLastSlot = 254;  // 255 is multicast's.

// A socket for RoCE packets, which is not yet bound.
PrivateFd open_udp_socket(const SocketAddress& address);
// Binds it to port 4791, beside this user's others. Names the holder if another has the port.
void bind_roce_port(int socket, const SocketAddress& address);

class SocketGroup final : public Watcher {
 public:
  struct Membership {
    std::shared_ptr<SocketGroup> group;
    PrivateFd own_socket;
    PrivateFd shared_socket;
  };

  // While it waits for another process, it calls `meanwhile`, for that one may be waiting too.
  static Membership join(const SocketAddress& address, std::uint8_t slot,
                         const std::function<void()>& meanwhile);
  SocketGroup(PrivateFd vault, PrivateFd listener)
      : vault_(std::move(vault)), listener_(std::move(listener)) {}

  // Gives the vault to the newcomers that ask.
  void on_wake() override;

 private:
  const PrivateFd vault_;
  const PrivateFd listener_;
};

}  // namespace verbena::device::roce
