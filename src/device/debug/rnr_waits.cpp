#include "device/debug/rnr_waits.hpp"

#include <map>
#include <mutex>

#include "device/os/diagnostics.hpp"

namespace verbena::device {
namespace {

struct RnrTotal {
  std::uint64_t requests = 0;
  Clock::duration cost{};
};

// By queue pair. They are kept here so that they can be reported at exit.
struct RnrTotals {
  std::mutex mutex;  // Guards the totals, and comes after a queue pair's.
  std::map<std::string, RnrTotal> unreported;
};

std::string in_milliseconds(Clock::duration time) {
  const auto hundredths = time / std::chrono::microseconds(10);
  return concat(hundredths / 100, ".", hundredths / 10 % 10, hundredths % 10, " ms");
}

void explain_total(const std::string& queue_pair, const RnrTotal& total) {
  explain(queue_pair, " had ", total.requests, total.requests == 1 ? " RNR wait" : " RNR waits",
          ", which on an adapter would take ", in_milliseconds(total.cost), " in all");
}

}  // namespace

void RnrWaits::note(const std::string& queue_pair, bool is_first_refusal, Clock::duration waited,
                    Clock::duration timer) {
  if (queue_pair_.empty()) {
    queue_pair_ = queue_pair;
    explain(queue_pair, ": a request finds no receive at the peer. On an adapter each RNR wait ",
            "takes at least ", in_milliseconds(timer),
            "; post receives sooner, or lower the peer's min_rnr_timer (said once)");
  }
  if (is_first_refusal) latest_cost_ = {};
  // An adapter tries again only each time the timer runs out.
  const Clock::duration cost = (waited / timer + 1) * timer;
  auto& totals = per_process<RnrTotals>();
  const std::scoped_lock lock(totals.mutex);
  RnrTotal& total = totals.unreported[queue_pair_];
  total.requests += is_first_refusal ? 1 : 0;
  total.cost += cost - std::exchange(latest_cost_, cost);
}

void RnrWaits::report() {
  if (queue_pair_.empty()) return;
  auto& totals = per_process<RnrTotals>();
  const std::scoped_lock lock(totals.mutex);
  const auto total = totals.unreported.extract(std::exchange(queue_pair_, {}));
  if (total) explain_total(total.key(), total.mapped());
}

void RnrWaits::report_at_exit() {
  auto& totals = per_process<RnrTotals>();
  // The program may be exiting from a signal handler, in the middle of a call.
  const std::unique_lock lock(totals.mutex, std::try_to_lock);
  if (!lock) return;
  for (const auto& [queue_pair, total] : std::exchange(totals.unreported, {})) {
    explain_total(queue_pair, total);
  }
}

}  // namespace verbena::device
