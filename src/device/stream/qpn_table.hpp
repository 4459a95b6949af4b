#pragma once

// The numbers of queue pairs and XRC receive queues, and how a peer reaches them.
//
// A number is a TCP port times 256, plus an index. So it is unique on this host, and together with
// a GID it says where to dial, with no daemon to ask.

#include <array>
#include <map>
#include <memory>
#include <mutex>
#include <vector>

#include "device/stream/link/listener.hpp"

namespace verbena::device {

// Whatever has a number.
class Addressee {
 public:
  virtual ~Addressee() = default;
  // Takes the link, or returns false. Only this user's processes can give an XRC domain.
  virtual bool accept_link(const std::shared_ptr<Link>& link, const wire::Hello& hello) = 0;
};

class QpnTable {
 public:
  // Needs a lease on the reactor until the number is released.
  std::uint32_t add(const std::shared_ptr<Addressee>& addressee, bool is_in_xrc_domain);
  void release(std::uint32_t number);

  template <class T>
  std::shared_ptr<T> find(std::uint32_t number) {
    return std::dynamic_pointer_cast<T>(find_any(number));
  }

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
    std::map<std::uint8_t, std::weak_ptr<Addressee>> members;
    std::uint8_t next_index = 0;  // Goes round, so that a number is not soon used again.
  };
  using Blocks = std::map<std::uint16_t, Block>;

  Blocks::iterator open_block();
  Listener::Acceptor acceptor(std::uint16_t port, bool is_for_siblings);
  std::shared_ptr<Addressee> find_any(std::uint32_t number);

  std::mutex mutex_;
  Blocks blocks_;
};

}  // namespace verbena::device
