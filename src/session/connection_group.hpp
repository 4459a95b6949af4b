#pragma once

#include <chrono>
#include <condition_variable>
#include <memory>
#include <mutex>
#include <optional>
#include <string>
#include <thread>
#include <vector>

#include "migration/protocol/messages.hpp"
#include "rdma/message_channel.hpp"
#include "session/reconnection.hpp"

namespace verbena::migration {

// The connections between the two ends of a migration, and the messages on them.
//
// The migrating thread makes every call. While that thread is busy elsewhere, as in a slow hook, a
// thread of the session's keeps the heartbeat going, so only a stopped peer or link is silent.
class ConnectionGroup {
 public:
  // `peer_role` is "sender" or "receiver". The manager and the waiter outlive the session.
  ConnectionGroup(rdma::ConnectionManager& manager, const rdma::Waiter& waiter,
                  std::unique_ptr<rdma::MessageChannel> control, std::string_view peer_role,
                  std::chrono::milliseconds timeout, std::optional<Key> page_key = {});

  // If pages are encrypted, this link's key for them; and a nonce that has not been used with it.
  [[nodiscard]] const std::optional<Key>& page_key() const { return page_key_; }
  [[nodiscard]] std::uint64_t take_nonce() { return next_nonce_++; }
  [[nodiscard]] const rdma::Waiter& waiter() const { return waiter_; }

  void add_return_path(std::unique_ptr<rdma::MessageChannel> channel);
  void add_lane(std::unique_ptr<rdma::Connection> lane) { lanes_.push_back(std::move(lane)); }
  [[nodiscard]] bool has_return_path() const { return channels_.size() > 1; }
  [[nodiscard]] std::span<const std::unique_ptr<rdma::Connection>> lanes() const { return lanes_; }
  [[nodiscard]] const rdma::Connection& control() const { return channels_.front()->connection(); }
  [[nodiscard]] const std::shared_ptr<rdma::ProtectionDomain>& domain() const {
    return control().domain();
  }
  [[nodiscard]] bool is_established() const;

  // Never blocks; a failure shows in `receive`.
  void send(const Message& message);
  void send_on_return_path(const Message& message);
  // From now on it is the borrower's alone, and all else goes on the control connection.
  rdma::MessageChannel& lend_return_path();
  // Messages that wait for credit.
  [[nodiscard]] std::size_t backlog();
  // The next message. Without one it sleeps, until `until` at most, and returns nothing as soon as
  // anything may have changed: a wake-up, an event of the manager, a shorter backlog. It fails
  // once the link is broken or silent, and all that came before has been received.
  Result<std::optional<Message>> receive(Time until = Time::max());
  // As `receive`, but leaves messages for later.
  Result<> await_event(Time until);

  // Sends this end's last message.
  void send_last(const Message& message);
  // Gives that message a moment to arrive before the connections are closed.
  void flush();
  // Tells the peer why this end stops, and returns `error`; or, if that was only the effect of the
  // peer's stopping first, returns the cause.
  [[nodiscard]] Error fail_with(Error error, Abort::Reason reason = Abort::Reason::kFailed);

  // The error for a message that is out of place: for an Abort, the peer's reason.
  [[nodiscard]] Error error_for(const Message& message);
  // The error for a broken link; and the same, if `outcome` is a connection's failure.
  [[nodiscard]] tl::unexpected<Error> lost(std::string_view how);
  [[nodiscard]] Result<> blame_link(const Result<>& outcome);
  // If `error` was only the effect of the peer's stopping, the peer's reason.
  [[nodiscard]] Error cause_of(Error error);
  // Nothing, unless that cause is a broken link, which is worth making again.
  [[nodiscard]] std::optional<Reconnection::Break> find_break(const Error& cause);
  [[nodiscard]] bool has_peer_aborted() const { return has_peer_aborted_; }
  [[nodiscard]] std::uint64_t bytes_carried();

 private:
  // These need `mutex_`.
  std::optional<rdma::MessageChannel::Bytes> take_message();
  [[nodiscard]] std::span<const std::unique_ptr<rdma::MessageChannel>> own_channels() const;
  void exchange();
  [[nodiscard]] bool is_control_down() const;
  [[nodiscard]] Result<> check_link();
  void sleep(Time until);

  [[nodiscard]] bool any_connection(bool (*test)(const rdma::Connection&)) const;
  void keep_alive(const std::stop_token& stop);

  rdma::ConnectionManager& manager_;
  const rdma::Waiter& waiter_;
  const std::string peer_name_;
  const Clock::duration longest_silence_;
  const Clock::duration heartbeat_;
  const std::optional<Key> page_key_;
  std::uint64_t next_nonce_ = 0;
  bool has_peer_aborted_ = false;
  bool is_broken_ = false;
  std::vector<std::unique_ptr<rdma::Connection>> lanes_;

  // Guards what is in the channels, and changes to their list. Held while the migrating thread
  // sleeps in `receive`, which then beats for itself.
  std::mutex mutex_;
  std::vector<std::unique_ptr<rdma::MessageChannel>> channels_;  // Control, then the return path.
  bool has_lent_return_path_ = false;
  std::optional<Time> first_failure_;  // Of any connection.
  Time last_exchange_ = Clock::now();
  std::jthread heartbeat_thread_;
};

}  // namespace verbena::migration
