#pragma once

#include <memory>
#include <mutex>
#include <thread>

#include "base/unique_fd.hpp"
#include "memory/postcopy/placer.hpp"

namespace verbena::memory {

// A thread that reads a placer's events while no page can be fetched. Without one, a discard or a
// touch of a zero page would wait too, and the wait for a missing page would go untimed. It starts
// idle, so that it can be had before the commit.
class OutageFaultHandler {
 public:
  static Expected<std::unique_ptr<OutageFaultHandler>> create(Placer& placer);
  OutageFaultHandler(Placer& placer, UniqueFd change);

  // After false, it reads no further event.
  void set_active(bool is_active);

 private:
  void serve(const std::stop_token& stop);

  Placer& placer_;
  const UniqueFd change_;  // An eventfd.
  std::mutex mutex_;       // Guards the next, and is held while events are read.
  bool is_active_ = false;
  std::jthread thread_;
};

}  // namespace verbena::memory
