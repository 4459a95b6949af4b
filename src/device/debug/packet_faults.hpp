#pragma once

#include "device/debug/fault_plan.hpp"
#include "device/debug/fault_trigger.hpp"
#include "device/verbs/hooks.hpp"

namespace verbena::device::faults {

// Counts a packet for each of the triggers that concerns it. `sequence` names whose packet it is,
// such as "queue pair 2", and is called only if a fault is due.
PacketFate choose_fate(std::span<Trigger> triggers, Plan& plan, PacketKind kind,
                       std::uint32_t bytes, std::uint32_t track, auto sequence) {
  constexpr std::array kOperationOfKind{kSend,       kWrite,  kRead, kAtomic, kAcknowledgement,
                                        kManagement, kReceive};
  PacketFate fate;
  for (Trigger& trigger : triggers) {
    const Fault& fault = trigger.fault();
    if (!fault.is_for_packets() ||
        (fault.operations & kOperationOfKind[static_cast<std::size_t>(kind)]) == 0 ||
        !trigger.take(bytes, Clock::now()) ||
        !plan.fire(fault, track, concat("at packet ", trigger.count(), " of ", sequence()))) {
      continue;
    }
    if (fault.kind == Kind::kLose) fate.is_lost = true;
    if (fault.kind == Kind::kDuplicate) fate.is_duplicated = true;
    if (fault.kind == Kind::kReorder) fate.is_overtaken = true;
    if (fault.kind == Kind::kCorrupt) fate.flipped_bit = trigger.draw() * UINT32_MAX;
  }
  return fate;
}

}  // namespace verbena::device::faults
