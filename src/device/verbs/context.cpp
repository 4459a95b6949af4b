#include "device/verbs/context.hpp"

#include "device/verbs/hooks.hpp"

namespace verbena::device {

void Context::watch_port() {
  DeviceFaultHooks* faults = device_fault_hooks();
  if (faults == nullptr || !faults->may_lose_port()) return;
  lease_.emplace();
  faults->listen_to_port([weak = weak_from_this()](bool is_up) {
    const auto context = weak.lock();
    if (!context) return false;
    context->events_.push(
        {{{.port_num = limits::kPort}, is_up ? IBV_EVENT_PORT_ACTIVE : IBV_EVENT_PORT_ERR}});
    return true;
  });
}

}  // namespace verbena::device
