#include "migration/source/precopy_rounds.hpp"

#include <fmt/format.h>

#include "base/text.hpp"
#include "base/try.hpp"
#include "errors/guarded.hpp"
#include "memory/tracking/pins.hpp"

namespace verbena::migration {
namespace {

using memory::PageRun;
using Verdict = Convergence::Verdict;

// The last scan goes in parts of this size, so that one travels while the next is scanned.
constexpr std::uint64_t kScanPart = 256 << 20;
constexpr std::chrono::milliseconds kDirtyRateSample(20);

}  // namespace

PrecopyRounds::PrecopyRounds(memory::Tracker& tracker, std::span<const memory::Region> regions,
                             Stats& stats, const Source& source, const SendOptions& options)
    : tracker_(tracker),
      regions_(regions),
      stats_(stats),
      source_(source),
      options_(options),
      convergence_(options) {
  if (options.verify && options.mode != Mode::kPostcopy) tracker.distrust(std::nullopt);
}

// A pin does harm only if it was there when its page was protected, and still is when the page has
// been copied. So one look between each scan and the copies that follow finds every such pin.
Expected<> PrecopyRounds::look_for_pins() {
  if (!tracker_.uses_protection() || source_.reports_pinned_writes || options_.verify) return {};
  std::vector<memory::PinSign> signs = VERBENA_TRY(memory::find_pin_signs(rdma::OwnPins::total));
  if (rdma::is_soft_device_preloaded()) {
    signs.push_back({"the program may have registered memory with Verbena's device"});
  }
  std::string logged;
  for (const memory::PinSign& sign : signs) {
    if (!tracker_.distrust(sign.memory) || std::exchange(logged, sign.cause) == sign.cause)
      continue;
    stats_.notice(fmt::format(
        "{}, and write protection does not see writes through pinned pages; so {} will be "
        "verified in the pause, which takes longer; to avoid that, report such writes through "
        "collect_dirty and set reports_pinned_writes",
        sign.cause, sign.memory ? "those buffers" : "all memory"));
    if (!sign.memory) break;
  }
  return {};
}

Expected<bool> PrecopyRounds::converge(PrecopySender& precopy_sender,
                                       const std::optional<std::string>& postcopy_obstacle) {
  postcopy_obstacle_ = postcopy_obstacle;
  convergence_.start({.throttle = source_.throttle != nullptr,
                      .postcopy = options_.mode == Mode::kAuto && !postcopy_obstacle},
                     precopy_sender.window().room_to_push());
  left_by_last_round_ = 0;
  Expected<Verdict> verdict = Verdict::kAnotherRound;
  while (verdict == Verdict::kAnotherRound || verdict == Verdict::kThrottle) {
    if (verdict == Verdict::kThrottle) source_.throttle(convergence_.share());
    follow_steering(precopy_sender);
    verdict = is_told_to_switch_ ? Verdict::kSwitch : run_round(precopy_sender);
  }
  precopy_sender.set_deadline(Time::max());
  if (verdict == Verdict::kPause) warn_of_long_pause();
  if (verdict == Verdict::kPause || verdict == Verdict::kSwitch) return verdict == Verdict::kPause;
  if (!verdict && verdict.error().code != ErrorCode::kNotConverging) {
    return tl::unexpected(verdict.error());
  }
  return tl::unexpected(VERBENA_TRY(explain_divergence(precopy_sender)));
}

void PrecopyRounds::follow_steering(PrecopySender& precopy_sender) {
  convergence_.set_limits(limits_.max_downtime(), limits_.max_bandwidth(), Clock::now());
  const bool is_asked = limits_.wants_postcopy();
  is_told_to_switch_ = is_asked && !postcopy_obstacle_;
  precopy_sender.set_deadline(is_told_to_switch_ ? Time::max() : convergence_.deadline());
  if (is_asked && postcopy_obstacle_ && !std::exchange(has_declined_switch_, true)) {
    stats_.notice("cannot switch to postcopy, so precopy goes on: " + *postcopy_obstacle_);
  }
}

void PrecopyRounds::lift_throttle() {
  if (convergence_.share() < 1) call_resume([this] { source_.throttle(1); }, options_);
}

Expected<Verdict> PrecopyRounds::run_round(PrecopySender& precopy_sender) {
  VERBENA_TRY(look_for_pins());
  const Time start = Clock::now();
  const std::uint64_t payload_before = stats_.report().bytes.payload;
  const std::uint64_t saved_before = stats_.report().bytes.saved;
  precopy_sender.begin_round(next_round(false));
  // It goes last, when all that is slow only at first has happened.
  const std::optional<PageRange> probe =
      tracker_.expects_writes() && convergence_.wants_latency() ? last_dirty_page() : std::nullopt;
  VERBENA_TRY(offer_dirty(precopy_sender, probe));
  VERBENA_TRY(precopy_sender.drain());
  if (is_told_to_switch_) {
    // What is found now is dropped at the destination before the pause, and not during it.
    if (tracker_.expects_writes()) VERBENA_TRY(tracker_.collect());
    return Verdict::kSwitch;
  }
  const Seconds moving = Clock::now() - start;
  if (probe) VERBENA_TRY(time_one_page(precopy_sender, *probe));
  VERBENA_TRY(precopy_sender.end_round());
  if (!tracker_.expects_writes()) return Verdict::kPause;

  const Time landed = Clock::now();
  VERBENA_TRY(tracker_.collect());
  // A dirty page may turn out to be zeros. It counts in what is left, so it counts when it is done.
  const std::uint64_t moved =
      std::max(stats_.report().bytes.payload - payload_before, left_by_last_round_);
  left_by_last_round_ = dirty_data_bytes();
  const Time now = Clock::now();
  const bool was_probe_alone = probe && moved <= memory::page_size();
  follow_steering(precopy_sender);
  const Verdict verdict =
      convergence_.handle_round({.moved = moved,
                                 .remaining = left_by_last_round_,
                                 .moving = was_probe_alone ? landed - start : moving,
                                 .scanning = now - landed,
                                 .verifying = tracker_.checksums().time_to_compare(),
                                 .saved = stats_.report().bytes.saved - saved_before},
                                now);
  return is_told_to_switch_ && verdict != Verdict::kPause ? Verdict::kSwitch : verdict;
}

// Offers every dirty page but the probe, unless it is told to switch on the way.
Expected<> PrecopyRounds::offer_dirty(PrecopySender& precopy_sender,
                                      const std::optional<PageRange>& probe) {
  const auto offer = [&](std::uint32_t region, PageRun part) -> Expected<> {
    if (is_told_to_switch_) return {};
    return precopy_sender.offer(region, part, [&] {
      follow_steering(precopy_sender);
      return is_told_to_switch_;
    });
  };
  for (std::uint32_t region = 0; region < regions_.size(); ++region) {
    PageRun rest = regions_[region].grid.all();
    if (probe && probe->region == region) {
      VERBENA_TRY(offer(region, {0, probe->pages.first}));
      rest = PageRun::between(probe->pages.end(), rest.end());
    }
    VERBENA_TRY(offer(region, rest));
  }
  return {};
}

std::optional<PageRange> PrecopyRounds::last_dirty_page() const {
  for (auto region = static_cast<std::uint32_t>(regions_.size()); region-- > 0;) {
    PageRun last;
    tracker_.dirty(region).for_each_run(regions_[region].grid.all(), [&](PageRun dirty) {
      tracker_.data(region).for_each_run(dirty, [&](PageRun run) { last = run; });
    });
    if (!last.empty()) return PageRange{region, {last.end() - 1, 1}};
  }
  return std::nullopt;
}

Expected<> PrecopyRounds::time_one_page(PrecopySender& precopy_sender, const PageRange& page) {
  const std::uint64_t payload_before = stats_.report().bytes.payload;
  VERBENA_TRY(precopy_sender.offer(page.region, page.pages));
  VERBENA_TRY(precopy_sender.flush());  // It may wait for the bandwidth limit.
  const Time sent = Clock::now();
  VERBENA_TRY(precopy_sender.drain());
  // A page of zeros is acknowledged without a READ, and so in half the time.
  const bool was_read = stats_.report().bytes.payload != payload_before;
  convergence_.handle_latency((Clock::now() - sent) * (was_read ? 1 : 2));
  return {};
}

void PrecopyRounds::warn_of_long_pause() const {
  const Convergence::Pause& pause = convergence_.expected_pause();
  if (pause.total() <= convergence_.max_downtime()) return;
  stats_.notice(fmt::format(
      "the pause will take about {}, not {}, and further rounds cannot shorten it: {} go to round "
      "trips, {} to the scan for dirty pages, and {} to verification",
      duration_text(pause.total()), duration_text(convergence_.max_downtime()),
      duration_text(pause.round_trips), duration_text(pause.scanning),
      duration_text(pause.verifying)));
}

Expected<> PrecopyRounds::offer_rest(PrecopySender& precopy_sender) {
  precopy_sender.begin_round(next_round(true));
  VERBENA_TRY(tracker_.begin_last());
  if (!tracker_.needs_last_scan()) return {};
  for (std::uint32_t region = 0; region < regions_.size(); ++region) {
    const memory::PageGrid& grid = regions_[region].grid;
    for (PageRun part; part.end() < grid.all().end();) {
      // Holes are quick to scan, so they do not count.
      const std::uint64_t data =
          tracker_.data(region).first_member(PageRun::between(part.end(), grid.all().end()));
      const std::uint64_t unit = kScanPart / grid.page_size;
      part = PageRun::between(part.end(), PageRun{data, 1}.widened(unit).end());
      // Pushes are few, so each is filled.
      if (part.first != 0 && !precopy_sender.window().is_pushing())
        VERBENA_TRY(precopy_sender.flush());
      VERBENA_TRY(tracker_.collect_last(region, part.within(grid.all())));
      VERBENA_TRY(precopy_sender.offer(region, part.within(grid.all())));
    }
  }
  return precopy_sender.flush();
}

// A long round hides the dirty rate, since a page counts once however often it is written. So a
// short sample is taken.
Expected<Failure> PrecopyRounds::explain_divergence(PrecopySender& precopy_sender) {
  VERBENA_TRY(tracker_.collect());
  const Time start = Clock::now();
  for (std::size_t region = 0; region < regions_.size(); ++region) {
    tracker_.dirty(region).remove(regions_[region].grid.all());
  }
  // What was dirty is forgotten now, so a break must not lead to another try.
  std::ignore = precopy_sender.sleep_until(start + kDirtyRateSample);
  VERBENA_TRY(tracker_.collect());
  const double sampled =
      static_cast<double>(dirty_data_bytes()) / Seconds(Clock::now() - start).count();
  return Failure{
      ErrorCode::kNotConverging,
      fmt::format(
          "not converging after {}: the dirty rate is at least {}/s and the bandwidth "
          "{}/s, so the pause would take {}, not {}; slow the workload, or allow more "
          "downtime, more bandwidth or postcopy",
          duration_text(options_.timeout), size_text(std::max(sampled, convergence_.dirty_rate())),
          size_text(convergence_.bandwidth()), duration_text(convergence_.expected_pause().total()),
          duration_text(convergence_.max_downtime()))};
}

std::uint64_t PrecopyRounds::dirty_bytes() const {
  std::uint64_t bytes = 0;
  for (std::size_t region = 0; region < regions_.size(); ++region) {
    const memory::PageGrid& grid = regions_[region].grid;
    tracker_.dirty(region).for_each_run(grid.all(),
                                        [&](PageRun run) { bytes += grid.bytes_of(run).size; });
  }
  return bytes;
}

std::uint64_t PrecopyRounds::dirty_data_bytes() const {
  std::uint64_t pages = 0;
  for (std::size_t region = 0; region < regions_.size(); ++region) {
    pages += tracker_.dirty(region).count_shared(tracker_.data(region));
  }
  return pages * memory::page_size();
}

Round PrecopyRounds::next_round(bool is_paused) const {
  if (is_paused) return {.is_paused = true};
  return {.size = dirty_bytes(),
          .dirty_rate = static_cast<std::uint64_t>(std::min(convergence_.dirty_rate(), 1e18))};
}

}  // namespace verbena::migration
