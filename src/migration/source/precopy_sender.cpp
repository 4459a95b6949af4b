#include "migration/source/precopy_sender.hpp"

#include <algorithm>

#include "base/try.hpp"

namespace verbena::migration {

using memory::PageRun;

PrecopySender::PrecopySender(session::ConnectionGroup& connections, Stats& stats,
                             memory::Tracker& tracker, std::span<const memory::Region> regions,
                             const SendOptions& options, OfferWindow::Terms terms)
    : connections_(connections),
      stats_(stats),
      tracker_(tracker),
      window_(connections, stats, tracker, regions, options, terms) {}

void PrecopySender::begin_round(const Round& round) {
  window_.follow_limit();  // A hook may just have changed it.
  if (round.is_paused) window_.begin_pushing();
  stats_.begin_round(round.size, round.dirty_rate);
  connections_.send(encode(round));
}

Expected<> PrecopySender::offer(std::uint32_t region, PageRun part,
                                const std::function<bool()>& should_stop) {
  memory::PageSet& dirty = tracker_.dirty(region);
  for (PageRun run = dirty.first_run(part); !run.empty(); run = dirty.first_run(part)) {
    part = PageRun::between(run.end(), part.end());
    while (!run.empty()) {
      if (builder_.is_empty()) VERBENA_TRY(wait_for([&] { return window_.has_room(); }));
      const std::uint64_t first = run.first;
      VERBENA_TRY(builder_.add(region, run));
      dirty.remove(PageRun::between(first, run.first));
      if (!builder_.is_full()) continue;
      VERBENA_TRY(flush());
      if (should_stop && should_stop()) return {};
    }
  }
  return {};
}

Expected<> PrecopySender::flush() {
  if (builder_.is_empty()) return {};
  VERBENA_TRY(window_.submit());
  // Offers that wait for credit go nowhere until the channel is polled.
  return wait_for([&] { return !window_.is_held() && connections_.backlog() == 0; });
}

Expected<> PrecopySender::drain() {
  VERBENA_TRY(flush());
  return wait_for([&] { return window_.is_idle(); });
}

Expected<> PrecopySender::end_round() {
  VERBENA_TRY(drain());
  builder_.end_round();
  return {};
}

Expected<> PrecopySender::send(const Message& message) {
  VERBENA_TRY(wait_for([&] { return connections_.backlog() < rdma::MessageChannel::kWindow; }));
  connections_.send(encode(message));
  return {};
}

Expected<> PrecopySender::sleep_until(Time time) {
  return wait_for([&] { return Clock::now() >= time; }, time);
}

Expected<> PrecopySender::wait_for(const std::function<bool()>& is_done, Time check_at) {
  VERBENA_TRY(connections_.waiter().check_cancelled());
  while (!is_done()) {
    const std::optional<Message> message = VERBENA_TRY(step(check_at));
    if (message) return out_of_turn();
  }
  return {};
}

Expected<std::optional<Message>> PrecopySender::step(Time until) {
  VERBENA_TRY(connections_.waiter().check_cancelled());
  if (Clock::now() >= deadline_) return fail(ErrorCode::kNotConverging, "not converging");
  return window_.receive(std::min(until, deadline_));
}

}  // namespace verbena::migration
