// The messages and private data of the native protocol.

#include "fuzz/target.hpp"
#include "migration/protocol/messages.hpp"

namespace verbena::fuzz::native_messages {
namespace {

using namespace migration;
using session::Greeting;
using session::Reply;

void check_private_data(const auto& decoded, View input, std::size_t optional_tail = 0) {
  if (!decoded) return;
  const Bytes again = encode(*decoded);
  const std::size_t size = again.size() - optional_tail;
  require(size <= input.size() && std::ranges::equal(View(again).first(size), input.first(size)),
          "private data encodes to the same bytes, but for its padding");
}

bool run(View input) {
  check_private_data(session::decode_greeting(input), input);
  check_private_data(session::decode_reply(input), input, sizeof(std::uint32_t));
  const Expected<Message> message = decode(input);
  require(!message || std::ranges::equal(encode(*message), input),
          "a message encodes to the same bytes");
  require(session::decode_abort(input).has_value() ==
              (message && std::holds_alternative<Abort>(*message)),
          "the session and the protocol agree on what is an Abort");
  return message.has_value();
}

template <std::size_t... Index>
std::vector<Bytes> blank_messages(std::index_sequence<Index...> /*types*/) {
  return {encode(Message(std::in_place_index<Index>))...};
}

std::vector<Bytes> seeds() {
  auto all = blank_messages(std::make_index_sequence<std::variant_size_v<Message>>());
  all.push_back(encode(Greeting{}));
  all.push_back(encode(Reply{}));
  all.push_back(encode(Regions{.entries = {{.name = "heap", .size = 1 << 20}}}));
  all.push_back(encode(Offer{.extents = {{.pages = {1, 2}, .seal = Seal{}}}}));
  all.push_back(encode(Offer{.extents = {{.pages = {1, 2}}}, .way = Offer::Way::kEnclosed}));
  return all;
}

const bool is_added = add_target("native_messages", {run, seeds});

}  // namespace
}  // namespace verbena::fuzz::native_messages
