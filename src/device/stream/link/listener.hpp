#pragma once

#include <unistd.h>

#include <functional>
#include <list>
#include <memory>
#include <string>

#include "device/stream/link/link.hpp"

namespace verbena::device {

// Accepts links on one socket, and drops those that do not greet it in time.
class Listener final : public Watcher {
 public:
  // Gets a link's first frame, once the ends agree. It takes the link by setting a handler, and
  // returning true. The link's descriptor may have come from the reserve; see `reserve_shortage`.
  using Acceptor = std::function<bool(const std::shared_ptr<Link>&, wire::Kind, Bytes)>;

  // Closes its listener, and the links that have not greeted yet.
  struct Closer {
    void operator()(Listener* listener) const;
    std::shared_ptr<Listener> owner;
  };
  using Handle = std::unique_ptr<Listener, Closer>;

  // `socket` is bound. The local one is null if it cannot be had; TCP then serves this host too.
  static Handle on_tcp(PrivateFd socket, Acceptor acceptor);
  static Handle on_local(const std::string& name, Acceptor acceptor);

  Listener(PrivateFd socket, bool is_local, Acceptor acceptor);
  void on_wake() override;

 private:
  class PendingLink;
  static Handle start(PrivateFd socket, bool is_local, Acceptor acceptor);
  void wait_for_descriptor(int error);
  void admit(PrivateFd socket);
  void forget(const Link& link);

  const bool is_local_;
  // Those who connect see the user that listened, whoever the process has become since.
  const uid_t user_ = geteuid();
  const Acceptor acceptor_;
  std::mutex mutex_;  // Guards the rest.
  PrivateFd socket_;
  std::optional<Clock::time_point> short_since_;  // While a link waits for a descriptor.
  bool has_explained_shortage_ = false;
  std::list<std::shared_ptr<Link>> pending_links_;  // The oldest first.
};

// The name under which a TCP listener can also be reached on its own host.
std::string local_name(const SocketAddress& address);

// A link to whoever listens at `destination`: local if possible, else from `tcp_socket`, if that is
// given. Otherwise the caller has reserved a descriptor. It then sets the link's handlers and
// starts it; failure shows as its closing.
std::shared_ptr<Link> dial(const SocketAddress& destination, PrivateFd tcp_socket = {});

}  // namespace verbena::device
