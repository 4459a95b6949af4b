#pragma once

#include <chrono>
#include <cstdint>
#include <functional>
#include <optional>
#include <stop_token>
#include <string>

#include "verbena/key.hpp"
#include "verbena/report.hpp"
#include "verbena/steering.hpp"

namespace verbena {

enum class Device {
  kAuto,    // The system's RDMA stack if the address belongs to one of its devices, else kSoft.
  kSystem,  // rdma-core: an adapter, or Soft-RoCE.
  kSoft,    // Verbena's own device.
};

// How Verbena's own device reaches its peer.
enum class Link {
  kAuto,  // As VERBENA_LINK says; without that, by shared memory within a host, and else by TCP.
  kRoce,  // By RoCE v2 on UDP, so the peer may be on a kernel's RDMA stack. Device::kAuto is kSoft.
};

// A link that has stayed broken for the time-out, in postcopy.
struct Outage {
  Error cause;
  std::uint64_t missing_pages = 0;  // As far as this end knows.
};

// What both ends of a migration can set.
//
// The `on_` hooks are called one at a time, on the thread that called `send` or `receive`. In
// postcopy, that thread may be waiting for a page, so the destination uses one of the engine's,
// even while `Destination::resume` runs. A Migration has its own rules.
struct Options {
  Device device = Device::kAuto;
  // Postcopy needs the consent of both ends, because losing the source then loses the workload.
  // At the destination, kAuto and kPostcopy both give it. At the source,
  // `Steering::start_postcopy` does too.
  Mode mode = Mode::kPrecopy;
  // With a key, each end proves to the other that it holds it, and all that travels is encrypted.
  std::optional<Key> key;
  // Clear it at both ends to let pages travel plain and uncopied, on a fabric that you trust.
  bool encrypt_pages = true;
  // Allows an address beyond loopback without a key, which is the only way to reach a QEMU there.
  bool insecure = false;
  // Registers all memory at the start instead of chunk by chunk. Either end can ask for it.
  bool pin_all = false;
  // Bounds time without progress, which includes reconnecting, and time without converging after
  // the first round. It never ends a migration that is advancing, nor a receiver's wait for its
  // sender.
  std::chrono::milliseconds timeout = std::chrono::seconds(30);
  // Cancels the migration, from any thread. Once postcopy has begun, it only ends an outage.
  std::stop_token cancel;
  // Called about ten times a second, and never during the pause.
  std::function<void(const Progress&)> on_progress;
  // The log. It gets one printable line for what an operator should know and is not a failure: the
  // device that was chosen, a stranger that was turned away, a broken link.
  std::function<void(const std::string&)> on_log;
  // Returns the address at which to try for another time-out: the source connects to it and the
  // destination listens on it. An empty one keeps the old. With none, or no hook, this end gives
  // up.
  std::function<std::optional<std::string>(const Outage&)> on_outage;
  Link link = Link::kAuto;
  // Compresses pages that shrink, unless the link is faster than that. Either end can ask for it.
  // The sizes on the wire then say more about the pages; see docs/security.md.
  bool compress = false;
};

struct SendOptions : Options {
  // The workload is paused once what remains can be moved within this time. Where round trips, the
  // scan and verification alone take longer, it is paused when rounds stop gaining, and the log
  // says so.
  std::chrono::microseconds max_downtime = std::chrono::milliseconds(30);
  // In bytes a second; zero is no limit. Pages that a fault waits for in postcopy are exempt.
  std::uint64_t max_bandwidth = 0;
  // Compares the paused memory with a checksum of each page as it was sent, and sends again what
  // differs. This finds writes that no tracker sees, but the pause grows by a read of all the data.
  bool verify = false;
  // Lets any thread change the two limits, or switch to postcopy, while the migration runs.
  std::optional<Steering> steering;
};

}  // namespace verbena
