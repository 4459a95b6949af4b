#pragma once

#include <functional>
#include <optional>

#include "session/acceptor.hpp"
#include "session/session.hpp"

namespace verbena::session {

// The receiver's end of a session. It takes the further connections, and after a break waits for
// the sender to come back.
class IncomingSession : public Session {
 public:
  IncomingSession(Acceptor& acceptor, const rdma::Waiter& waiter, PendingConnection& sender,
                  Responder responder, Patience patience = {});

  // Begins the work on each generation of connections: sends the message that asks for this many
  // lanes, and returns once the sender has opened them and the return path.
  Expected<> welcome(std::vector<Bytes> messages, std::size_t lanes);
  // As ConnectionGroup::receive. It also serves the acceptor, and fails on a cancel.
  Expected<std::optional<Bytes>> receive(Time until = Time::max());
  // As ConnectionGroup::diagnose.
  [[nodiscard]] Failure diagnose(Failure failure);
  // After `disconnect`. It succeeds once the sender is back, and fails when patience runs out.
  Expected<> reconnect();
  // At the end: stays for a sender that `may_ask` what the outcome was.
  void linger(const std::function<bool()>& may_ask);

 private:
  Expected<> check_cancelled() const;
  Expected<> await_connections(std::size_t besides_control);
  Expected<> serve_acceptor();
  Expected<> add_connection(Acceptor::Addition addition);
  void adopt_control(std::unique_ptr<rdma::MessageChannel> control);
  Expected<> take_return();

  Acceptor& acceptor_;
  std::size_t lanes_wanted_ = 0;
  std::optional<Acceptor::Addition> returning_;  // The sender's next control connection.
};

}  // namespace verbena::session
