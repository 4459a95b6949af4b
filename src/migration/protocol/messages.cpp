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
bool is_within_limits(const StateSize& state) { return state.size != 0; }
bool is_within_limits(const auto& /*message*/) { return true; }

struct Annex {
  Offer::Way way = Offer::Way::kRead;
  std::vector<std::uint32_t> compressed_sizes;  // One for each extent.
  std::vector<std::byte> enclosed;
  VERBENA_FIELDS(way, compressed_sizes, enclosed)
};

bool needs_annex(const Offer& offer) {
  return offer.way != Offer::Way::kRead ||
         std::ranges::any_of(offer.extents, [](auto& it) { return it.compressed_size != 0; });
}

Expected<Message> decode_offer(std::span<const std::byte> body) {
  Deserializer in(body);
  Offer offer;
  if (!in.get(offer)) return violation("a malformed message");
  if (Annex annex; !in.is_at_end()) {
    if (!in.get(annex) || !in.is_at_end() ||
        annex.compressed_sizes.size() != offer.extents.size()) {
      return violation("a malformed message");
    }
    for (std::size_t i = 0; i < offer.extents.size(); ++i) {
      offer.extents[i].compressed_size = annex.compressed_sizes[i];
    }
    offer.way = annex.way;
    offer.enclosed = std::move(annex.enclosed);
    if (!needs_annex(offer)) return violation("a malformed message");
  }
  if (!is_within_limits(offer) ||
      offer.enclosed.size() > (offer.way == Offer::Way::kEnclosed ? kMaxEnclosed : 0)) {
    return violation("a message beyond the limits");
  }
  return offer;
}

}  // namespace

std::vector<std::byte> encode(const Message& message) {
  std::vector<std::byte> bytes = session::encode_variant(message, 1);
  const auto* offer = std::get_if<Offer>(&message);
  if (offer == nullptr || !needs_annex(*offer)) return bytes;
  Annex annex{offer->way, {}, offer->enclosed};
  for (const Extent& extent : offer->extents)
    annex.compressed_sizes.push_back(extent.compressed_size);
  Serializer out;
  out.put(annex);
  std::ranges::copy(std::move(out).take(), std::back_inserter(bytes));
  return bytes;
}

Expected<Message> decode(std::span<const std::byte> bytes) {
  if (!bytes.empty() && std::to_integer<std::size_t>(bytes[0]) == Message(Offer()).index() + 1) {
    return decode_offer(bytes.subspan(1));
  }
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
