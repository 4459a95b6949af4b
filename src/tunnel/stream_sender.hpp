#pragma once

#include <deque>

#include "session/connection_group.hpp"
#include "tunnel/chunk_cipher.hpp"
#include "tunnel/local_end.hpp"
#include "tunnel/ring_buffer.hpp"
#include "tunnel/traffic.hpp"

namespace verbena::tunnel {

// One direction of a stream: reads the input, and keeps each chunk until it is acknowledged.
class StreamSender {
 public:
  // Both references outlive it.
  StreamSender(const LocalEnd& end, Traffic& traffic, ChunkCipher cipher)
      : end_(end), traffic_(traffic), cipher_(std::move(cipher)) {}

  // Sends what it can without blocking.
  Expected<> advance(session::ConnectionGroup& connections, Wait& wait);
  Expected<> take(const Ack& ack);
  // The connections have broken. Returns the bytes that were in flight.
  std::uint64_t detach();

  // Why the input cannot be read. What was read before still travels.
  [[nodiscard]] const Expected<>& input_health() const { return input_health_; }
  [[nodiscard]] bool has_read_all() const { return has_read_all_; }
  [[nodiscard]] bool is_idle() const { return chunks_.empty(); }
  [[nodiscard]] std::uint64_t bytes_acknowledged() const {
    return std::min(acknowledged_, bytes_read_);
  }

 private:
  // False if there is nothing to read now.
  Expected<bool> read_chunk(session::ConnectionGroup& connections, std::size_t most, Wait& wait);
  Expected<> send_chunks(session::ConnectionGroup& connections);

  const LocalEnd& end_;
  Traffic& traffic_;
  ChunkCipher cipher_;
  // The peer, and anyone who has seen its rkey, can read the buffer. So plain bytes wait here.
  std::unique_ptr<std::byte[]> plain_ = std::make_unique_for_overwrite<std::byte[]>(kMaxChunk);
  RingBuffer buffer_{rdma::Access::kRemoteRead};
  std::deque<Chunk> chunks_;     // Not yet acknowledged.
  std::size_t chunks_sent_ = 0;  // Of those, on these connections.
  std::uint64_t bytes_read_ = 0;
  std::uint64_t acknowledged_ = 0;
  Time not_before_;
  bool has_read_all_ = false;
  Expected<> input_health_;
};

}  // namespace verbena::tunnel
