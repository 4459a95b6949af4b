#pragma once

// The two shapes of a call on an rdma_cm_id. Both return -1 on failure.

#include <rdma/rdma_cma.h>

#include "device/abi/boundary.hpp"
#include "device/cm/cm_id.hpp"

namespace verbena::device {

// Runs `step` on the id, under the manager's lock.
int with(rdma_cm_id* id, auto step, const char* name = __builtin_FUNCTION()) {
  return minus_one_on_error(
      [&] {
        const auto found = cm::CmId::find(id);
        const auto lock = cm::lock_manager();
        step(*found);
      },
      name);
}

// The same, for a step that ends in an event; it may return false to say that none is due. A
// synchronous id waits for the event, and keeps it.
int with_event(rdma_cm_id* id, auto step, const char* name = __builtin_FUNCTION()) {
  bool waits = false;
  const int result = with(
      id,
      [&](cm::CmId& found) {
        waits = found.is_synchronous();
        if constexpr (std::is_void_v<decltype(step(found))>) {
          step(found);
        } else {
          waits = step(found) && waits;
        }
        if (waits) found.acknowledge_own_event();
      },
      name);
  if (result != 0 || !waits) return result;
  if (rdma_get_cm_event(id->channel, &id->event) != 0) return -1;
  if (id->event->status == 0) return 0;
  errno = id->event->event == RDMA_CM_EVENT_REJECTED ? ECONNREFUSED : std::abs(id->event->status);
  return -1;
}

}  // namespace verbena::device
