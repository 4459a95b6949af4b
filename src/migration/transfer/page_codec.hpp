#pragma once

#include <memory>
#include <optional>
#include <span>

#include "compression/zstd.hpp"
#include "migration/protocol/messages.hpp"
#include "session/credentials.hpp"

namespace verbena::migration {

// The form in which pages travel. Each thread has a codec of its own.
class PageCodec {
 public:
  // Pages are encrypted if there is a key. A codec that `compresses` does that first, to each
  // extent that shrinks, and can decode both kinds.
  static std::unique_ptr<PageCodec> create(const std::optional<session::DataKey>& key,
                                           bool compresses = false);
  virtual ~PageCodec() = default;

  // Whether bytes may travel as they are. Those can be read where they lie, into where they belong,
  // and in any parts. Any other extent passes through staging at both ends, whole.
  [[nodiscard]] virtual bool is_plain() const = 0;
  // The most pages in one extent with data.
  [[nodiscard]] virtual std::uint64_t most_pages(std::uint64_t page_size) const = 0;
  // Fails unless the peer's extent is in this form.
  [[nodiscard]] virtual Expected<> check(const Extent& extent, std::uint64_t size) const = 0;

  virtual void set_effort(compression::Effort /*effort*/) {}
  // Also fills in what `decode` needs in the extent, and so how much of `encoded` it has used.
  virtual Expected<> encode(Extent& extent, std::uint32_t round, std::span<const std::byte> plain,
                            std::span<std::byte> encoded) = 0;
  // It may overwrite `encoded`. Unless that is compressed, the two spans may be the same.
  virtual Expected<> decode(const Extent& extent, std::span<std::byte> encoded,
                            std::span<std::byte> plain) = 0;
};

}  // namespace verbena::migration
