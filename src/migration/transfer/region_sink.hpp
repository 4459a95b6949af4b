#pragma once

#include "migration/transfer/page_sink.hpp"

namespace verbena::migration {

// For precopy, and for the state. Plain pages are read straight into the region, and others are
// decoded into it. For a file, or memory that the device or the budget will not have registered,
// they are copied out of staging. What fails to decode is not acknowledged, and so is either sent
// again or never used.
class RegionSink final : public PageSink {
 public:
  // Without `registrations`, all pages go through staging.
  RegionSink(std::span<const memory::Region> regions, rdma::RegistrationCache* registrations)
      : regions_(regions), registrations_(registrations) {}

  Expected<> clear(const PageRange& zeros) override {
    return regions_[zeros.region].clear(zeros.pages);
  }

  std::optional<Target> find_target(const Part& part) override {
    const memory::Region& region = regions_[part.region];
    if (region.is_file() || registrations_ == nullptr) return std::nullopt;
    const std::span<std::byte> chunk = registrations_->around(region.memory, part.bytes.offset);
    std::span<std::byte> bytes = chunk.subspan(&region.memory[part.bytes.offset] - chunk.data());
    bytes = bytes.first(std::min(bytes.size(), part.bytes.size));
    if (!last_lease_ || last_lease_->addr != chunk.data()) {
      last_lease_ = registrations_->lease(chunk, bytes.size());
    }
    if (!last_lease_) return std::nullopt;
    return Target{bytes, last_lease_->lkey, last_lease_};
  }

  Expected<std::span<std::byte>> find_space(const Part& part, std::span<std::byte> spare) override {
    const memory::Region& region = regions_[part.region];
    return region.is_file() ? spare : region.memory.subspan(part.bytes.offset, part.bytes.size);
  }

  Expected<> store(const Part& part, std::span<std::byte> plain) override {
    const memory::Region& region = regions_[part.region];
    if (!region.is_file() && plain.data() == &region.memory[part.bytes.offset]) return {};
    return region.write(part.bytes.offset, plain);
  }

  Expected<> flush() override { return last_lease_.reset(), Expected<>(); }

 private:
  const std::span<const memory::Region> regions_;
  rdma::RegistrationCache* const registrations_;
  rdma::RegistrationCache::Lease last_lease_;
};

}  // namespace verbena::migration
