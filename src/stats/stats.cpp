#include "stats/stats.hpp"

#include <fmt/format.h>

#include "base/text.hpp"
#include "memory/size_limit.hpp"

namespace verbena {
namespace {

using Seconds = std::chrono::duration<double>;

constexpr std::chrono::milliseconds kProgressInterval(100);
constexpr std::size_t kLongestHistory = 1000;

}  // namespace

void Stats::connected(const rdma::Connection& connection, Time when) {
  connected_ = when;
  report_.device = connection.domain()->device().name;
  report_.link = connection.link();
  if (options_.device == Device::kAuto) {
    notice(fmt::format("using device {}, {} link", report_.device, report_.link));
  }
}

void Stats::connected(std::string link, Time when) {
  connected_ = when;
  report_.link = std::move(link);
}

void Stats::notice(const std::string& text) const {
  if (options_.on_log) options_.on_log(text);
}

std::optional<std::string> Stats::report_outage(const Failure& cause) const {
  if (!options_.on_outage) return std::nullopt;
  return options_.on_outage({{cause.code, printable(cause.message)}, report_.pages.missing});
}

void Stats::begin_round(std::uint64_t size, std::uint64_t dirty_rate) {
  // A later round counts only if it turns out to move something.
  is_round_counted_ = !first_round_;
  round_began_ = Clock::now();
  if (!first_round_) {
    first_round_ = shown_.when = Clock::now();
    report_.rounds = 1;
  }
  progress_ = {.round = report_.rounds + (is_round_counted_ ? 0 : 1),
               .round_size = size,
               .rate = progress_.rate,
               .dirty_rate = static_cast<double>(dirty_rate)};
}

void Stats::landed(const Tally& step) {
  if (!std::exchange(is_round_counted_, true)) ++report_.rounds;
  report_.pages.normal += step.pages.normal;
  has_advanced_ = true;
  report_.pages.zero += step.pages.zero;
  report_.pages.requested += step.pages.requested;
  report_.bytes.payload += step.payload;
  report_.bytes.saved += step.saved;
  covered_ += step.covered;
  record(step);
  progress_.round_done = std::min(progress_.round_size, progress_.round_done + step.covered);
}

void Stats::record(const Tally& step) {
  if (!first_round_ || report_.rounds > kLongestHistory) return;
  if (report_.history.size() < report_.rounds) {
    report_.history.push_back({.began = round_began_ - connected_.value_or(*first_round_)});
  }
  Pass& pass = report_.history.back();
  pass.duration = Clock::now() - round_began_;
  pass.dirty += step.covered;
  pass.payload += step.payload;
}

Time Stats::show_progress() {
  if (!options_.on_progress || !first_round_ || (paused_ && !postcopy_)) return Time::max();
  const Time now = Clock::now();
  if (now < shown_.when + kProgressInterval) return shown_.when + kProgressInterval;

  const double elapsed = Seconds(now - shown_.when).count();
  const double rate = static_cast<double>(report_.bytes.payload - shown_.payload) / elapsed;
  progress_.rate = progress_.rate == 0 ? rate : (progress_.rate + rate) / 2;
  // Each later round is shorter by the ratio of the dirty rate to the speed.
  const double gain =
      static_cast<double>(covered_ - shown_.covered) / elapsed - progress_.dirty_rate;
  progress_.time_left.reset();
  if (gain >= 1) {
    const double left =
        static_cast<double>(std::min(progress_.round_size - progress_.round_done, kMaxTotalSize));
    progress_.time_left = std::chrono::ceil<std::chrono::milliseconds>(Seconds(left / gain));
  }
  shown_ = {now, report_.bytes.payload, covered_};
  progress_.elapsed = now - connected_.value_or(*first_round_);
  progress_.payload = report_.bytes.payload;
  options_.on_progress(progress_);
  return now + kProgressInterval;
}

void Stats::paused() { paused_ = Clock::now(); }

void Stats::begin_postcopy(std::uint64_t size) {
  if (postcopy_) {
    progress_.round_size = progress_.round_done + size;
    return;
  }
  postcopy_ = Clock::now();
  report_.mode = Mode::kPostcopy;
  begin_round(size);
  progress_.is_postcopy = true;
}

void Stats::stop() {
  if (!stopped_) stopped_ = Clock::now();
}

Report Stats::conclude(Status status, const Expected<>& outcome) {
  stop();
  const Time postcopy = postcopy_.value_or(*stopped_);
  const Time pause = paused_.value_or(postcopy);
  const Time first_round = std::min(first_round_.value_or(pause), pause);
  const Time start = connected_.value_or(first_round);
  report_.phases = {first_round - start, pause - first_round, postcopy - pause,
                    *stopped_ - postcopy};
  report_.total = *stopped_ - start;
  report_.status = status;
  if (status != Status::kCompleted) {
    report_.error = Error{outcome.error().code, printable(outcome.error().message)};
    if (status == Status::kFailed && outcome.error().code == ErrorCode::kCancelled) {
      report_.status = Status::kCancelled;
    }
  }
  return report_;
}

}  // namespace verbena
