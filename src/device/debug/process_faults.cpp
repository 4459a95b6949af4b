#include "device/debug/process_faults.hpp"

#include <algorithm>

#include "device/debug/packet_faults.hpp"
#include "device/debug/trace.hpp"
#include "device/os/diagnostics.hpp"
#include "device/os/errors.hpp"
#include "device/verbs/device.hpp"

namespace verbena::device::faults {
namespace {

struct OwnProcessFaults {
  OwnProcessFaults() {
    if (Plan* plan = Plan::instance()) process = std::make_shared<ProcessFaults>(*plan);
  }
  std::shared_ptr<ProcessFaults> process;
};

const char* name_of(Operation operation) {
  if (operation == kRegister) return "registration";
  return operation == kConnect ? "connection" : "disconnection";
}

}  // namespace

ProcessFaults* ProcessFaults::instance() { return per_process<OwnProcessFaults>().process.get(); }

ProcessFaults::ProcessFaults(Plan& plan) : plan_(plan) {
  for (std::size_t i = 0; i < plan.faults().size(); ++i) {
    const Fault& fault = plan.faults()[i];
    if ((fault.is_process_wide() || (fault.is_for_packets() && fault.queue_pair == 0)) &&
        plan.concerns_this_process(fault)) {
      triggers_.push_back(make_trigger(plan.faults(), i, plan.seed(), 0));
      triggers_.back().start(Clock::now());
    }
  }
}

bool ProcessFaults::may_lose_port() const {
  return std::ranges::any_of(plan_.faults(), [this](const Fault& fault) {
    return fault.kind == Kind::kPortDown && plan_.concerns_this_process(fault);
  });
}

void ProcessFaults::take_port_down(Clock::time_point until) {
  {
    const std::scoped_lock lock(mutex_);
    down_until_ = std::max(down_until_.load(), until);
    is_fall_untold_ = true;
  }
  wake_soon();
}

void ProcessFaults::listen_to_port(PortListener listener) {
  if (!may_lose_port()) return;
  {
    const std::scoped_lock lock(mutex_);
    new_listeners_.push_back(std::move(listener));
  }
  wake_soon();
}

void ProcessFaults::on_wake() {
  const std::scoped_lock telling(telling_mutex_);
  std::unique_lock lock(mutex_);
  const Clock::time_point now = Clock::now();
  for (Trigger& trigger : triggers_) {
    if (trigger.rings(now) && plan_.fire(trigger.fault(), trace::kProcessTrack, "on time")) {
      down_until_ = std::max(down_until_.load(), end_of(trigger.fault(), now));
      is_fall_untold_ = true;
    }
    wake_at(trigger.alarm());
  }
  std::ranges::move(std::exchange(new_listeners_, {}), std::back_inserter(listeners_));
  const bool has_fallen = std::exchange(is_fall_untold_, false);
  const Clock::time_point until = down_until_;
  lock.unlock();

  const auto tell = [this](bool is_up) {
    is_told_down_ = !is_up;
    std::erase_if(listeners_, [is_up](const PortListener& listener) { return !listener(is_up); });
  };
  if (has_fallen && !is_told_down_) tell(false);
  if (is_told_down_ && now >= until) tell(true);
  if (is_told_down_) wake_at(until);
}

Clock::time_point ProcessFaults::schedule(std::uint64_t bytes, std::uint64_t rate,
                                          Clock::time_point now) {
  const std::chrono::duration<double> cost(static_cast<double>(bytes) / static_cast<double>(rate));
  const std::scoped_lock lock(mutex_);
  return busy_until_ = std::max(busy_until_, now) + std::chrono::ceil<Clock::duration>(cost);
}

void ProcessFaults::lock_memory(std::uint64_t bytes, std::uint64_t instead_of) {
  const std::scoped_lock lock(mutex_);
  const std::uint64_t total = locked_ - instead_of + bytes;
  if (const Fault* fault = take(kRegister, bytes, total)) {
    refuse(ENOMEM, fault->kind == Kind::kMemlock
                       ? concat(bytes, " more bytes would make ", total,
                                " locked, and the limit is ", fault->bytes)
                       : concat("the fault '", fault->text, "' says so"));
  }
  locked_ = total;
}

void ProcessFaults::unlock_memory(std::uint64_t bytes) {
  const std::scoped_lock lock(mutex_);
  locked_ -= std::min(locked_, bytes);
}

std::optional<DeviceFaultHooks::ConnectFault> ProcessFaults::on_connect() {
  const std::scoped_lock lock(mutex_);
  const Fault* fault = take(kConnect, 0, 0);
  if (fault == nullptr) return is_port_down() ? std::optional(ConnectFault()) : std::nullopt;
  if (fault->kind != Kind::kConnectTimeout) return ConnectFault{fault->kind == Kind::kReject};
  return ConnectFault{false, fault->time.value_or(Device::instance().settings().connect_timeout)};
}

bool ProcessFaults::holds_time_wait() {
  const std::scoped_lock lock(mutex_);
  return take(kDisconnect, 0, 0) != nullptr;
}

PacketFate ProcessFaults::gate_management_packet(PacketKind kind) {
  const std::scoped_lock lock(mutex_);
  return choose_fate(triggers_, plan_, kind, 0, trace::kProcessTrack,
                     [] { return "the connection manager"; });
}

const Fault* ProcessFaults::take(Operation operation, std::uint64_t bytes,
                                 std::uint64_t to_be_locked) {
  const Fault* due = nullptr;
  for (Trigger& trigger : triggers_) {
    const Fault& fault = trigger.fault();
    if (fault.operations != operation || !trigger.take(bytes, Clock::now())) continue;
    if (due != nullptr || (fault.kind == Kind::kMemlock && to_be_locked <= fault.bytes)) continue;
    if (plan_.fire(fault, trace::kProcessTrack,
                   concat("at ", name_of(operation), " ", trigger.count()))) {
      due = &fault;
    }
  }
  return due;
}

}  // namespace verbena::device::faults

namespace verbena::device {

DeviceFaultHooks* device_fault_hooks() { return faults::ProcessFaults::instance(); }

}  // namespace verbena::device
