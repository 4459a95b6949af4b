#pragma once

#include "device/cm/provider.hpp"
#include "device/stream/bound_port.hpp"
#include "device/stream/multicast.hpp"
#include "device/stream/qpn_table.hpp"
#include "device/stream/remote_queue_pair.hpp"

namespace verbena::device {

// Verbena's own frames (link/wire.hpp) on links, which are shared memory or TCP.
class StreamProvider final : public Provider {
 public:
  std::unique_ptr<Transport> make_transport(QueuePair& owner) override {
    return owner.setup().type == IBV_QPT_UD ? make_datagram_transport(owner)
                                            : make_connected_transport(owner, numbers_);
  }

  std::uint32_t assign_number(const std::shared_ptr<QueuePair>& queue_pair) override {
    return numbers_.add({.queue_pair = queue_pair}, queue_pair->setup().type == IBV_QPT_XRC_RECV);
  }
  std::uint32_t assign_number(const std::shared_ptr<SharedReceiveQueue>& xrc_queue) override {
    return numbers_.add({.xrc_queue = xrc_queue}, true);
  }
  void release_number(std::uint32_t number) override { numbers_.release(number); }
  std::shared_ptr<QueuePair> find_queue_pair(std::uint32_t number) override {
    return numbers_.find_queue_pair(number);
  }
  std::shared_ptr<QueuePairControl> open_queue_pair(std::uint32_t number, const XrcDomainId& domain,
                                                    QueuePairUser& user) override {
    return open_remote_queue_pair(number, domain, user);
  }

  void attach_multicast(const Gid& group, const std::shared_ptr<QueuePair>& member) override {
    groups_.attach(group, member);
  }
  void detach_multicast(const Gid& group, const QueuePair& member) override {
    groups_.detach(group, member);
  }

  // In endpoint.cpp.
  std::unique_ptr<cm::Endpoint> bind(const SocketAddress& address, bool ipv6_only) override;
  bool yield_port(const SocketAddress& address) override { return BoundPort::yield(address); }

 private:
  QpnTable numbers_;
  MulticastGroups groups_;
};

}  // namespace verbena::device
