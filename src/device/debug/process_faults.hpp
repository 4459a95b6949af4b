#pragma once

#include <mutex>

#include "device/debug/fault_plan.hpp"
#include "device/debug/fault_trigger.hpp"
#include "device/verbs/hooks.hpp"

namespace verbena::device::faults {

// The faults of the process as a whole: its port, its locked memory and its connections. Any thread
// may use it, under any lock.
class ProcessFaults final : public Watcher, public DeviceFaultHooks {
 public:
  // Null if there are no faults.
  static ProcessFaults* instance();
  explicit ProcessFaults(Plan& plan);

  [[nodiscard]] Plan& plan() const { return plan_; }

  [[nodiscard]] bool may_lose_port() const override;
  [[nodiscard]] bool is_port_down() const override { return Clock::now() < down_until_.load(); }
  void listen_to_port(PortListener listener) override;
  void take_port_down(Clock::time_point until);
  // When so many bytes have passed a port of that bandwidth, which all queue pairs share.
  Clock::time_point schedule(std::uint64_t bytes, std::uint64_t rate, Clock::time_point now);

  void lock_memory(std::uint64_t bytes, std::uint64_t instead_of) override;
  void unlock_memory(std::uint64_t bytes) override;

  std::optional<ConnectFault> on_connect() override;
  bool holds_time_wait() override;
  PacketFate gate_management_packet(PacketKind kind) override;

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
