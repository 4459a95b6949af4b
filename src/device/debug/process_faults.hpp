#pragma once

#include <functional>
#include <mutex>

#include "device/debug/fault_plan.hpp"
#include "device/debug/fault_trigger.hpp"

namespace verbena::device::faults {

// The faults of the process as a whole: its port, its locked memory and its connections. Any thread
// may use it, under any lock.
class ProcessFaults final : public Watcher {
 public:
  // Called by a worker when the port has gone down or come back; false if it has lost interest.
  using PortListener = std::function<bool(bool is_up)>;

  // Null if there are no faults.
  static ProcessFaults* instance();
  explicit ProcessFaults(Plan& plan);

  [[nodiscard]] Plan& plan() const { return plan_; }

  // Whether a fault can take the port down, for which the device's threads must run.
  [[nodiscard]] bool may_lose_port() const;
  [[nodiscard]] bool is_port_down() const { return Clock::now() < down_until_.load(); }
  void take_port_down(Clock::time_point until);
  void listen_to_port(PortListener listener);
  // When so many bytes have passed a port of that bandwidth, which all queue pairs share.
  Clock::time_point schedule(std::uint64_t bytes, std::uint64_t rate, Clock::time_point now);

  // Counts a registration, and refuses it or adds its bytes to those that are locked.
  void lock_memory(std::uint64_t bytes, std::uint64_t instead_of = 0);
  void unlock_memory(std::uint64_t bytes);

  // Counts a connection or disconnection, and gives the fault that is due at it, or null.
  const Fault* take(Operation operation);

  void on_wake() override;

 private:
  const Fault* take(Operation operation, std::uint64_t bytes, std::uint64_t to_be_locked);

  Plan& plan_;
  std::atomic<Clock::time_point> down_until_;  // Written under `mutex_`.

  mutable std::mutex mutex_;  // Guards this group.
  std::vector<Trigger> triggers_;
  std::vector<PortListener> new_listeners_;
  Clock::time_point busy_until_;
  std::uint64_t locked_ = 0;
  bool is_fall_untold_ = false;

  std::mutex telling_mutex_;  // Guards the rest, and comes before every other lock.
  std::vector<PortListener> listeners_;
  bool is_told_down_ = false;
};

}  // namespace verbena::device::faults
