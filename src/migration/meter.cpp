#include "migration/meter.hpp"

#include <fmt/format.h>

#include "migration/convergence.hpp"
#include "migration/text.hpp"

namespace verbena::migration {
namespace {

constexpr std::chrono::milliseconds kProgressInterval(100);

}  // namespace

Tally Tally::of(const Offer& offer, std::span<const memory::Region> regions) {
  Tally tally;
  for (const Extent& extent : offer.extents) {
    const std::uint64_t bytes = regions[extent.region].grid.bytes_of(extent.pages).size;
    const bool is_data = extent.kind == Extent::Kind::kData;
    (is_data ? tally.pages.normal : tally.pages.zero) += extent.pages.count;
    tally.payload += is_data ? bytes : 0;
    tally.covered += bytes;
  }
  return tally;
}

void Meter::connected(const rdma::Connection& connection, Time when) {
  connected_ = when;
  report_.device = connection.domain()->device().name;
  report_.link = connection.link();
  if (options_.device == Device::kAuto) {
    notice(fmt::format("using device {}, {} link", report_.device, report_.link));
  }
}

void Meter::notice(const std::string& text) const {
  if (options_.on_notice) options_.on_notice(text);
}

void Meter::link_broke(const Error& cause) const {
  notice(printable(cause.message.substr(0, cause.message.find("; check"))) + "; reconnecting");
}

void Meter::link_restored() {
  ++report_.reconnections;
  notice("the link is back");
}

std::optional<std::string> Meter::report_outage(const Error& cause) const {
  if (!options_.on_outage) return std::nullopt;
  return options_.on_outage({{cause.code, printable(cause.message)}, report_.pages.missing});
}

void Meter::begin_round(const Round& round) {
  // A later round counts only if it turns out to move something.
  is_round_counted_ = !first_round_;
  if (!first_round_) {
    first_round_ = shown_.when = Clock::now();
    report_.rounds = 1;
  }
  progress_ = {.round = report_.rounds + (is_round_counted_ ? 0 : 1),
               .round_size = round.size,
               .rate = progress_.rate,
               .dirty_rate = static_cast<double>(round.dirty_rate)};
}

void Meter::landed(const Tally& offer) {
  if (!std::exchange(is_round_counted_, true)) ++report_.rounds;
  report_.pages.normal += offer.pages.normal;
  has_advanced_ = true;
  report_.pages.zero += offer.pages.zero;
  report_.pages.requested += offer.pages.requested;
  report_.bytes.payload += offer.payload;
  covered_ += offer.covered;
  progress_.round_done = std::min(progress_.round_size, progress_.round_done + offer.covered);
}

Time Meter::show_progress() {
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
  options_.on_progress(progress_);
  return now + kProgressInterval;
}

void Meter::paused() { paused_ = Clock::now(); }

void Meter::begin_postcopy(std::uint64_t size) {
  if (postcopy_) {
    progress_.round_size = progress_.round_done + size;
    return;
  }
  postcopy_ = Clock::now();
  report_.mode = Mode::kPostcopy;
  begin_round({.size = size});
  progress_.is_postcopy = true;
}

Complete Meter::postcopy_summary() const {
  const auto count_of = [](auto time) { return static_cast<std::uint64_t>(time.count()); };
  Complete summary{report_.pages, report_.bytes.payload, count_of(report_.faults.blocked)};
  for (const Faults::Bucket& bucket : report_.faults.histogram) {
    summary.faults.push_back({count_of(bucket.below), bucket.count});
  }
  return summary;
}

void Meter::take_postcopy_summary(const Complete& summary) {
  const auto time_of = [](std::uint64_t count) {
    return std::chrono::nanoseconds(count & INT64_MAX);
  };
  report_.pages = summary.pages;
  report_.bytes.payload = summary.payload;
  report_.faults.blocked = time_of(summary.blocked_nanoseconds);
  for (const Complete::Bucket& bucket : summary.faults) {
    report_.faults.histogram.push_back({time_of(bucket.below_nanoseconds), bucket.count});
  }
}

void Meter::stop() {
  if (!stopped_) stopped_ = Clock::now();
}

Report Meter::conclude(Status status, const Result<>& outcome) {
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

}  // namespace verbena::migration
