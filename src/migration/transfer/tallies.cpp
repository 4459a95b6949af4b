#include "migration/transfer/tallies.hpp"

namespace verbena::migration {

bool is_of_the_state(const Offer& offer, std::span<const memory::Region> regions) {
  return std::ranges::any_of(offer.extents, [&](auto& it) { return it.region == regions.size(); });
}

Tally tally_of(const Offer& offer, std::span<const memory::Region> regions) {
  Tally tally;
  for (const Extent& extent : offer.extents) {
    const std::uint64_t bytes = regions[extent.region].grid.bytes_of(extent.pages).size;
    const bool is_data = extent.kind == Extent::Kind::kData;
    (is_data ? tally.pages.normal : tally.pages.zero) += extent.pages.count;
    tally.payload += is_data ? bytes : 0;
    tally.covered += bytes;
    tally.saved += bytes - extent.encoded_size(bytes);
  }
  return tally;
}

void count_session(const session::Session& session, Report& report) {
  report.bytes.control += session.bytes_carried();
  report.reconnections = session.reconnections();
}

Complete summary_of(const Report& report) {
  const auto count_of = [](auto time) { return static_cast<std::uint64_t>(time.count()); };
  Complete summary{report.pages, report.bytes.payload, count_of(report.faults.blocked)};
  for (const Faults::Bucket& bucket : report.faults.histogram) {
    summary.faults.push_back({count_of(bucket.below), bucket.count});
  }
  return summary;
}

void take_summary(const Complete& summary, Report& report) {
  const auto time_of = [](std::uint64_t count) {
    return std::chrono::nanoseconds(count & INT64_MAX);
  };
  report.pages = summary.pages;
  report.bytes.payload = summary.payload;
  report.faults.blocked = time_of(summary.blocked_nanoseconds);
  for (const Complete::Bucket& bucket : summary.faults) {
    report.faults.histogram.push_back({time_of(bucket.below_nanoseconds), bucket.count});
  }
}

}  // namespace verbena::migration
