#include "migration/transfer/decryptor.hpp"

#include "migration/transfer/lane_pool.hpp"

namespace verbena::migration {

Result<Decryptor> Decryptor::create(const rdma::ProtectionDomain& domain, const Key& key,
                                    std::span<const memory::Region> regions) {
  static_assert(Lane::kStagingSize >= std::max<std::uint64_t>(kMaxSealed, kMaxPageSize));
  return Decryptor(
      VERBENA_TRY(rdma::Buffer::create(domain, Lane::kStagingSize, rdma::Access::kLocal)), key,
      regions);
}

Result<> Decryptor::fetch(const Offer& offer, rdma::Reader& reader, const Visit& visit) {
  std::vector<std::pair<const Extent*, std::span<std::byte>>> staged;
  std::span<std::byte> room = staging_.bytes();
  const auto drain = [&]() -> Result<> {
    VERBENA_TRY(reader.finish());
    for (const auto& [extent, sealed] : staged) VERBENA_TRY(visit(*extent, sealed));
    staged.clear();
    room = staging_.bytes();
    return {};
  };
  for (const Extent& extent : offer.extents) {
    if (extent.kind != Extent::Kind::kData) continue;
    const std::size_t size = regions_[extent.region].grid.bytes_of(extent.pages).size;
    if (size > room.size()) VERBENA_TRY(drain());
    staged.emplace_back(&extent, room.first(size));
    VERBENA_TRY(reader.read(room.first(size), staging_.lkey(), {extent.address, extent.rkey}));
    room = room.subspan(size);
  }
  return drain();
}

}  // namespace verbena::migration
