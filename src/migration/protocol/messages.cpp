#include "migration/protocol/messages.hpp"

#include <bit>

#include <fmt/format.h>

#include "base/serialize.hpp"

namespace verbena::migration {
namespace {

constexpr std::uint32_t kMagic = 0x5652424e;  // "VRBN"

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
bool is_within_limits(const Abort& abort) { return abort.text.size() <= kMaxErrorText; }
bool is_within_limits(const auto& /*message*/) { return true; }

template <std::size_t Index = 0>
Result<Message> decode_body(std::uint8_t type, Decoder& decoder) {
  if constexpr (Index == std::variant_size_v<Message>) {
    return violation("a message of an unknown type");
  } else {
    if (type != Index + 1) return decode_body<Index + 1>(type, decoder);
    std::variant_alternative_t<Index, Message> body;
    if (!decoder.get(body) || !decoder.is_at_end()) return violation("a malformed message");
    if (!is_within_limits(body)) return violation("a message beyond the limits");
    return Message(std::move(body));
  }
}

std::vector<std::byte> encode_private_data(const auto& body) {
  Encoder encoder;
  encoder.put(kMagic);
  encoder.put(kProtocolVersion);
  encoder.put(body);
  return std::move(encoder).take();
}

template <class Body>
Result<Body> decode_private_data(std::span<const std::byte> bytes) {
  Decoder decoder(bytes);
  std::uint32_t magic = 0;
  std::uint16_t version = 0;
  const bool is_verbena = decoder.get(magic) && magic == kMagic && decoder.get(version);
  if (is_verbena && version != kProtocolVersion) {
    return fail(ErrorCode::kUnsupported,
                fmt::format("it speaks version {} of the protocol, and this end version {}; run "
                            "the same release of Verbena at both ends",
                            version, kProtocolVersion));
  }
  if (Body body{}; is_verbena && decoder.get(body)) return body;
  return fail(ErrorCode::kRefused, "it does not speak Verbena's protocol");
}

}  // namespace

std::vector<std::byte> encode(const Message& message) {
  Encoder encoder;
  encoder.put(static_cast<std::uint8_t>(message.index() + 1));
  std::visit([&](const auto& body) { encoder.put(body); }, message);
  return std::move(encoder).take();
}

Result<Message> decode(std::span<const std::byte> bytes) {
  Decoder decoder(bytes);
  std::uint8_t type = 0;
  if (!decoder.get(type)) return violation("an empty message");
  return decode_body(type, decoder);
}

std::vector<std::byte> encode(const Greeting& greeting) { return encode_private_data(greeting); }
std::vector<std::byte> encode(const Reply& reply) { return encode_private_data(reply); }

Result<Greeting> decode_greeting(std::span<const std::byte> bytes) {
  return decode_private_data<Greeting>(bytes);
}

Result<Reply> decode_reply(std::span<const std::byte> bytes) {
  return decode_private_data<Reply>(bytes);
}

tl::unexpected<Error> violation(std::string_view what) {
  return fail(ErrorCode::kPeerFailed, fmt::format("the peer broke the protocol: it sent {}", what));
}

}  // namespace verbena::migration
