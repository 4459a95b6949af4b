#pragma once

#include "fuzz/target.hpp"
#include "qemu/rdma/peer.hpp"
#include "rdma/address.hpp"

namespace verbena::fuzz {

// Longer than libFuzzer waits, so that it reports an end that waits for a time-out.
inline constexpr std::chrono::minutes kQemuPatience(2);

// What either end of QEMU's protocol needs.
struct FalseQemu {
  // Waits for the one buffer, but not for a READY.
  bool post(qemu::Channel& channel, qemu::Type type, View payload = {}, std::uint32_t repeat = 1) {
    return peer.post(channel, type, payload, repeat).has_value();
  }

  Options options;
  Stats meter{options};
  std::unique_ptr<rdma::Waiter> waiter = rdma::Waiter::create({}).value();
  std::unique_ptr<rdma::ConnectionManager> manager =
      rdma::ConnectionManager::open(**rdma::soft_library()).value();
  qemu::Peer peer{*manager, *waiter, meter, kQemuPatience};
};

}  // namespace verbena::fuzz
