#pragma once

// The line between the verbs objects and whatever carries out their work requests.
//
// Above it are states, queues, keys and completions. Below it a provider has its own wire format
// and its own ways to reach a peer. It calls back through the part of QueuePair that is marked for
// transports. Its half of the connection manager is in cm/provider.hpp.

#include <memory>
#include <optional>

#include "device/os/addresses.hpp"

namespace verbena::device {

class QueuePair;
class QueuePairControl;
class QueuePairUser;
class SharedReceiveQueue;
struct SendRequest;
struct Settings;
namespace cm {
class Endpoint;
}

// The same in every process that has the domain open; zero for none.
struct XrcDomainId {
  std::uint64_t device = 0;
  std::uint64_t inode = 0;
  friend bool operator==(const XrcDomainId&, const XrcDomainId&) = default;
};

// A provider's half of one queue pair. It is called with that queue pair's mutex held.
class Transport {
 public:
  virtual ~Transport() = default;

  // Follows each post, however many requests that had. A connected transport takes them from
  // QueuePair::sends, and may finish them now or later.
  virtual void advance() = 0;
  // UD only, before `advance`: one datagram's status, or nothing if it has to wait. The transport
  // then calls QueuePair::advance when it can go on.
  virtual std::optional<ibv_wc_status> send_datagram(const SendRequest&) { return std::nullopt; }
  // At the time that it gave to QueuePair::wake_at, or sooner.
  virtual void on_timer() = 0;
  // Whether requests that were begun are still under way.
  [[nodiscard]] virtual bool is_sending() const { return false; }

  // Before ibv_modify_qp changes anything: sets aside what the next state needs, or refuses.
  virtual void prepare_for(const ibv_qp_attr& next) = 0;
  virtual void on_modified() {}
  // The queue pair has stopped, in ERR or RESET, and is about to empty its queues.
  virtual void halt() = 0;
  // After `halt`, in RESET or at the end, when none of its completions is left: forgets its peers.
  virtual void reset() = 0;

  // What a network can do to a connected queue pair. While it is paused, it takes nothing from its
  // peer. Once it is cut, both ends lose each other until the reset.
  virtual void set_paused(bool /*is_paused*/) {}
  virtual void cut() {}
};

// Any thread may call it.
class Provider {
 public:
  virtual ~Provider() = default;

  virtual std::unique_ptr<Transport> make_transport(QueuePair& owner) = 0;

  // The provider chooses numbers, since peers must find their owners by them. The caller holds a
  // lease on the reactor until it releases the number.
  virtual std::uint32_t assign_number(const std::shared_ptr<QueuePair>& queue_pair) = 0;
  virtual std::uint32_t assign_number(const std::shared_ptr<SharedReceiveQueue>& xrc_queue) = 0;
  virtual void release_number(std::uint32_t number) = 0;
  // Null unless it is this process's.
  virtual std::shared_ptr<QueuePair> find_queue_pair(std::uint32_t number) = 0;
  // ibv_open_qp on another process's queue pair. `user` hears its events until it leaves.
  virtual std::shared_ptr<QueuePairControl> open_queue_pair(std::uint32_t number,
                                                            const XrcDomainId& domain,
                                                            QueuePairUser& user) = 0;

  // Attaching twice is attaching once. The queue pair's mutex is not held.
  virtual void attach_multicast(const Gid& group, const std::shared_ptr<QueuePair>& member) = 0;
  virtual void detach_multicast(const Gid& group, const QueuePair& member) = 0;

  // Takes an address for the connection manager, or refuses. Port number zero takes a free one.
  virtual std::unique_ptr<cm::Endpoint> bind(const SocketAddress& address, bool ipv6_only) = 0;
  // The program cannot bind a socket of its own to this address. True if the provider was in the
  // way, and no longer is. The manager's lock is held.
  virtual bool yield_port(const SocketAddress& /*address*/) { return false; }

  // The largest packet on the port's own network, and on the route to an address.
  [[nodiscard]] virtual ibv_mtu port_mtu() const { return IBV_MTU_4096; }
  [[nodiscard]] virtual ibv_mtu path_mtu(const SocketAddress& /*destination*/) const {
    return IBV_MTU_4096;
  }
  // The process is ending, perhaps in the middle of another call.
  virtual void on_exit() {}
};

// The one that the settings ask for. It is in abi/providers.cpp, which alone knows them all.
std::unique_ptr<Provider> make_provider(const Settings& settings);

}  // namespace verbena::device
