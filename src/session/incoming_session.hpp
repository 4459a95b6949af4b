#pragma once

#include <functional>
#include <optional>

#include "session/acceptor.hpp"
#include "session/reconnection.hpp"
#include "stats/stats.hpp"

namespace verbena::migration {

// The destination's link to its sender: it takes the further connections, and after a break waits
// for the sender to come back. One thread at a time uses it.
class IncomingSession {
 public:
  IncomingSession(Acceptor& acceptor, const rdma::Waiter& waiter, Stats& stats,
                  PendingConnection& sender);

  // Not after `rejoin` has failed.
  [[nodiscard]] ConnectionGroup& connections() { return *connections_; }
  [[nodiscard]] DestinationHandover& handover() const { return handover_; }

  // Begins the work on a link, and returns once the sender has opened all its connections.
  Result<> welcome(const Welcome& welcome);
  // As Session::receive. Before the commit, it also fails on a cancel.
  Result<std::optional<Message>> next_message(Time until = Time::max());

  // If `error` is a broken link, or a shortage after the commit, calls `leave`, which lets go of
  // the session and returns the payload that was in flight, and succeeds once the sender is back.
  // Otherwise fails with the cause.
  Result<> rejoin(Error error, const std::function<std::uint64_t()>& leave);
  // Tells the sender why this end stops, if it can be told.
  [[nodiscard]] Error fail_with(Error error, Abort::Reason reason);
  // Stays for a sender that may not know the outcome yet.
  void linger();

 private:
  Result<> await_connections(std::size_t besides_control);
  Result<> serve_acceptor();
  Result<> add_connection(Acceptor::Addition addition);
  Result<> accept(rdma::Connection& connection, const Greeting& greeting) const;
  void open_session(std::unique_ptr<rdma::MessageChannel> control);
  Result<> await_return(Error cause);
  Result<> take_return();
  bool hold_on(const Error& cause);
  void close_session();

  Acceptor& acceptor_;
  const rdma::Waiter& waiter_;
  Stats& stats_;
  const Options& options_ = acceptor_.options();
  const MigrationId migration_;
  const Credentials credentials_;
  DestinationHandover& handover_;
  Reconnection reconnection_{options_.timeout};
  std::uint32_t link_number_ = 0;
  std::uint8_t lanes_wanted_ = 0;
  std::optional<Acceptor::Addition> returning_;  // The sender's next control connection.
  std::optional<ConnectionGroup> connections_;
};

}  // namespace verbena::migration
