#pragma once

#include <deque>

#include "compression/policy.hpp"
#include "compression/zstd.hpp"
#include "session/connection_group.hpp"
#include "stats/path_estimate.hpp"
#include "tunnel/chunk_cipher.hpp"
#include "tunnel/local_end.hpp"
#include "tunnel/ring_buffer.hpp"
#include "tunnel/traffic.hpp"

namespace verbena::tunnel {

// One direction of a stream: reads the input, and keeps each chunk until it is acknowledged.
class StreamSender {
 public:
  // Both references outlive it.
  StreamSender(const LocalEnd& end, Traffic& traffic, ChunkCipher cipher, bool may_compress)
      : end_(end), traffic_(traffic), cipher_(std::move(cipher)), may_compress_(may_compress) {}

  // Sends what it can without blocking.
  Expected<> advance(session::ConnectionGroup& connections, Wait& wait);
  Expected<> take(const Ack& ack, bool may_grow);
  // A socket tells of a reset only once, and has told its writer. Its end is therefore no true one.
  void note_reset() { was_reset_ = true; }
  // The connections have broken. Returns the bytes that were in flight.
  std::uint64_t detach();

  // Why the input cannot be read. What was read before still travels.
  [[nodiscard]] const Expected<>& input_health() const { return input_health_; }
  [[nodiscard]] bool has_read_all() const { return has_read_all_; }
  [[nodiscard]] std::uint64_t bytes_saved() const { return bytes_saved_; }
  [[nodiscard]] bool is_idle() const { return chunks_.empty(); }
  [[nodiscard]] std::uint64_t bytes_acknowledged() const {
    return std::min(acknowledged_, bytes_read_);
  }

 private:
  struct Kept {
    Chunk chunk;
    PathEstimate::Ticket ticket;
  };

  // Nothing if there is nothing to read now, and empty at the input's end.
  std::optional<std::span<const std::byte>> read_input(std::size_t most, Wait& wait);
  // Returns `plain` itself unless compressing pays.
  std::span<const std::byte> compress(std::span<const std::byte> plain, bool is_local);
  // True if it has compressed them.
  Expected<bool> add_chunk(session::ConnectionGroup& connections, std::span<const std::byte> plain);
  Expected<> send_chunks(session::ConnectionGroup& connections);

  const LocalEnd& end_;
  Traffic& traffic_;
  ChunkCipher cipher_;
  const bool may_compress_;
  compression::Policy compression_{1};
  compression::Compressor compressor_;
  Bytes compressed_;
  PathEstimate path_;
  // The peer, and anyone who has seen its rkey, can read the buffer. So plain bytes wait here.
  std::unique_ptr<std::byte[]> plain_ = std::make_unique_for_overwrite<std::byte[]>(kMaxChunk);
  RingBuffer buffer_{rdma::Access::kRemoteRead};
  std::deque<Kept> chunks_;      // Not yet acknowledged.
  std::size_t chunks_sent_ = 0;  // Of those, on these connections.
  std::uint64_t in_buffer_ = 0;
  std::uint64_t bytes_saved_ = 0;
  std::uint64_t bytes_read_ = 0;
  std::uint64_t acknowledged_ = 0;
  Time not_before_;
  bool has_read_all_ = false;
  bool was_reset_ = false;
  Expected<> input_health_;
};

}  // namespace verbena::tunnel
