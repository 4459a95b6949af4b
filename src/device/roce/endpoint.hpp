#pragma once

// The connection manager's two interfaces, on RoCE. The manager's lock guards both classes.

#include "device/roce/management.hpp"

namespace verbena::device::roce {

class Management::Exchange final : public cm::Exchange {
 public:
  Exchange(Management& management, Manager::Id id, std::shared_ptr<Port> port)
      : management_(management), id_(id), port_(std::move(port)) {}

  void open(cm::ExchangeHandler& handler) override { manager().open(id_, handler); }
  [[nodiscard]] cm::Medium medium() const override { return cm::Medium::kRoce; }
  void set_deadline(Clock::time_point deadline) override;
  void keep_alive(Clock::duration patience) override;
  void accept(const cm::ConnParams& own, Bytes private_data, const cm::Ends& ends) override;
  void reject(std::uint16_t reason, Bytes private_data) override;
  void confirm() override { manager().confirm(id_); }
  void disconnect() override;
  void attach(const cm::Ends& ends) override;
  void finish_lookup() override { close(true); }
  void close(bool was_announced) override;

 private:
  Manager& manager() { return management_.manager_; }
  void set_alarm() { management_.wake_at(manager().alarm()); }

  Management& management_;
  const Manager::Id id_;
  std::shared_ptr<Port> port_;
  std::weak_ptr<QueuePair> queue_pair_;
};

// An RDMA port number is no UDP port. The processes of a host claim theirs by name.
class Management::Endpoint final : public cm::Endpoint {
 public:
  Endpoint(Management& management, const SocketAddress& address, bool ipv6_only);
  ~Endpoint() override { Endpoint::stop_listening(); }

  [[nodiscard]] const SocketAddress& address() const override { return address_; }
  void listen(const RequestHandler& handler) override;
  void stop_listening() override;
  std::shared_ptr<cm::Exchange> connect(const cm::Request& request, bool is_shared,
                                        cm::ExchangeHandler& handler) override;

 private:
  struct Listening {
    std::string name;
    std::shared_ptr<Mailbox> mailbox;
    std::shared_ptr<Port> port;
  };

  bool claim(std::uint16_t port);
  void listen_on(const SocketAddress& address, const RequestHandler& handler);

  Management& management_;
  SocketAddress address_;
  const bool ipv6_only_;
  PrivateFd claim_;
  std::vector<Listening> listening_;
};

}  // namespace verbena::device::roce
