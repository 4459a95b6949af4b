#pragma once

#include <deque>
#include <optional>
#include <vector>

#include "migration/destination/postcopy_stats.hpp"
#include "migration/transfer/page_sink.hpp"

namespace verbena::migration {

// Where a lane puts the pages of postcopy's stream. They cannot be read into place, because a
// missing page would fault. A whole huge page is collected apart and then moved in, which keeps it
// huge and saves a copy. The rest are copied.
class PostcopySink final : public PageSink {
 public:
  // Pages that are not plain are decoded side by side into `gathering`, which is one huge page.
  PostcopySink(const rdma::ProtectionDomain& domain, PostcopyStats& arrivals, rdma::Pages gathering)
      : domain_(domain), arrivals_(arrivals), gathering_(std::move(gathering)) {}

  Expected<> clear(const PageRange& zeros) override;
  memory::ByteRange first_wanted(const Part& part) override;
  std::optional<Target> find_target(const Part& part) override;
  Expected<std::span<std::byte>> find_space(const Part& part, std::span<std::byte> spare) override;
  Expected<> store(const Part& part, std::span<std::byte> plain) override;
  Expected<> flush() override;

 private:
  const rdma::ProtectionDomain& domain_;
  PostcopyStats& arrivals_;
  // A device that pins would go on writing to a page that had been moved away.
  bool may_get_movable_ = !domain_.device().pins;
  // The fetcher's window bounds their number. Busy ones are stored in order.
  std::vector<rdma::Buffer> free_movables_;
  std::deque<rdma::Buffer> busy_movables_;
  const rdma::Pages gathering_;
  memory::Placer::Spot gathered_;
};

// In postcopy, regions consist of whole pages.
inline memory::Placer::Spot spot_of(const PageSink::Part& part) {
  const std::size_t page = memory::page_size();
  return {part.region, {part.bytes.offset / page, part.bytes.size / page}};
}

}  // namespace verbena::migration
