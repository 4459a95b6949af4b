#include "migration/source/precopy_sender.hpp"

#include <algorithm>

#include "base/try.hpp"

namespace verbena::migration {

using memory::PageRun;

PrecopySender::PrecopySender(ConnectionGroup& connections, const rdma::Waiter& waiter, Stats& stats,
                             memory::Tracker& tracker, std::span<const memory::Region> regions,
                             std::uint64_t max_bandwidth)
    : connections_(connections),
      waiter_(waiter),
      stats_(stats),
      tracker_(tracker),
      offers_(connections, tracker, regions, max_bandwidth),
      rate_limiter_(max_bandwidth) {}

void PrecopySender::begin_round(const Round& round) {
  stats_.begin_round(round.size, round.dirty_rate);
  connections_.send(round);
}

Result<> PrecopySender::offer(std::uint32_t region, PageRun part) {
  memory::PageSet& dirty = tracker_.dirty(region);
  for (PageRun run = dirty.first_run(part); !run.empty(); run = dirty.first_run(part)) {
    part = PageRun::between(run.end(), part.end());
    while (!run.empty()) {
      if (offers_.is_empty()) VERBENA_TRY(wait_for([&] { return offers_.has_room(); }));
      const std::uint64_t first = run.first;
      VERBENA_TRY(offers_.add(region, run));
      dirty.remove(PageRun::between(first, run.first));
      if (offers_.is_full()) VERBENA_TRY(flush());
    }
  }
  return {};
}

Result<> PrecopySender::flush() {
  if (offers_.is_empty()) return {};
  VERBENA_TRY(sleep_until(rate_limiter_.schedule(offers_.payload(), Clock::now())));
  offers_.queue();
  VERBENA_TRY(send_ready());
  // Offers that wait for credit go nowhere until the channel is polled.
  return wait_for([&] { return connections_.backlog() == 0; });
}

Result<> PrecopySender::send_ready() {
  while (const std::optional<Offer> offer = VERBENA_TRY(offers_.take_ready()))
    connections_.send(*offer);
  return {};
}

Result<> PrecopySender::drain() {
  VERBENA_TRY(flush());
  return wait_for([&] { return offers_.is_idle(); });
}

Result<> PrecopySender::end_round() {
  VERBENA_TRY(drain());
  offers_.end_round();
  return {};
}

Result<> PrecopySender::send(const Message& message) {
  VERBENA_TRY(wait_for([&] { return connections_.backlog() < rdma::MessageChannel::kWindow; }));
  connections_.send(message);
  return {};
}

Result<> PrecopySender::send_state(std::span<const std::byte> state) {
  // The message that ends the state must not pass an offer that is still being sealed.
  VERBENA_TRY(wait_for([&] { return !offers_.has_queued(); }));
  while (!state.empty()) {
    const std::span<const std::byte> part = state.first(std::min(state.size(), kMaxStatePart));
    VERBENA_TRY(sleep_until(rate_limiter_.schedule(part.size(), Clock::now())));
    VERBENA_TRY(send(StatePart{{part.begin(), part.end()}}));
    state = state.subspan(part.size());
  }
  return {};
}

Result<> PrecopySender::sleep_until(Time time) {
  return wait_for([&] { return Clock::now() >= time; }, time);
}

Result<> PrecopySender::wait_for(const std::function<bool()>& is_done, Time check_at) {
  VERBENA_TRY(waiter_.check_cancelled());
  while (!is_done()) {
    const std::optional<Message> message = VERBENA_TRY(step(check_at));
    if (message) return tl::unexpected(connections_.error_for(*message));
  }
  return {};
}

Result<std::optional<Message>> PrecopySender::step(Time until) {
  const Time next_progress = stats_.show_progress();
  VERBENA_TRY(waiter_.check_cancelled());
  if (Clock::now() >= deadline_) return fail(ErrorCode::kNotConverging, "not converging");
  std::optional<Message> message =
      VERBENA_TRY(connections_.receive(std::min({until, next_progress, deadline_})));
  VERBENA_TRY(send_ready());
  const Ack* ack = message ? std::get_if<Ack>(&*message) : nullptr;
  if (ack == nullptr) return message;
  for (const std::uint64_t number : ack->offers) {
    stats_.landed(VERBENA_TRY(offers_.acknowledge(number)));
  }
  return std::nullopt;
}

}  // namespace verbena::migration
