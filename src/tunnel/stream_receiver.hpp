#pragma once

#include <deque>

#include "compression/zstd.hpp"
#include "session/connection_group.hpp"
#include "stats/path_estimate.hpp"
#include "tunnel/chunk_cipher.hpp"
#include "tunnel/local_end.hpp"
#include "tunnel/ring_buffer.hpp"
#include "tunnel/traffic.hpp"

namespace verbena::tunnel {

// The other direction of a stream: fetches chunks, and writes each byte to the output once.
class StreamReceiver {
 public:
  // Both references outlive it.
  StreamReceiver(const LocalEnd& end, Traffic& traffic, ChunkCipher cipher)
      : end_(end), traffic_(traffic), cipher_(std::move(cipher)) {}

  Expected<> take(Chunk chunk);
  // Does what it can without blocking, and acknowledges the chunks that it has finished.
  Expected<> advance(session::ConnectionGroup& connections, Wait& wait);
  // The connections have broken. It forgets the chunks, which the peer will send again.
  void detach();

  // Why the output cannot be written. Nothing more is acknowledged then.
  [[nodiscard]] const Expected<>& output_health() const { return output_health_; }
  [[nodiscard]] bool has_written_all() const { return has_written_all_; }
  [[nodiscard]] bool has_seen_reset() const { return has_seen_reset_; }
  // Whether so much waits here that the peer may have stopped reading from its program.
  [[nodiscard]] bool may_hold_up_writer() const {
    return arrivals_.size() == kMaxChunksInFlight ||
           (!is_idle() && arrivals_.back().chunk.end() - bytes_written_ >= RingBuffer::kSmall / 4);
  }
  [[nodiscard]] std::uint64_t bytes_saved() const { return bytes_saved_; }
  [[nodiscard]] bool is_idle() const { return arrivals_.empty(); }
  [[nodiscard]] std::uint64_t bytes_written() const { return bytes_written_; }
  [[nodiscard]] Ack ack() const { return {bytes_written_ + (has_written_all_ ? 1 : 0)}; }

 private:
  struct Arrival {
    Chunk chunk;
    std::span<std::byte> fetched;  // For a long one, with the number of its READ.
    std::uint64_t read = 0;
    PathEstimate::Ticket ticket;
    std::span<const std::byte> plain;  // Once it has been decoded.
  };

  Expected<> start_reads(session::ConnectionGroup& connections, std::uint64_t reads_done);
  // Both return true if the oldest arrival is finished with.
  Expected<bool> deliver_oldest(std::uint64_t reads_done, Wait& wait);
  bool write_rest(std::span<const std::byte> rest, const Chunk& chunk, Wait& wait);
  Expected<> decode(Arrival& arrival);

  const LocalEnd& end_;
  Traffic& traffic_;
  ChunkCipher cipher_;
  compression::Decompressor decompressor_;
  Bytes decompressed_;  // Of the oldest arrival.
  PathEstimate path_;
  RingBuffer buffer_{rdma::Access::kLocal};
  std::uint64_t bytes_written_ = 0;
  std::uint64_t bytes_saved_ = 0;
  Time not_before_;
  bool has_written_all_ = false;
  bool has_seen_reset_ = false;
  Expected<> output_health_;

  // These are of the present connections.
  std::deque<Arrival> arrivals_;
  std::size_t arrivals_begun_ = 0;  // They need no READ, or theirs has been posted.
  std::uint64_t reads_posted_ = 0;
};

}  // namespace verbena::tunnel
