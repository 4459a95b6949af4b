#pragma once

#include <memory>
#include <optional>
#include <string_view>

#include "session/connection_group.hpp"
#include "session/credentials.hpp"
#include "verbena/options.hpp"

namespace verbena::migration {

// Makes the source's connections to one receiver, for one migration. It outlives them.
class OutgoingSession {
 public:
  // Both outlive it.
  OutgoingSession(const rdma::Waiter& waiter, const Options& options)
      : waiter_(waiter), options_(options) {}

  // Tries each address of the name in turn, and keeps to the one that answers.
  Result<std::unique_ptr<ConnectionGroup>> open(std::string_view address);
  // When the connection that succeeded was begun.
  [[nodiscard]] Time opened() const { return opened_; }
  [[nodiscard]] Security security() const { return shared_.security(); }
  // Adds the return path and the lanes.
  Result<> widen(ConnectionGroup& connections, std::size_t lanes);
  // Asks, on a new connection, whether an attempt was committed. It fails if no answer came.
  Result<Answer> ask(std::uint32_t attempt, const rdma::Waiter& waiter, Time deadline);
  // Tries to go on over a new link. With Answer::kAccepted, `session` is that link.
  Result<Answer> reopen(std::unique_ptr<ConnectionGroup>& connections, const rdma::Waiter& waiter,
                        Time deadline);
  // While there is no session: later tries go to this address.
  Result<> turn_to(std::string_view address);

 private:
  // `control` is null for the control connection itself.
  Result<std::unique_ptr<rdma::MessageChannel>> open_channel(Greeting::Purpose purpose,
                                                             const rdma::Connection* control);
  Result<std::unique_ptr<rdma::MessageChannel>> open_control(const SocketAddress& peer);
  Result<> shake_hands(rdma::MessageChannel& control);
  Result<> aim_at(const SocketAddress& peer);
  Result<> connect(rdma::Connection& connection, Greeting::Purpose purpose,
                   const rdma::Connection* control, Time deadline);
  Greeting greet(Greeting::Purpose purpose, std::uint32_t number);
  [[nodiscard]] std::optional<Answer> proven_answer(const rdma::Connection& connection,
                                                    const Greeting& greeting) const;
  [[nodiscard]] Result<Answer> outcome_of(const Result<>& connected,
                                          const rdma::Connection& connection,
                                          const Greeting& greeting) const;
  [[nodiscard]] std::unique_ptr<ConnectionGroup> session_on(
      std::unique_ptr<rdma::MessageChannel> control) const;

  const rdma::Waiter& waiter_;
  const Options& options_;
  const Credentials shared_{End::kSource, options_};
  Credentials credentials_ = shared_;  // The migration's own, after the handshake.
  std::uint32_t serial_ = 0;
  MigrationId migration_{};
  std::uint32_t link_number_ = 0;
  SocketAddress peer_;
  std::unique_ptr<rdma::ConnectionManager> manager_;
  Time opened_;
};

}  // namespace verbena::migration
