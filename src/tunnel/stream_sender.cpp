#include "tunnel/stream_sender.hpp"

#include <unistd.h>

#include <fmt/format.h>

#include "base/try.hpp"

namespace verbena::tunnel {
namespace {

// With so much on its way, the link stays busy while a chunk is compressed.
constexpr std::uint64_t kBacklogToCompress = RingBuffer::kSmall / 2;
// Only long chunks are compressed, so a low bandwidth limit must not make them all short.
constexpr std::size_t kLeastStepToCompress = 2 * kMaxInline;

}  // namespace

Expected<> StreamSender::advance(session::ConnectionGroup& connections, Wait& wait) {
  for (bool has_compressed = false;;) {
    VERBENA_TRY(send_chunks(connections));
    const std::size_t step =
        std::max(traffic_.longest_step(), may_compress_ ? kLeastStepToCompress : 1);
    const std::size_t most = std::min(buffer_.best_chunk(), step);
    if (has_read_all_ || !input_health_ || chunks_.size() == kMaxChunksInFlight ||
        !buffer_.has_room(most) || wait.is_before(not_before_)) {
      return {};
    }
    // Behind a short chunk that waits for credit, the input had better gather into a long one.
    if (chunks_sent_ != chunks_.size() && !chunks_.back().chunk.remote) return {};
    // That took so long that the acknowledgements must be looked at first.
    if (has_compressed) return wait.until = Time(), Expected<>();
    const std::optional<std::span<const std::byte>> plain = read_input(most, wait);
    if (!plain) return {};
    has_compressed = VERBENA_TRY(add_chunk(connections, *plain));
  }
}

std::optional<std::span<const std::byte>> StreamSender::read_input(std::size_t most, Wait& wait) {
  const ssize_t size = end_.input < 0 ? 0 : read(end_.input, plain_.get(), most);
  if (size < 0 && (errno == EAGAIN || errno == EINTR)) {
    wait.descriptors.push_back({end_.input, POLLIN});
    return std::nullopt;
  }
  if (size < 0 || (size == 0 && was_reset_)) {
    input_health_ = Expected<>(
        fail(ErrorCode::kApplication, fmt::format("cannot read from {}: {}", end_.name,
                                                  error_text(size < 0 ? errno : ECONNRESET))));
  } else if (size == 0) {
    input_health_ = end_.on_input_end();
  }
  if (!input_health_) return std::nullopt;
  return std::span(plain_.get(), static_cast<std::size_t>(size));
}

std::span<const std::byte> StreamSender::compress(std::span<const std::byte> plain, bool is_local) {
  const double link_rate = path_.rate_within(traffic_.limit(), is_local);
  const bool is_link_idle = in_buffer_ < kBacklogToCompress && traffic_.limit() == 0;
  if (is_link_idle || !compression_.outruns(link_rate) || !compression_.takes_next()) return plain;
  compressed_.resize(kMaxChunk);
  const Clock::duration began = thread_cpu_time();
  const std::optional<std::span<std::byte>> shorter =
      compressor_.compress(plain, compressed_, compression_.effort_for(link_rate));
  compression_.on_tried(plain.size(), shorter ? shorter->size() : plain.size(),
                        thread_cpu_time() - began);
  return shorter ? *shorter : plain;
}

Expected<bool> StreamSender::add_chunk(session::ConnectionGroup& connections,
                                       std::span<const std::byte> plain) {
  Chunk chunk{.position = bytes_read_};
  std::span<const std::byte> encoded = plain;
  if (plain.size() <= kMaxInline) {
    chunk.bytes.assign(plain.begin(), plain.end());
  } else {
    if (may_compress_) encoded = compress(plain, connections.control().is_local());
    VERBENA_TRY(buffer_.attach(connections.domain()));
    const std::span<std::byte> space = buffer_.take(encoded.size());
    chunk.remote = {.size = static_cast<std::uint32_t>(plain.size()),
                    .saved = static_cast<std::uint32_t>(plain.size() - encoded.size()),
                    .address = reinterpret_cast<std::uintptr_t>(space.data()),
                    .tag = VERBENA_TRY(cipher_.seal(chunk.position, encoded, space))};
    in_buffer_ += space.size();
  }
  chunks_.push_back({std::move(chunk)});
  bytes_read_ += plain.size();
  has_read_all_ = plain.empty();
  not_before_ = traffic_.add(plain.size(), encoded.size());
  return encoded.size() != plain.size();
}

// The channel carries only so many messages in a round trip. So long chunks wait here while it has
// no credit, and then share one.
Expected<> StreamSender::send_chunks(session::ConnectionGroup& connections) {
  while (chunks_sent_ < chunks_.size() && connections.backlog() == 0) {
    if (!chunks_[chunks_sent_].chunk.remote) {
      connections.send(encode(Chunks{{chunks_[chunks_sent_++].chunk}}));
      continue;
    }
    VERBENA_TRY(buffer_.attach(connections.domain()));
    Chunks message;
    for (; chunks_sent_ < chunks_.size() && chunks_[chunks_sent_].chunk.remote &&
           message.chunks.size() < kMaxChunksInMessage;
         ++chunks_sent_) {
      auto& [chunk, ticket] = chunks_[chunks_sent_];
      chunk.remote->rkey = buffer_.registration_of(chunk.remote->address).rkey;
      ticket = path_.begin(Clock::now());
      message.chunks.push_back(chunk);
    }
    connections.send(encode(message));
  }
  return {};
}

Expected<> StreamSender::take(const Ack& ack, bool may_grow) {
  if (ack.position < acknowledged_ || ack.position > bytes_read_ + (has_read_all_ ? 1 : 0)) {
    return violation("an acknowledgement that does not fit");
  }
  acknowledged_ = ack.position;
  for (; !chunks_.empty() && chunks_.front().chunk.end() <= acknowledged_; chunks_.pop_front()) {
    if (const auto& [chunk, ticket] = chunks_.front(); chunk.remote) {
      if (chunks_sent_ != 0) path_.end(ticket, chunk.remote->encoded_size(), Clock::now());
      in_buffer_ -= chunk.remote->encoded_size();
      bytes_saved_ += chunk.remote->saved;
      buffer_.release_oldest();
    }
    if (chunks_sent_ != 0) --chunks_sent_;
  }
  if (may_grow) buffer_.grow_to(path_.window());
  return {};
}

std::uint64_t StreamSender::detach() {
  buffer_.detach();
  return std::exchange(chunks_sent_, 0) != 0 ? bytes_read_ - bytes_acknowledged() : 0;
}

}  // namespace verbena::tunnel
