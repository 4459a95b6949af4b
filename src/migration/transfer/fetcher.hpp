#pragma once

#include <deque>
#include <functional>
#include <memory>
#include <optional>
#include <span>

#include "migration/transfer/page_codec.hpp"
#include "migration/transfer/page_sink.hpp"
#include "session/connection_group.hpp"
#include "stats/path_estimate.hpp"

namespace verbena::migration {

// The destination's one way of fetching pages: READ them, decode them, and hand them to a sink. It
// never waits. Its thread calls `start_reads`, waits for those in its own way, and calls `land`.
//
// It keeps a window of bytes under way, which grows with the path's bandwidth and delay.
class Fetcher {
 public:
  using Read = std::function<Expected<>(std::span<std::byte> target, std::uint32_t lkey,
                                        rdma::RemoteAddress source)>;
  // Staging comes in blocks, and the window starts as one. That is small enough to stay in the
  // cache between the READ and the copy out.
  static constexpr std::size_t kBlock = 512 << 10;

  struct Sinks {
    std::unique_ptr<PageSink> of_pages;
    std::unique_ptr<PageSink> of_state;  // If there is one, the last region is the state.
  };

  // The regions outlive it.
  static Expected<Fetcher> create(const session::ConnectionGroup& connections,
                                  std::span<const memory::Region> regions, Sinks sinks,
                                  std::uint64_t largest_window = kBlock);

  // Clears pages of zeros at once, and queues the others. The extent must have been checked.
  Expected<> add(const Extent& extent);
  // The same for an extent that needs no READ. Its address is a place in `arrived`.
  Expected<> deliver(const Extent& extent, std::span<std::byte> arrived);
  // Starts READs while the window has room, and fewer than `most_under_way` have not landed.
  Expected<> start_reads(const Read& read, std::size_t most_under_way = SIZE_MAX);
  // The first `done` of all READs so far are complete. It lands those of the first `extents`, and
  // flushes the sink if they are then all stored.
  Expected<> land(std::uint64_t done, std::uint64_t extents);

  [[nodiscard]] const PageCodec& codec() const { return *codec_; }
  [[nodiscard]] std::uint64_t reads_landed() const { return reads_landed_; }
  [[nodiscard]] std::uint64_t reads_started() const { return reads_landed_ + under_way_.size(); }
  // Extents with data, counted from the first: those that were added, and those that are stored.
  [[nodiscard]] std::uint64_t added() const { return added_; }
  [[nodiscard]] std::uint64_t stored() const;
  // Whether a further extent could be begun at once.
  [[nodiscard]] bool has_room() const { return queued_.empty() && bytes_under_way_ < window(); }

 private:
  struct Block {
    rdma::Buffer buffer;
    std::size_t used = 0;
    std::size_t jobs = 0;
  };

  struct Job {
    Extent extent;
    std::uint64_t number = 0;
    PageSink::Part part;  // In `queued_` what is left of the extent, and then what one READ brings.
    PageSink::Target target;
    Block* block = nullptr;  // If the target is in staging.
    PathEstimate::Ticket ticket;
  };

  Fetcher(const session::ConnectionGroup& connections, std::span<const memory::Region> regions,
          Sinks sinks, std::uint64_t largest_window)
      : domain_(connections.domain().get()),
        regions_(regions),
        codec_(PageCodec::create(connections.data_key(), true)),
        sinks_(std::move(sinks)),
        largest_window_(largest_window) {}
  [[nodiscard]] std::uint64_t window() const {
    return std::clamp<std::uint64_t>(path_.window(), kBlock, largest_window_);
  }
  [[nodiscard]] PageSink& sink_of(std::uint32_t region) const;
  Expected<> add_block();
  bool find_block(std::size_t size);
  bool find_target(Job& job);
  Expected<> store(const Extent& extent, const PageSink::Part& part, std::span<std::byte> arrived);

  const rdma::ProtectionDomain* domain_;
  std::span<const memory::Region> regions_;
  std::unique_ptr<PageCodec> codec_;
  Sinks sinks_;
  std::uint64_t largest_window_;
  PathEstimate path_;
  std::deque<Block> blocks_;
  Block* filling_ = nullptr;
  bool may_add_blocks_ = true;
  // For a compressed extent whose sink has no space for it.
  std::unique_ptr<std::byte[]> spare_ = std::make_unique_for_overwrite<std::byte[]>(kMaxPageSize);
  std::deque<Job> queued_;
  std::deque<Job> under_way_;
  std::uint64_t bytes_under_way_ = 0;
  std::uint64_t added_ = 0;
  std::uint64_t reads_landed_ = 0;
};

// Fails unless an extent from the peer lies within the regions, and is in the codec's form.
Expected<> check_offered(std::span<const memory::Region> regions, const Extent& extent,
                         const PageCodec& codec);

}  // namespace verbena::migration
