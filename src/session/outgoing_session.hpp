#pragma once

#include <memory>
#include <optional>
#include <string_view>

#include "session/session.hpp"

namespace verbena::session {

// The sender's end of a session. It makes every connection.
class OutgoingSession : public Session {
 public:
  OutgoingSession(const rdma::Waiter& waiter, const Options& options, Patience patience = {},
                  Support support = kSupport);
  OutgoingSession(const OutgoingSession&) = delete;
  OutgoingSession& operator=(const OutgoingSession&) = delete;
  ~OutgoingSession() { connections_.reset(); }  // Before their manager.

  // Makes the control channel. Tries each address of the name in turn, and keeps to the one that
  // answers.
  Expected<> open(std::string_view address);
  // When the connection that succeeded was begun.
  [[nodiscard]] Time opened() const { return opened_; }
  // Adds the return path and the lanes.
  Expected<> widen(std::size_t lanes);
  // Tells the receiver that this end knows the outcome.
  void close();

  // After `disconnect`, these two try until the receiver answers, and fail when patience runs out.
  // With Answer::kAccepted, there is a new control channel.
  Expected<Answer> reconnect();
  // The question travels in a connection request, so it needs no working queue pair.
  Expected<Answer> ask(std::uint32_t question);

 private:
  using Try = std::function<Expected<Answer>(const rdma::Waiter& waiter, Time deadline)>;

  Expected<> aim_at(const SocketAddress& peer);
  Expected<> open_control(const SocketAddress& peer);
  Expected<> shake_hands(rdma::MessageChannel& control);
  void adopt_control(std::unique_ptr<rdma::MessageChannel> control);
  Expected<std::unique_ptr<rdma::MessageChannel>> open_channel(Greeting::Purpose purpose);
  Expected<> connect(rdma::Connection& connection, Greeting::Purpose purpose, Time deadline);
  Greeting greet(Greeting::Purpose purpose, std::uint32_t number);
  Expected<Answer> request(rdma::Connection& connection, const Greeting& greeting,
                           const rdma::Waiter& waiter, Time deadline);
  Expected<Answer> retry(const Try& try_once);

  const Support support_;
  std::unique_ptr<rdma::Waiter> past_cancel_;  // For the waits that outlast a cancel.
  std::uint32_t serial_ = 0;
  bool has_told_of_restart_ = false;
  SocketAddress peer_;
  std::unique_ptr<rdma::ConnectionManager> manager_;
  Time opened_;
};

}  // namespace verbena::session
