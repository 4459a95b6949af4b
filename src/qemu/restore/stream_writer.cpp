#include "qemu/restore/stream_writer.hpp"

#include "base/try.hpp"

namespace verbena::qemu {

using memory::PageRun;

StreamWriter::StreamWriter(Transport& transport, const SavedGuest& guest, Stats& stats,
                           const SendOptions& options)
    : transport_(transport),
      guest_(guest),
      stats_(stats),
      limits_(options, [&transport] { transport.wake(); }),
      must_decline_postcopy_(options.mode != Mode::kPostcopy),
      rate_limiter_(limits_.max_bandwidth()),
      out_(guest.outline()) {
  for (std::size_t block = 0; block < guest.outline().blocks.size(); ++block) {
    sent_.emplace_back(guest.outline().pages_in(block));
  }
}

Expected<> StreamWriter::flush() {
  VERBENA_TRY(transport_.send(out_.bytes()));
  out_.clear();
  return {};
}

Expected<> StreamWriter::flush_and_confirm() {
  VERBENA_TRY(flush());
  return transport_.await([&] { return transport_.is_ready(); });
}

Bytes StreamWriter::description() const {
  const View saved = guest_.ending().subspan(1);
  if (!saved.empty()) return {saved.begin(), saved.end()};
  constexpr std::string_view kEmpty = "{}";
  Encoder out(guest_.outline());
  out.put(Tag::kDescription);
  out.put(std::uint32_t{kEmpty.size()});
  out.put(std::as_bytes(std::span(kEmpty)));
  return {out.bytes().begin(), out.bytes().end()};
}

Time StreamWriter::next_turn() {
  if (limits_.wants_postcopy() && std::exchange(must_decline_postcopy_, false)) {
    stats_.notice(
        "cannot switch to postcopy, so precopy goes on: QEMU must be told of postcopy at the "
        "start; for a lazy restore, set the mode to postcopy");
  }
  if (const std::uint64_t limit = limits_.max_bandwidth(); limit != rate_limiter_.rate()) {
    next_turn_ = rate_limiter_.set_rate(limit, Clock::now());
  }
  return next_turn_;
}

Expected<> StreamWriter::await_turn(const std::function<bool()>& is_disturbed) {
  while (true) {
    const Time turn = next_turn();
    const auto is_over = [&] {
      return Clock::now() >= turn || next_turn() != turn || (is_disturbed && is_disturbed());
    };
    Expected<> slept = transport_.await(is_over, turn - Clock::now());
    if (!slept && slept.error().code != ErrorCode::kTimedOut) return slept;
    if (next_turn_ == turn) return {};
  }
}

void StreamWriter::mark_sent(std::size_t block, SavedGuest::Stretch stretch, bool is_requested) {
  sent_[block].add(stretch.pages);
  Tally tally{.covered = stretch.pages.count * guest_.outline().page_size};
  (stretch.has_data ? tally.pages.normal : tally.pages.zero) = stretch.pages.count;
  if (is_requested) tally.pages.requested = stretch.pages.count;
  if (stretch.has_data) {
    tally.payload = tally.covered;
    next_turn_ = rate_limiter_.schedule(tally.payload, Clock::now());
  }
  stats_.landed(tally);
}

Expected<std::uint64_t> StreamWriter::add_pages(std::size_t block, PageRun pages, std::size_t limit,
                                                bool is_requested) {
  const std::uint64_t page_size = guest_.outline().page_size;
  while (out_.size() < limit) {
    pages = PageRun::between(sent_[block].first_missing(pages), pages.end());
    if (pages.empty()) break;
    const PageRun fitting = pages.within({pages.first, (limit - out_.size()) / page_size + 1});
    const SavedGuest::Stretch stretch =
        guest_.first_stretch(block, sent_[block].first_gap(fitting));
    VERBENA_TRY(add_stretch(block, stretch));
    mark_sent(block, stretch, is_requested);
    pages = PageRun::between(stretch.pages.end(), pages.end());
  }
  return pages.first;
}

Expected<> StreamWriter::add_stretch(std::size_t block, SavedGuest::Stretch stretch) {
  const PageRun pages = stretch.pages;
  if (!stretch.has_data) {
    for (std::uint64_t page = pages.first; page < pages.end(); ++page) out_.zero_page(block, page);
    return {};
  }
  // Only the first record can carry a name, so the pages lie evenly apart.
  const std::size_t first = out_.data_page(block, pages.first);
  for (std::uint64_t page = pages.first + 1; page < pages.end(); ++page)
    out_.data_page(block, page);
  const std::uint64_t page_size = guest_.outline().page_size;
  payload_in_stream_ += pages.count * page_size;
  return guest_.read(block, pages, out_.at(first), sizeof(Be64) + page_size);
}

}  // namespace verbena::qemu
