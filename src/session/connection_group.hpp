#pragma once

#include <chrono>
#include <memory>
#include <mutex>
#include <optional>
#include <string>
#include <thread>
#include <vector>

#include "rdma/message_channel.hpp"
#include "session/credentials.hpp"
#include "session/messages.hpp"
#include "session/reconnection.hpp"

namespace verbena::session {

constexpr std::uint8_t kMaxLaneSends = 4;

// One generation of a session's connections: the control channel, the return path, and the lanes
// for bulk data. After a break the session makes a new group.
//
// One thread makes every call. While it is busy elsewhere, as in a slow hook, a thread of the
// group's keeps the heartbeat going, so only a stopped peer or link is silent.
class ConnectionGroup {
 public:
  // `peer_role` is "sender" or "receiver". The manager and the waiter outlive the group.
  ConnectionGroup(rdma::ConnectionManager& manager, const rdma::Waiter& waiter,
                  std::unique_ptr<rdma::MessageChannel> control, std::string_view peer_role,
                  std::chrono::milliseconds timeout, std::optional<DataKey> data_key = {});

  // Nothing, if bulk data travels plain.
  [[nodiscard]] const std::optional<DataKey>& data_key() const { return data_key_; }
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

  // Neither blocks; a failure shows in `receive`.
  void send(Bytes message);
  // So many of its bytes are payload, and do not count in `bytes_carried`.
  void send_on_return_path(Bytes message, std::size_t payload = 0);
  // A SEND on the first lane, up to `kMaxLaneSends` times. The peer must have posted a receive.
  Expected<> send_on_lane(std::span<std::byte> bytes, std::uint32_t lkey);
  // From now on it is the borrower's alone, and all else goes on the control channel.
  rdma::MessageChannel& lend_return_path();
  // Messages that wait for credit.
  [[nodiscard]] std::size_t backlog();
  // The next message. Without one it sleeps, until `until` at most, and returns nothing as soon as
  // anything may have changed: a wake-up, an event of the manager, a shorter backlog. It fails for
  // an Abort, and at a break once all that came before has been received.
  Expected<std::optional<Bytes>> receive(Time until = Time::max());
  // As `receive`, but leaves messages for later.
  Expected<> await_event(Time until);

  // Whether `receive` has a message at hand, and would make no system call.
  [[nodiscard]] bool has_message();
  // Until the next call, these end a sleep too.
  void watch(std::vector<pollfd> descriptors) { watched_ = std::move(descriptors); }

  // READs on the control channel, as in MessageChannel. `receive` does not sleep while more are
  // done than `reads_done` last said.
  void read(std::span<std::byte> target, std::uint32_t lkey, rdma::RemoteAddress source);
  std::uint64_t reads_done();

  // Sends this end's last message.
  void send_last(Bytes message);
  // Gives that message a moment to arrive before the connections are closed.
  void flush();
  // Tells the peer why this end stops, unless the peer has stopped first.
  void abort(const Failure& failure);

  // What to act on and to report for a failure of the work on these connections. If it was only the
  // effect of the peer's stopping, that is the peer's reason.
  [[nodiscard]] Failure diagnose(Failure failure);
  // The same, without waiting to hear whether the peer has stopped.
  [[nodiscard]] Failure name_peer_in(Failure failure) const;
  // For a failure that `is_break`.
  [[nodiscard]] Reconnection::Break describe_break();
  [[nodiscard]] bool has_peer_stopped() const { return has_peer_stopped_; }
  [[nodiscard]] std::uint64_t bytes_carried();

 private:
  // These need `mutex_`.
  std::optional<Bytes> take_message();
  [[nodiscard]] std::span<const std::unique_ptr<rdma::MessageChannel>> own_channels() const;
  void exchange();
  [[nodiscard]] bool is_control_down() const;
  [[nodiscard]] Expected<> check_health();
  std::optional<Abort> await_last_words();
  void sleep(Time until);

  [[nodiscard]] Failure failure_for(const Abort& abort, Cause cause);
  [[nodiscard]] bool any_connection(bool (*test)(const rdma::Connection&)) const;
  void keep_alive(const std::stop_token& stop);

  rdma::ConnectionManager& manager_;
  const rdma::Waiter& waiter_;
  const std::string peer_name_;
  const Clock::duration longest_silence_;
  const Clock::duration heartbeat_;
  const std::optional<DataKey> data_key_;
  bool has_peer_stopped_ = false;
  std::vector<pollfd> watched_;
  std::uint64_t reads_reported_ = 0;
  std::vector<std::unique_ptr<rdma::Connection>> lanes_;

  // Guards what is in the channels, and changes to their list. Held while the owner sleeps in
  // `receive`, which then beats for itself.
  std::mutex mutex_;
  std::vector<std::unique_ptr<rdma::MessageChannel>> channels_;  // Control, then the return path.
  bool has_lent_return_path_ = false;
  std::optional<Time> first_failure_;  // Of any connection.
  Time last_exchange_ = Clock::now();
  std::jthread heartbeat_thread_;
};

}  // namespace verbena::session
