#include "tunnel/stream_sender.hpp"

#include <unistd.h>

#include <fmt/format.h>

#include "base/try.hpp"

namespace verbena::tunnel {

Expected<> StreamSender::advance(session::ConnectionGroup& connections, Wait& wait) {
  while (true) {
    VERBENA_TRY(send_chunks(connections));
    const std::size_t most = std::min(buffer_.best_chunk(), traffic_.longest_step());
    if (has_read_all_ || !input_health_ || chunks_.size() == kMaxChunksInFlight ||
        !buffer_.has_room(most) || wait.is_before(not_before_) ||
        !VERBENA_TRY(read_chunk(connections, most, wait))) {
      return {};
    }
  }
}

Expected<bool> StreamSender::read_chunk(session::ConnectionGroup& connections, std::size_t most,
                                        Wait& wait) {
  const ssize_t size = end_.input < 0 ? 0 : read(end_.input, plain_.get(), most);
  if (size < 0 && (errno == EAGAIN || errno == EINTR)) {
    wait.descriptors.push_back({end_.input, POLLIN});
    return false;
  }
  if (size < 0) {
    input_health_ = Expected<>(fail(
        ErrorCode::kApplication, fmt::format("cannot read from {}: {}", end_.name, error_text())));
  } else if (size == 0) {
    input_health_ = end_.on_input_end();
  }
  if (!input_health_) return false;

  const std::span plain(plain_.get(), static_cast<std::size_t>(size));
  Chunk chunk{.position = bytes_read_};
  if (plain.size() <= kMaxInline) {
    chunk.bytes.assign(plain.begin(), plain.end());
  } else {
    VERBENA_TRY(buffer_.attach(connections.domain()));
    const std::span<std::byte> space = buffer_.take(plain.size());
    chunk.remote = {.size = static_cast<std::uint32_t>(size),
                    .address = reinterpret_cast<std::uintptr_t>(space.data()),
                    .tag = VERBENA_TRY(cipher_.seal(chunk.position, plain, space))};
  }
  chunks_.push_back(std::move(chunk));
  bytes_read_ += plain.size();
  has_read_all_ = plain.empty();
  not_before_ = traffic_.add(plain.size());
  return true;
}

Expected<> StreamSender::send_chunks(session::ConnectionGroup& connections) {
  for (; chunks_sent_ < chunks_.size(); ++chunks_sent_) {
    Chunk& chunk = chunks_[chunks_sent_];
    if (chunk.remote) chunk.remote->rkey = VERBENA_TRY(buffer_.attach(connections.domain()))->rkey;
    connections.send(encode(chunk));
  }
  return {};
}

Expected<> StreamSender::take(const Ack& ack) {
  if (ack.position < acknowledged_ || ack.position > bytes_read_ + (has_read_all_ ? 1 : 0)) {
    return violation("an acknowledgement that does not fit");
  }
  acknowledged_ = ack.position;
  for (; !chunks_.empty() && chunks_.front().end() <= acknowledged_; chunks_.pop_front()) {
    if (chunks_.front().remote) buffer_.release_oldest();
    if (chunks_sent_ != 0) --chunks_sent_;
  }
  return {};
}

std::uint64_t StreamSender::detach() {
  buffer_.detach();
  return std::exchange(chunks_sent_, 0) != 0 ? bytes_read_ - bytes_acknowledged() : 0;
}

}  // namespace verbena::tunnel
