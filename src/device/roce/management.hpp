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
  // Programs such as perftest connect as soon as their peer is about to listen. A Verbena peer
  // repeats a request that comes too early, but the kernel does not, so it waits here instead.
  static constexpr auto kListenerGrace = std::chrono::milliseconds(500);

  explicit Management(Ports& ports) : ports_(ports) {}

  std::unique_ptr<cm::Endpoint> bind(const SocketAddress& address, bool ipv6_only);

  // These take the lock. A packet that another process has passed on is not passed on again.
  void take(const Arrival& arrival, bool was_forwarded,
            Clock::time_point refused_at = Clock::now() + kListenerGrace);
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

  struct EarlyRequest {
    Clock::time_point refused_at;
    Envelope envelope;
    std::vector<std::byte> bytes;
  };

  static std::string listener_name(const SocketAddress& address);
  static std::array<std::string, 2> listener_names(const Gid& address, std::uint16_t port);
  bool pass_on(const Arrival& arrival, const Route& route, const Mad& mad,
               Clock::time_point refused_at);
  bool keep_for_listener(const Arrival& arrival, Clock::time_point refused_at);
  void retry_early_requests();
  void take_message(const Envelope& envelope, const Mad& mad);

  Ports& ports_;
  Manager manager_{*this};
  Listeners listeners_;
  std::vector<EarlyRequest> early_requests_;
  std::uint32_t sent_ = 0;
};

}  // namespace verbena::device::roce
