#pragma once

#include <functional>
#include <memory>

#include "qemu/rdma/channel.hpp"
#include "stats/stats.hpp"

namespace verbena::qemu {

// For a wait that has lasted this long.
tl::unexpected<Error> silence(Clock::duration patience);

// The QEMU at the other end: its one or two connections, and the waits on them. A wait fails on a
// cancel, on a broken connection, and after the time-out.
class Peer {
 public:
  // `on_wake` is called whenever the manager may have queued a request.
  Peer(rdma::ConnectionManager& manager, const rdma::Waiter& waiter, Stats& stats,
       std::chrono::milliseconds timeout, std::function<void()> on_wake = {});

  // The first carries the stream and RAM; the second is the return path.
  void add(std::unique_ptr<Channel> channel) { channels_.push_back(std::move(channel)); }
  [[nodiscard]] bool has_return_path() const { return channels_.size() == 2; }
  [[nodiscard]] Channel& main() const { return *channels_.front(); }
  [[nodiscard]] Channel& return_path() const { return *channels_.back(); }

  Expected<> await(const std::function<bool()>& is_done) { return await(is_done, timeout_); }
  Expected<> await(const std::function<bool()>& is_done, Clock::duration patience);
  Expected<> sleep_until(Time time, const std::function<bool()>& is_disturbed = {});
  [[nodiscard]] Clock::duration timeout() const { return timeout_; }
  void wake() const { waiter_.wake(); }
  // From here on the migration runs to its end.
  void ignore_cancel() { heeds_cancel_ = false; }
  void heed_cancel() { heeds_cancel_ = true; }
  // The connections close in any order, and the last word comes on the return path.
  void watch_only_return_path() { watches_main_ = false; }
  // Whether QEMU closes a connection within `patience`. A failed queue pair does not end the wait.
  bool hangs_up_within(Clock::duration patience);
  void close_return_path() { channels_.resize(1); }
  // This object is then left with none.
  std::vector<std::unique_ptr<Channel>> take_channels() { return std::exchange(channels_, {}); }

  // For the end that is sending on the channel: each waits for a READY.
  Expected<> send(Channel& channel, Type type, View payload = {});
  Expected<Bytes> ask(Type type, View payload, Type reply);
  // For the end that is receiving on it.
  Expected<> post(Channel& channel, Type type, View payload = {}, std::uint32_t repeat = 1);
  Expected<Message> receive();

  // Tells QEMU that the migration has failed, if it can be told.
  void give_up();
  [[nodiscard]] std::uint64_t bytes_carried() const;

 private:
  [[nodiscard]] Expected<> health() const;

  rdma::ConnectionManager& manager_;
  const rdma::Waiter& waiter_;
  Stats& stats_;
  const std::chrono::milliseconds timeout_;
  const std::function<void()> on_wake_;
  std::vector<std::unique_ptr<Channel>> channels_;
  bool heeds_cancel_ = true;
  bool watches_main_ = true;
  bool watches_health_ = true;
};

}  // namespace verbena::qemu
