#include "qemu/restore/page_server.hpp"

#include <algorithm>

#include <fmt/format.h>

#include "base/try.hpp"

namespace verbena::qemu {
namespace {

using memory::PageRun;

// A request waits behind one message at most, and QEMU places each page with a system call.
constexpr std::size_t kBackgroundMessage = 128 << 10;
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

Expected<> PageServer::run() {
  Channel& main = peer_.main();
  Channel& return_path = peer_.return_path();
  while (true) {
    VERBENA_TRY(peer_.await([&] { return main.is_peer_ready() || return_path.has_message(); }));
    VERBENA_TRY(listen());
    if (verdict_) return fail(ErrorCode::kPeerFailed, "it reported an error");
    if (!main.is_peer_ready()) continue;
    if (requests_.empty() && Clock::now() < stream_.next_turn()) {
      VERBENA_TRY(stream_.await_turn([&] { return return_path.has_message(); }));
      continue;
    }
    // A section for each message, since QEMU holds a lock for as long as one lasts.
    stream_.out().begin_section(Tag::kPart);
    const bool has_more = VERBENA_TRY(add_next_pages());
    stream_.out().end_section();
    if (!has_more) return finish();
    VERBENA_TRY(stream_.flush());
  }
}

Expected<bool> PageServer::add_next_pages() {
  const std::size_t empty = stream_.out().size();
  for (; !requests_.empty(); requests_.pop_front()) {
    const auto [block, pages] = requests_.front();
    if (stream_.sent(block).contains(pages)) continue;
    block_ = block;
    page_ = VERBENA_TRY(stream_.add_pages(block, pages, SIZE_MAX, /*is_requested=*/true));
  }
  if (stream_.out().size() != empty) return true;

  // The block in hand comes up twice: it may have been entered in the middle.
  for (std::size_t finished = 0; finished <= outline_.blocks.size(); ++finished) {
    const std::uint64_t end = outline_.pages_in(block_);
    page_ =
        VERBENA_TRY(stream_.add_pages(block_, PageRun::between(page_, end), kBackgroundMessage));
    if (page_ != end) return true;
    block_ = (block_ + 1) % outline_.blocks.size();
    page_ = 0;
  }
  return false;
}

Expected<> PageServer::finish() {
  VERBENA_TRY(stream_.guest().check_unchanged());
  stream_.out().begin_section(Tag::kEnd);
  stream_.out().end_section();
  stream_.out().put(Tag::kEof);
  return stream_.flush();
}

Expected<bool> PageServer::await_verdict() {
  peer_.watch_only_return_path();
  for (const Time deadline = Clock::now() + peer_.timeout(); !verdict_; requests_.clear()) {
    VERBENA_TRY(
        peer_.await([&] { return peer_.return_path().has_message(); }, deadline - Clock::now()));
    VERBENA_TRY(listen());
  }
  return verdict_ == 0;
}

Expected<> PageServer::listen() {
  Channel& channel = peer_.return_path();
  if (!channel.has_message()) return {};
  const Message message = channel.take_message();
  if (message.type != Type::kStream) return violation("something else on the return path");
  unread_.insert(unread_.end(), message.payload.begin(), message.payload.end());
  View rest = unread_;
  while (const auto header = record_at<ReplyHeader>(rest)) {
    if (rest.size() < sizeof *header + header->size.value()) break;
    const View payload = rest.subspan(sizeof *header, header->size.value());
    VERBENA_TRY(take_reply(Reply{header->kind.value()}, payload));
    rest = rest.subspan(sizeof *header + payload.size());
  }
  unread_.erase(unread_.begin(), unread_.end() - std::ssize(rest));
  // QEMU sends its first message unasked, and has one buffer for READYs. So there is never a first
  // READY, which a second could overwrite.
  return verdict_ ? Expected<>() : peer_.post(channel, Type::kReady);
}

Expected<> PageServer::take_reply(Reply kind, View payload) {
  const std::optional<Be32> number = record_at<Be32>(payload);
  switch (kind) {
    case Reply::kShut:
      verdict_ = number.value_or(1).value();
      return {};
    case Reply::kPong:
      if (number == kDevicesLoaded && on_running_) std::exchange(on_running_, nullptr)();
      return {};
    case Reply::kRequestNamingBlock:
    case Reply::kRequest:
      return take_request(kind, payload);
    case Reply::kSwitchoverAck:
      return {};
  }
  return violation("an unknown message on the return path");
}

Expected<> PageServer::take_request(Reply kind, View payload) {
  const std::optional<PageRequest> request = record_at<PageRequest>(payload);
  if (!request || requests_.size() == kMaxRequests) return violation("impossible page requests");
  if (kind == Reply::kRequestNamingBlock) {
    const View name = payload.subspan(std::min(sizeof *request + 1, payload.size()));
    const auto block = std::ranges::find_if(outline_.blocks, [&](const Block& known) {
      return std::ranges::equal(std::as_bytes(std::span(known.name)), name);
    });
    if (block == outline_.blocks.end()) {
      const std::string_view text(reinterpret_cast<const char*>(name.data()), name.size());
      return fail(ErrorCode::kRefused,
                  fmt::format("QEMU needs a RAM block '{}' that the saved guest lacks; end it, and "
                              "start another with the same devices as the guest was saved with",
                              text));
    }
    named_block_ = block - outline_.blocks.begin();
  }
  const memory::ByteRange range{request->offset.value(), request->size.value()};
  const std::uint64_t size = named_block_ ? outline_.blocks[*named_block_].size : 0;
  if (range.offset >= size || range.size > std::min(size - range.offset, kBackgroundMessage)) {
    return violation("a request for pages outside the guest's RAM");
  }
  requests_.push_back(
      {*named_block_, memory::PageGrid{outline_.page_size, 0, size}.pages_touching(range)});
  return {};
}

}  // namespace verbena::qemu
