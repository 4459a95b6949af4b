#pragma once

#include <optional>
#include <span>

#include "memory/region.hpp"
#include "migration/protocol/messages.hpp"
#include "rdma/registration_cache.hpp"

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
  };

  virtual ~PageSink() = default;
  virtual Expected<> clear(const PageRange& zeros) = 0;
  // The first stretch of `part` that is still to be fetched. It is empty if there is none.
  virtual memory::ByteRange first_wanted(const Part& part) { return part.bytes; }
  // For plain pages: where the front of `part` can be read to, if staging it would cost a copy.
  virtual std::optional<Target> find_target(const Part& /*part*/) { return std::nullopt; }
  // For other pages: where to decode `part`. That is `spare`, if the sink has nothing better.
  virtual Expected<std::span<std::byte>> find_space(const Part& /*part*/,
                                                    std::span<std::byte> spare) {
    return spare;
  }
  // `plain` is in staging, in a target or in a space.
  virtual Expected<> store(const Part& part, std::span<std::byte> plain) = 0;
  // An offer has ended, so nothing may be held back for more.
  virtual Expected<> flush() { return {}; }
};

}  // namespace verbena::migration
