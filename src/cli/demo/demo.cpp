// `verbena demo`: a running, self-checking workload changes process.

#include <algorithm>

#include "cli/demo/pattern.hpp"
#include "cli/demo/roles.hpp"
#include "cli/process.hpp"
#include "memory/features.hpp"

namespace verbena::cli {
namespace {

// The workload keeps its bitmap only when it must: beside write protection, the bitmap would hide
// any page that the protection missed.
Tracking tracking_for(Tracking wanted) {
  if (wanted != Tracking::kAuto) return wanted;
  const memory::Features features = memory::probe_features();
  const bool can_protect = features.asynchronous_protection || features.synchronous_protection;
  return can_protect ? Tracking::kAuto : Tracking::kBitmap;
}

}  // namespace

ExitStatus execute(const DemoCommand& command) {
  choose_link(command.link);
  DemoCommand settled = command;
  settled.size = (command.size + demo::kPageSize - 1) / demo::kPageSize * demo::kPageSize;
  settled.mapping = std::max(command.mapping / demo::kPageSize * demo::kPageSize, settled.size);
  settled.dirty_set = std::min(command.dirty_set, settled.size);
  // A key that the demo makes for itself is only to keep strangers out.
  if (!command.key_file) settled.options.encrypt_pages = false;
  if (command.is_destination) return demo::be_destination(settled);
  settled.tracking = tracking_for(command.tracking);
  return demo::be_source(settled);
}

}  // namespace verbena::cli
