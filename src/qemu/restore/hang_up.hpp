#pragma once

// How a restore ends. QEMU hangs up when it is done, but from an RCU callback, which waits for as
// long as an emulated CPU stays in the guest's code: for ever, if that spins with no interrupts.
// And a QEMU that dies hangs up too. So a hang-up is neither needed nor enough for a success.

#include "qemu/rdma/peer.hpp"
#include "qemu/restore/stream_writer.hpp"

namespace verbena::qemu {

// Sends what follows the devices in precopy, and returns once QEMU has taken it and wants no more.
// QEMU's refusal is kRefused; after any other error it may run the guest.
Expected<> end_stream(StreamWriter& stream, Peer& peer);

// After postcopy, a QEMU such as 7.2 aborts if a connection ends before it has hung up itself.
// These two are for that time. The first waits a moment, and says whether leaving is harmless.
bool may_leave(Peer& peer, const Outline& outline);
// Stays until the time-out or a cancel, then leaves, and fails if that was the end of QEMU.
Expected<> leave_regardless(Peer& peer, const Stats& stats);

// The connections to a QEMU that may not be left yet.
class HeldConnections {
 public:
  HeldConnections(std::unique_ptr<rdma::ConnectionManager> manager,
                  std::vector<std::unique_ptr<Channel>> channels)
      : manager_(std::move(manager)), channels_(std::move(channels)) {}

  // It has no deadline, so it is for a process that a signal may end.
  void await_hang_up();

 private:
  std::unique_ptr<rdma::ConnectionManager> manager_;
  std::vector<std::unique_ptr<Channel>> channels_;
};

}  // namespace verbena::qemu
