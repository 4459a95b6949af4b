#include "migration/source/postcopy_sender.hpp"

#include "base/try.hpp"
#include "migration/protocol/bounds.hpp"

namespace verbena::migration {
namespace {

using memory::PageRun;

constexpr std::size_t kMaxHints = 256;
constexpr std::size_t kMaxOpenRequests = 256;
constexpr std::uint64_t kSamples = 16;
constexpr std::size_t kKeysAtOnce = 32;

}  // namespace

PostcopySender::PostcopySender(session::ConnectionGroup& connections, Stats& stats,
                               memory::Tracker& tracker, std::span<const memory::Region> regions,
                               const SendOptions& options, OfferWindow::Terms terms)
    : connections_(connections),
      stats_(stats),
      tracker_(tracker),
      regions_(regions),
      window_(connections, stats, tracker, regions, options, terms) {
  builder_.trust_all();
}

// Left until it is needed, so that it does not lengthen the pause.
Expected<> PostcopySender::find_holes() {
  if (std::exchange(has_found_holes_, true) || tracker_.expects_writes()) return {};
  return tracker_.collect();
}

Expected<> PostcopySender::start_streaming(bool pin_all, bool has_had_break) {
  VERBENA_TRY(find_holes());
  is_wary_ = has_had_break;
  is_streaming_ = true;
  // On a device that pins, an rkey costs locked memory, so a chunk gets one only after a request.
  const bool gives_rkeys =
      builder_.codec().is_plain() && (pin_all || !connections_.domain()->device().pins);
  if (!gives_rkeys) rkey_cursor_.region = UINT32_MAX;
  stats_.begin_postcopy(tracker_.dirty_pages() * memory::page_size());
  return {};
}

Expected<std::optional<Message>> PostcopySender::serve(Time until) {
  VERBENA_TRY(answer_requests());
  bool has_more = false;
  if (is_streaming_) {
    VERBENA_TRY(give_rkeys());
    has_more = VERBENA_TRY(offer_next()) || rkey_cursor_.region < regions_.size();
  }
  std::optional<Message> message = VERBENA_TRY(window_.receive(has_more ? Time() : until));
  if (message && VERBENA_TRY(take(*message))) message.reset();
  return message;
}

Expected<bool> PostcopySender::take(const Message& message) {
  const auto* request = std::get_if<Request>(&message);
  const auto* hint = std::get_if<Hint>(&message);
  if (request == nullptr && hint == nullptr) return false;
  const PageRange& range = request != nullptr ? request->range : hint->range;
  VERBENA_TRY(check_within(regions_, range.region, range.pages));
  if (hints_.size() == kMaxHints) hints_.pop_front();
  hints_.push_back(range);
  if (request == nullptr) return true;
  if (range.pages.count > regions_[range.region].granule_pages()) {
    return violation("a request for more than a page");
  }
  // Only the latest can still be open: the stream has answered the others.
  if (requests_.size() == kMaxOpenRequests) requests_.pop_front();
  requests_.push_back(range);
  return true;
}

// The pages stay owed, since before the commit the source may yet resume. The destination skips
// them.
Expected<> PostcopySender::answer_requests() {
  while (!requests_.empty()) {
    VERBENA_TRY(find_holes());
    if (!window_.has_room()) break;
    PageRange& range = requests_.front();
    VERBENA_TRY(window_.send_urgently(range));
    if (!range.pages.empty()) continue;
    if (is_streaming_ && builder_.codec().is_plain()) {
      const PageRun chunk = builder_.chunk_around(range.region, range.pages.first - 1);
      if (const auto extent = rkey_for(range.region, chunk))
        connections_.send_on_return_path(encode(RemoteKeys{{*extent}}));
    }
    requests_.pop_front();
  }
  return {};
}

Expected<> PostcopySender::give_rkeys() {
  RemoteKeys keys;
  for (std::size_t count = 0; count < kKeysAtOnce && rkey_cursor_.region < regions_.size();
       ++count) {
    const std::uint32_t region = rkey_cursor_.region;
    const std::uint64_t end = regions_[region].grid.all().end();
    const std::uint64_t data =
        tracker_.data(region).first_member(PageRun::between(rkey_cursor_.pages.first, end));
    const std::uint64_t owed = tracker_.dirty(region).first_member(PageRun::between(data, end));
    if (owed >= end) {
      rkey_cursor_ = {region + 1};
      continue;
    }
    const PageRun chunk = builder_.chunk_around(region, owed);
    rkey_cursor_.pages.first = chunk.end();
    if (const auto extent = rkey_for(region, chunk)) keys.extents.push_back(*extent);
  }
  if (!keys.extents.empty()) connections_.send_on_return_path(encode(keys));
  return {};
}

// With an rkey the destination reads without asking: a page of zeros too, and a hole, which in
// shared memory would be allocated. So a chunk that is a quarter zeros gets none: a fault there
// then costs a round trip, but no transfer.
std::optional<Extent> PostcopySender::rkey_for(std::uint32_t index, PageRun chunk) {
  const memory::Region& region = regions_[index];
  const memory::PageSet& data = tracker_.data(index);
  const bool may_read_holes = region.mapping.backing == memory::Backing::kAnonymous &&
                              !connections_.domain()->device().pins;
  if (!may_read_holes && !data.contains(chunk)) return std::nullopt;
  std::uint64_t zeros = 0;
  for (std::uint64_t sample = 0; sample < kSamples; ++sample) {
    // The odd offset keeps the samples from falling in step with a pattern.
    const PageRun page{chunk.first + (sample * chunk.count / kSamples + sample) % chunk.count, 1};
    const auto runs = zeros_.scan(region, data.first_run(page), 1);
    zeros += runs.empty() || runs.front().is_zero ? 1 : 0;
  }
  // Reading a page that the workload had made unreadable may be what broke the last connections.
  if (zeros >= kSamples / 4 || (is_wary_ && !is_readable(index, chunk))) return std::nullopt;
  return builder_.rkey_for(index, chunk);
}

bool PostcopySender::is_readable(std::uint32_t index, PageRun pages) {
  while (!pages.empty()) {
    const auto runs = zeros_.scan(regions_[index], pages, SIZE_MAX);
    if (runs.empty()) return false;
    pages = PageRun::between(runs.back().pages.end(), pages.end());
  }
  return true;
}

// True if there may be more to do at once.
Expected<bool> PostcopySender::offer_next() {
  if (window_.is_held() || !window_.has_room_to_spare()) return false;
  const std::optional<PageRange> stretch = next_stretch();
  if (!stretch) return false;
  VERBENA_TRY(fill_offer(*stretch));
  VERBENA_TRY(window_.submit());
  return !window_.is_held();
}

// A stretch with data gets an offer of its own, so that no huge page is divided between two.
Expected<> PostcopySender::fill_offer(PageRange range) {
  memory::PageSet& owed = tracker_.dirty(range.region);
  const memory::PageSet& data = tracker_.data(range.region);
  if (data.first_run(range.pages).empty()) {
    range.pages = data.first_gap(
        PageRun::between(range.pages.first, regions_[range.region].grid.all().end()));
  }
  for (PageRun run = owed.first_run(range.pages); !run.empty() && !builder_.is_full();
       run = owed.first_run(PageRun::between(run.first, range.pages.end()))) {
    const std::uint64_t first = run.first;
    VERBENA_TRY(builder_.add(range.region, run));
    owed.remove(PageRun::between(first, run.first));
  }
  return {};
}

PageRange PostcopySender::stretch_around(const PageRange& range) const {
  const PageRun stretch = PageRun{range.pages.first, 1}.widened(kStretch / memory::page_size());
  return {range.region, stretch.within(regions_[range.region].grid.all())};
}

// Around the latest fault, and else onwards from there, once round.
std::optional<PageRange> PostcopySender::next_stretch() {
  for (; !hints_.empty(); hints_.pop_back()) {
    stream_cursor_ = stretch_around(hints_.back());
    if (!tracker_.dirty(stream_cursor_.region).first_run(stream_cursor_.pages).empty()) {
      return stream_cursor_;
    }
  }
  for (std::size_t tried = 0; tried <= regions_.size() && !regions_.empty(); ++tried) {
    const std::uint32_t region = stream_cursor_.region;
    const std::uint64_t end = regions_[region].grid.all().end();
    const std::uint64_t owed =
        tracker_.dirty(region).first_member(PageRun::between(stream_cursor_.pages.first, end));
    if (owed < end) return stream_cursor_ = stretch_around({region, {owed, 1}});
    stream_cursor_ = {static_cast<std::uint32_t>((region + 1) % regions_.size())};
  }
  return std::nullopt;
}

}  // namespace verbena::migration
