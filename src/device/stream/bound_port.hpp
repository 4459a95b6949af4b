#pragma once

// An RDMA port, as sockets.
//
// It is normally the TCP port of the same number, plus names for the local link. On an adapter the
// two kinds of port have nothing to do with each other, and servers use one number for both. So if
// a program needs the TCP port, the RDMA port makes do with the local link.

#include <memory>
#include <vector>

#include "device/stream/link/listener.hpp"

namespace verbena::device {

SocketAddress tcp_address_of(const SocketAddress& rdma_address);

// The manager's lock guards them all.
class BoundPort {
 public:
  // For a program that has failed to bind a TCP socket. True if one of ours has made way.
  static bool yield(const SocketAddress& tcp_address);

  // Port number zero takes a free one.
  BoundPort(const SocketAddress& address, bool ipv6_only);
  BoundPort(const BoundPort&) = delete;
  BoundPort& operator=(const BoundPort&) = delete;
  ~BoundPort();

  [[nodiscard]] const SocketAddress& address() const { return address_; }
  void listen(const Listener::Acceptor& acceptor);
  void stop_listening();
  // `is_shared` says that other ids still need the port.
  PrivateFd socket_to_dial(bool is_shared);

 private:
  [[nodiscard]] std::vector<SocketAddress> covered_addresses() const;
  [[nodiscard]] bool overlaps(const SocketAddress& tcp_address) const;
  bool claim();
  void bind_or_share();
  void share_or_refuse(bool is_claimed);
  void share();

  const bool ipv6_only_;
  SocketAddress address_;
  bool is_local_only_ = false;
  std::vector<std::shared_ptr<PrivateFd>> claims_;
  PrivateFd socket_;  // Until it listens or dials.
  Listener::Handle tcp_listener_;
  std::vector<Listener::Handle> local_listeners_;
};

}  // namespace verbena::device
