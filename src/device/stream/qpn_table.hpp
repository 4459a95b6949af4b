#pragma once

// The numbers of queue pairs and XRC receive queues, and how a peer reaches them.
//
// A number is a TCP port times 256, plus an index. So it is unique on this host, and together with
// a GID it says where to dial, with no daemon to ask.

#include <map>
#include <memory>
#include <mutex>
#include <vector>

#include "device/stream/link/listener.hpp"
#include "device/verbs/queue_pair.hpp"

namespace verbena::device {

class QpnTable {
 public:
  // What a number stands for: one of the two.
  struct Member {
    std::weak_ptr<QueuePair> queue_pair;
    std::weak_ptr<SharedReceiveQueue> xrc_queue;
    std::vector<std::weak_ptr<QueuePair>> proxies;  // They feed `xrc_queue`, and end with it.
  };

  // Needs a lease on the reactor until the number is released.
  std::uint32_t add(const Member& member, bool is_in_xrc_domain);
  void release(std::uint32_t number);
  std::shared_ptr<QueuePair> find_queue_pair(std::uint32_t number);
  std::shared_ptr<SharedReceiveQueue> find_xrc_queue(std::uint32_t number);

  // Both send the greeting. The first needs a reserved descriptor. The second is for the processes
  // of an XRC domain, and may give null.
  static std::shared_ptr<Link> dial_number(const wire::Hello& hello);
  static std::shared_ptr<Link> dial_sibling(const wire::Hello& hello);

 private:
  static constexpr std::uint32_t kBlockSize = 256;

  struct Block {
    PrivateFd reservation;  // Holds the port where there is no loopback to listen on.
    std::vector<Listener::Handle> listeners;
    Listener::Handle sibling_listener;
    std::map<std::uint8_t, Member> members;
    std::uint8_t next_index = 0;  // Goes round, so that a number is not soon used again.
  };
  using Blocks = std::map<std::uint16_t, Block>;

  Blocks::iterator open_block();
  Listener::Acceptor acceptor(std::uint16_t port, bool is_for_siblings);
  bool accept_relay(const std::shared_ptr<Link>& link, const wire::Hello& hello);
  Member* find(std::uint32_t number);  // The caller holds the mutex.

  std::mutex mutex_;  // Guards the blocks, and comes after a queue pair's.
  Blocks blocks_;
};

}  // namespace verbena::device
