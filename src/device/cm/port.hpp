#pragma once

#include <memory>
#include <vector>

#include <rdma/rdma_cma.h>

#include "device/stream/link/listener.hpp"

namespace verbena::device::cm {

class CmId;

// Where an RDMA address is on TCP.
SocketAddress tcp_address_of(const SocketAddress& address);

// A bound TCP port. The ids of one process share it if they are in different port spaces, or all
// allow reuse. The manager's lock guards it.
class Port : public std::enable_shared_from_this<Port> {
 public:
  struct Claim {
    CmId* owner;
    rdma_port_space space;
    bool allows_reuse;
    bool is_listening = false;
  };

  // Port number zero takes a free one.
  static std::shared_ptr<Port> bind(const SocketAddress& address, const Claim& claim,
                                    bool ipv6_only);
  void release(const CmId& owner);

  [[nodiscard]] const SocketAddress& address() const { return address_; }
  void listen(const CmId& owner);
  // A socket to dial from: the bound one, unless another id needs it.
  PrivateFd take_socket();

 private:
  bool accept_link(const std::shared_ptr<Link>& link, wire::Kind kind, Bytes body);

  SocketAddress address_;
  bool ipv6_only_ = false;
  PrivateFd socket_;  // Until it listens or dials.
  std::vector<Listener::Handle> listeners_;
  std::vector<Claim> claims_;
};

}  // namespace verbena::device::cm
