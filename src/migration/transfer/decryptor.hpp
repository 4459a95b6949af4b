#pragma once

#include <functional>
#include <span>

#include "memory/region.hpp"
#include "migration/transfer/page_cipher.hpp"
#include "rdma/reader.hpp"

namespace verbena::migration {

// A lane's way of fetching encrypted pages: into its staging buffer first, and from there to
// wherever they are opened.
class Decryptor {
 public:
  // It is to call `open`, with a place for the plain bytes that may be `sealed` itself.
  using Visit = std::function<Result<>(const Extent& extent, std::span<std::byte> sealed)>;

  static Result<Decryptor> create(const rdma::ProtectionDomain& domain, const Key& key,
                                  std::span<const memory::Region> regions);

  // Visits the offer's extents with data, in order, once their bytes have arrived.
  Result<> fetch(const Offer& offer, rdma::Reader& reader, const Visit& visit);
  Result<> open(const Extent& extent, std::span<const std::byte> sealed,
                std::span<std::byte> plain) {
    return cipher_.open(extent, sealed, plain);
  }

 private:
  Decryptor(rdma::Buffer staging, const Key& key, std::span<const memory::Region> regions)
      : staging_(std::move(staging)), cipher_(key), regions_(regions) {}

  rdma::Buffer staging_;
  PageCipher cipher_;
  std::span<const memory::Region> regions_;
};

}  // namespace verbena::migration
