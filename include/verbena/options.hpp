#pragma once

#include <chrono>
#include <cstdint>
#include <functional>
#include <stop_token>

#include "verbena/report.hpp"

namespace verbena {

enum class Device {
  kAuto,    // The system's RDMA stack if the address belongs to one of its devices, else kSoft.
  kSystem,  // rdma-core: an adapter, or Soft-RoCE.
  kSoft,    // Verbena's own device.
};

// What both ends of a migration can set.
struct Options {
  Device device = Device::kAuto;
  // Registers all memory at the start instead of chunk by chunk. Either end can ask for it.
  bool pin_all = false;
  // Bounds time without progress, and time without converging after the first round. It never
  // ends a migration that is advancing, nor a receiver's wait for its sender.
  std::chrono::milliseconds timeout = std::chrono::seconds(30);
  // Cancels the migration, from any thread and at any time.
  std::stop_token cancel;
  // Called on the migrating thread, about ten times a second, and never during the pause.
  std::function<void(const Progress&)> on_progress;
  // Called on the migrating thread with what an operator should know and is not a failure: the
  // device that was chosen, a stranger that was turned away.
  std::function<void(const std::string&)> on_notice;
};

struct SendOptions : Options {
  // The workload is paused once what remains can be moved within this time.
  std::chrono::microseconds max_downtime = std::chrono::milliseconds(30);
  // In bytes a second; zero is no limit.
  std::uint64_t max_bandwidth = 0;
};

}  // namespace verbena
