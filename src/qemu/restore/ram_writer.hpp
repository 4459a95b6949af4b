#pragma once

#include <deque>
#include <optional>

#include "qemu/restore/read_ahead.hpp"
#include "qemu/restore/stream_writer.hpp"

namespace verbena::qemu {

// Fills a QEMU destination's RAM inside a window: data by WRITE, and long runs of zeros by
// COMPRESS. What is cheaper as records in the stream, or only possible so, is left unsent.
class RamWriter {
 public:
  RamWriter(StreamWriter& stream, Peer& peer, bool pin_all)
      : stream_(stream), peer_(peer), pin_all_(pin_all) {}

  // In the window of the START section.
  Expected<> ask_for_blocks();
  // In a later one.
  Expected<> write_all();

 private:
  void list_chunks(std::size_t block);
  Expected<> clear_zeros(std::size_t block);
  Expected<> write_chunk(std::uint64_t number);
  Expected<rdma::RemoteAddress> grant_for(std::uint64_t number);
  void release_buffers();

  StreamWriter& stream_;
  Peer& peer_;
  const SavedGuest& guest_ = stream_.guest();
  const Outline& outline_ = guest_.outline();
  const bool pin_all_;
  std::vector<RemoteBlock> blocks_;
  std::vector<ReadAhead::Chunk> chunks_;  // Those with data, in order.
  rdma::RemoteAddress grant_;             // Its block's address, and a key for the chunks before...
  std::uint64_t granted_until_ = 0;       // ...this one.
  std::deque<std::uint64_t> last_writes_;  // The last work request of each chunk in flight.
  std::uint64_t chunks_landed_ = 0;
  std::optional<ReadAhead> read_ahead_;
};

}  // namespace verbena::qemu
