#pragma once

#include "device/roce/protocol/manager.hpp"
#include "device/roce/transport.hpp"

namespace verbena::device::roce {

// Queue pair 1: joins the connection manager's protocol to the ports, the clock and the listeners.
// The manager's lock guards it.
//
// Any process that shares the address may be the one to read a request. It passes that on to the
// listener's mailbox, or rejects it if there is none.
class Management final : public Watcher, public Manager::Owner {
 public:
  explicit Management(Ports& ports) : ports_(ports) {}

  std::unique_ptr<cm::Endpoint> bind(const SocketAddress& address, bool ipv6_only);

  // These take the lock. A packet that another process has passed on is not passed on again.
  void take(const Arrival& arrival, bool was_forwarded);
  void on_wake() override;
  void say_farewell();

  void send(const Route& route, const Mad& mad) override;
  Manager::Id random_id() override;
  void on_request(Manager::Id id, const Route& route, const cm::Request& request) override;

 private:
  class Endpoint;
  class Exchange;

  // By the names of their mailboxes.
  using Listeners = std::map<std::string, cm::Endpoint::RequestHandler>;

  static std::string listener_name(const SocketAddress& address);
  static std::array<std::string, 2> listener_names(const Gid& address, std::uint16_t port);
  bool pass_on(const Arrival& arrival, const Route& route, const Mad& mad);
  void take_message(const Envelope& envelope, const Mad& mad);

  Ports& ports_;
  Manager manager_{*this};
  Listeners listeners_;
  std::uint32_t sent_ = 0;
};

}  // namespace verbena::device::roce
