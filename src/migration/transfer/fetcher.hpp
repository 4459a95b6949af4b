#pragma once

#include <deque>
#include <functional>
#include <memory>
#include <optional>
#include <span>

#include "memory/region.hpp"
#include "migration/transfer/page_codec.hpp"
#include "rdma/registration_cache.hpp"
#include "session/connection_group.hpp"

namespace verbena::migration {

// Where fetched pages go. Precopy, postcopy's stream and the fault handler each have their own.
class PageSink {
 public:
  // Some bytes of one region.
  struct Part {
    std::uint32_t region = 0;
    memory::ByteRange bytes;
  };
  // Registered memory for a READ to go to.
  struct Target {
    std::span<std::byte> bytes;
    std::uint32_t lkey = 0;
    rdma::RegistrationCache::Lease lease;  // Held until the bytes are stored.
    bool is_exclusive = false;             // No further READ starts until then.
  };

  virtual ~PageSink() = default;
  virtual Expected<> clear(const PageRange& zeros) = 0;
  // The first stretch of `part` that is still to be fetched. It is empty if there is none.
  virtual memory::ByteRange first_wanted(const Part& part) { return part.bytes; }
  // For plain pages: where the front of `part` can be read to, if staging it would cost a copy.
  virtual std::optional<Target> find_target(const Part& /*part*/) { return std::nullopt; }
  // For other pages: where to decode `part`, which has arrived in `staged`.
  virtual Expected<std::span<std::byte>> find_space(const Part& /*part*/,
                                                    std::span<std::byte> staged) {
    return staged;
  }
  // `plain` is in staging, in a target or in a space.
  virtual Expected<> store(const Part& part, std::span<std::byte> plain) = 0;
  // All that was asked for has been stored, so nothing may be held back for more.
  virtual Expected<> flush() { return {}; }
};

// The destination's one way of fetching pages: READ them, decode them, and hand them to a sink. It
// never waits. Its thread calls `start_reads`, waits for those in its own way, and calls `land`.
class Fetcher {
 public:
  using Read = std::function<Expected<>(std::span<std::byte> target, std::uint32_t lkey,
                                        rdma::RemoteAddress source)>;
  // Small enough to stay in the cache between the READ and the copy out.
  static constexpr std::size_t kStagingSize = 512 << 10;

  // The regions outlive it.
  static Expected<Fetcher> create(const session::ConnectionGroup& connections,
                                  std::span<const memory::Region> regions,
                                  std::unique_ptr<PageSink> sink);

  // Clears pages of zeros at once, and queues the others. The extent must have been checked.
  Expected<> add(const Extent& extent);
  // Starts READs while staging has room, and fewer than `most_under_way` have not landed.
  Expected<> start_reads(const Read& read, std::size_t most_under_way = SIZE_MAX);
  // The first `done` of all READs so far are complete.
  Expected<> land(std::uint64_t done);

  [[nodiscard]] const PageCodec& codec() const { return *codec_; }
  [[nodiscard]] std::uint64_t reads_landed() const { return reads_landed_; }
  [[nodiscard]] std::uint64_t reads_started() const { return reads_landed_ + under_way_.size(); }
  // Extents with data, counted from the first: those that were added, and those that are stored.
  [[nodiscard]] std::uint64_t added() const { return added_; }
  [[nodiscard]] std::uint64_t stored() const;
  [[nodiscard]] bool is_idle() const { return stored() == added_; }

 private:
  struct Job {
    Extent extent;
    std::uint64_t number = 0;
    PageSink::Part part;  // In `queued_` what is left of the extent, and then what one READ brings.
    PageSink::Target target;
  };

  Fetcher(std::span<const memory::Region> regions, std::unique_ptr<PageCodec> codec,
          std::unique_ptr<PageSink> sink, rdma::Buffer staging)
      : regions_(regions),
        codec_(std::move(codec)),
        sink_(std::move(sink)),
        staging_(std::move(staging)) {}
  std::optional<PageSink::Target> find_target(const PageSink::Part& part);

  std::span<const memory::Region> regions_;
  std::unique_ptr<PageCodec> codec_;
  std::unique_ptr<PageSink> sink_;
  rdma::Buffer staging_;
  std::size_t staging_used_ = 0;
  std::deque<Job> queued_;
  std::deque<Job> under_way_;
  std::uint64_t added_ = 0;
  std::uint64_t reads_landed_ = 0;
};

// Fails unless an extent from the peer lies within the regions, and is in the codec's form.
Expected<> check_offered(std::span<const memory::Region> regions, const Extent& extent,
                         const PageCodec& codec);

}  // namespace verbena::migration
