#pragma once

#include <functional>
#include <memory>
#include <optional>
#include <string>

#include "session/connection_group.hpp"
#include "session/reconnection.hpp"
#include "verbena/options.hpp"

namespace verbena::session {

// How long the protocol that runs on a session wants it to wait.
struct Patience {
  // While this holds, giving up would lose something, so a cancel does not end a wait at once.
  std::function<bool()> outlasts_cancel = [] { return false; };
  // Called when the time to reconnect has run out. It returns nothing to give up. To wait on, it
  // returns the address at which to meet, which is empty if that stays the same.
  std::function<std::optional<std::string>(const Failure&)> on_outage = [](const Failure&) {
    return std::nullopt;
  };
};

// A conversation between two processes that is authenticated, kept alive, and outlasts broken
// connections. This is what its two ends share. One thread at a time uses it.
class Session {
 public:
  [[nodiscard]] bool is_connected() const { return connections_ != nullptr; }
  // Only while it is connected.
  [[nodiscard]] ConnectionGroup& connections() const { return *connections_; }
  [[nodiscard]] const Terms& terms() const { return terms_; }
  [[nodiscard]] Security security() const { return credentials_.security(); }
  [[nodiscard]] std::uint32_t reconnections() const { return reconnections_; }
  // Of all its messages so far.
  [[nodiscard]] std::uint64_t bytes_carried() const;

  // Closes the connections in order to make new ones, after a break or a shortage at this end.
  // Whatever used them must be gone. Only connections that `have_advanced` earn a new time-out.
  void disconnect(const Failure& cause, bool have_advanced);

 protected:
  // Both outlive it.
  Session(const rdma::Waiter& waiter, const Options& options, Patience patience)
      : waiter_(waiter), options_(options), patience_(std::move(patience)) {}

  void close_connections();
  void note_reconnected();
  // A shortage at this end becomes the cause of the outage, since that is what must be cured.
  void note_failed_try(const Failure& failure);
  // Whether to wait on past the deadline. `move_to` is given the new address, if there is one.
  bool extend_wait(const std::function<Expected<>(const std::string&)>& move_to);
  void log(const std::string& text) const;

  const rdma::Waiter& waiter_;
  const Options& options_;
  const Patience patience_;
  SessionId id_{};
  Terms terms_;
  Credentials credentials_;
  std::uint32_t generation_ = 0;
  Reconnection reconnection_{options_.timeout};
  Failure outage_;  // Why it is not connected.
  std::unique_ptr<ConnectionGroup> connections_;

 private:
  void note_outage(const Failure& cause);

  std::uint32_t reconnections_ = 0;
  std::uint64_t bytes_carried_ = 0;  // By connections that are closed.
};

}  // namespace verbena::session
