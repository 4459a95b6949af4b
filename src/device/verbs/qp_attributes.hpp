#pragma once

// The rules of ibv_modify_qp, apart from any queue pair.

#include <infiniband/verbs.h>

#include "device/os/reactor.hpp"

namespace verbena::device {

// The attributes after the change. Refuses what the transition lacks or does not allow.
ibv_qp_attr modified(ibv_qp_type type, const ibv_qp_attr& current, const ibv_qp_attr& wish,
                     int mask);

// The attributes that a transition must have, IBV_QP_STATE included; zero if there is none such.
int required_attributes(ibv_qp_type type, ibv_qp_state from, ibv_qp_state to);

// How long a silent peer is borne; nothing if for ever.
std::optional<Clock::duration> retry_time(std::uint8_t timeout, std::uint8_t retry_count);

// 10, 20, 30, 40, 60, 80, 120 microseconds and so on, with zero for the longest.
inline Clock::duration rnr_delay(std::uint8_t timer) {
  const int step = timer % 32 == 0 ? 32 : timer % 32;
  return std::chrono::microseconds((step % 2 == 0 || step == 1 ? 10 : 15) << (step / 2));
}

}  // namespace verbena::device
