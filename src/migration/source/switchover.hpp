#pragma once

#include <span>
#include <vector>

#include "migration/source/precopy_sender.hpp"

namespace verbena::migration {

// The source's way from precopy into postcopy, on one group of connections: it has the destination
// drop its stale copies. Most are dropped while the workload still runs, so that the pause is
// short.
class Switchover {
 public:
  Switchover(session::ConnectionGroup& connections, PrecopySender& precopy_sender,
             memory::Tracker& tracker, std::span<const memory::Region> regions);

  Expected<> before_pause();
  Expected<> during_pause();

 private:
  void owe_busy_blocks(std::uint32_t region);
  Expected<> collect_last(std::uint32_t region);
  Expected<> declare_stale();

  session::ConnectionGroup& connections_;
  PrecopySender& precopy_sender_;
  memory::Tracker& tracker_;
  const std::span<const memory::Region> regions_;
  std::vector<memory::PageSet> declared_;
};

}  // namespace verbena::migration
