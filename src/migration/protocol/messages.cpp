#include "migration/protocol/messages.hpp"

#include <bit>

namespace verbena::migration {
namespace {

bool is_within_limits(const Hello& hello) {
  return std::has_single_bit(hello.page_size) && hello.page_size >= kMinPageSize &&
         hello.page_size <= kMaxPageSize && hello.region_count <= kMaxRegions;
}

bool is_within_limits(const Regions& regions) {
  return !regions.entries.empty() && regions.entries.size() <= kMaxRegionsPerMessage &&
         std::ranges::all_of(regions.entries, [](const RegionEntry& entry) {
           return entry.name.size() <= kMaxNameSize && entry.size <= kMaxTotalSize;
         });
}

bool is_within_limits(const Welcome& welcome) {
  return welcome.lanes >= 1 && welcome.lanes <= kMaxLanes &&
         welcome.obstacle.size() <= kMaxErrorText;
}

// Neither empty nor wrapping round.
bool is_sound(const memory::PageRun& pages) { return pages.end() > pages.first; }

template <class T>
bool are_sound(const std::vector<T>& runs, std::size_t most) {
  return !runs.empty() && runs.size() <= most && std::ranges::all_of(runs, is_sound, &T::pages);
}

bool is_within_limits(const Offer& offer) { return are_sound(offer.extents, kMaxExtents); }
bool is_within_limits(const RemoteKeys& keys) { return are_sound(keys.extents, kMaxExtents); }
bool is_within_limits(const Stale& stale) { return are_sound(stale.ranges, kMaxRanges); }
bool is_within_limits(const Request& request) { return is_sound(request.range.pages); }
bool is_within_limits(const Hint& hint) { return is_sound(hint.range.pages); }
bool is_within_limits(const Complete& complete) { return complete.faults.size() <= kMaxBuckets; }
bool is_within_limits(const Ack& ack) { return ack.offers.size() <= kMaxOffersInFlight; }
bool is_within_limits(const StatePart& part) { return part.bytes.size() <= kMaxStatePart; }
bool is_within_limits(const Label& label) { return label.name.size() <= kMaxNameSize; }
bool is_within_limits(const Abort& abort) { return abort.text.size() <= kMaxErrorText; }
bool is_within_limits(const auto& /*message*/) { return true; }

}  // namespace

std::vector<std::byte> encode(const Message& message) {
  return session::encode_variant(message, 1);
}

Expected<Message> decode(std::span<const std::byte> bytes) {
  return session::decode_variant<Message>(bytes, 1,
                                          [](const auto& body) { return is_within_limits(body); });
}

Expected<std::optional<Message>> decode_received(
    const Expected<std::optional<session::Bytes>>& received) {
  if (!received) return tl::unexpected(received.error());
  if (!*received) return std::nullopt;
  return decode(**received);
}

}  // namespace verbena::migration
