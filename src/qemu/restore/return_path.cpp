#include "qemu/restore/return_path.hpp"

#include <algorithm>

#include <fmt/format.h>

#include "base/try.hpp"
#include "qemu/rdma/peer.hpp"

namespace verbena::qemu {
namespace {

constexpr std::size_t kLongestRequest = 128 << 10;
constexpr std::size_t kMaxRequests = 4096;

struct ReplyHeader {
  Be16 kind;
  Be16 size;
};

struct PageRequest {
  Be64 offset;
  Be32 size;
};

}  // namespace

Expected<> ReturnPath::check_no_verdict() const {
  if (verdict_) return fail(ErrorCode::kPeerFailed, "it reported an error");
  return {};
}

Expected<> ReturnPath::await_answer(std::uint32_t ping) {
  VERBENA_TRY(listen_until([&] { return has_answered(ping) || verdict_; }));
  return check_no_verdict();
}

Expected<bool> ReturnPath::await_verdict() {
  VERBENA_TRY(listen_until([&] { return verdict_.has_value(); }));
  return verdict_ == 0;
}

Expected<> ReturnPath::listen_until(const std::function<bool()>& has_heard) {
  const Time deadline = Clock::now() + transport_.timeout();
  for (; !has_heard(); requests_.clear()) {
    // Other replies do not extend the wait.
    if (Clock::now() >= deadline) return silence(transport_.timeout());
    VERBENA_TRY(transport_.await([&] { return transport_.has_replies(); }));
    VERBENA_TRY(listen());
  }
  return {};
}

Expected<> ReturnPath::listen() {
  if (!transport_.has_replies()) return {};
  const Bytes more = VERBENA_TRY(transport_.take_replies());
  unread_.insert(unread_.end(), more.begin(), more.end());
  View rest = unread_;
  while (const auto header = record_at<ReplyHeader>(rest)) {
    if (rest.size() < sizeof *header + header->size.value()) break;
    const View payload = rest.subspan(sizeof *header, header->size.value());
    VERBENA_TRY(take_reply(Reply{header->kind.value()}, payload));
    rest = rest.subspan(sizeof *header + payload.size());
  }
  unread_.erase(unread_.begin(), unread_.end() - std::ssize(rest));
  return verdict_ ? Expected<>() : transport_.ask_for_replies();
}

Expected<> ReturnPath::take_reply(Reply kind, View payload) {
  const std::optional<Be32> number = record_at<Be32>(payload);
  switch (kind) {
    case Reply::kShut:
      verdict_ = number.value_or(1).value();
      return {};
    case Reply::kPong:
      if (number) last_pong_ = number->value();
      return {};
    case Reply::kRequestNamingBlock:
    case Reply::kRequest:
      return take_request(kind, payload);
    case Reply::kSwitchoverAck:
      return {};
  }
  return violation("an unknown message on the return path");
}

Expected<> ReturnPath::take_request(Reply kind, View payload) {
  const std::optional<PageRequest> request = record_at<PageRequest>(payload);
  if (!request || requests_.size() == kMaxRequests) return violation("impossible page requests");
  if (kind == Reply::kRequestNamingBlock) {
    const View name = payload.subspan(std::min(sizeof *request + 1, payload.size()));
    const auto block = std::ranges::find_if(
        outline_.blocks, [&](const Block& known) { return known.name == text_of(name); });
    if (block == outline_.blocks.end()) {
      return fail(ErrorCode::kRefused,
                  fmt::format("QEMU needs a RAM block '{}' that the saved guest lacks; end it, and "
                              "start another with the same devices as the guest was saved with",
                              text_of(name)));
    }
    named_block_ = block - outline_.blocks.begin();
  }
  const memory::ByteRange range{request->offset.value(), request->size.value()};
  const std::uint64_t size = named_block_ ? outline_.blocks[*named_block_].size : 0;
  if (range.offset >= size || range.size > std::min(size - range.offset, kLongestRequest)) {
    return violation("a request for pages outside the guest's RAM");
  }
  requests_.push_back(
      {*named_block_, memory::PageGrid{outline_.page_size, 0, size}.pages_touching(range)});
  return {};
}

}  // namespace verbena::qemu
