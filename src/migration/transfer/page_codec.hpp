#pragma once

#include <memory>
#include <optional>
#include <span>

#include "migration/protocol/messages.hpp"
#include "session/credentials.hpp"

namespace verbena::migration {

// The form in which pages travel. Each thread has a codec of its own.
class PageCodec {
 public:
  // Pages are encrypted if there is a key, and plain if not.
  static std::unique_ptr<PageCodec> create(const std::optional<session::DataKey>& key);
  virtual ~PageCodec() = default;

  // Whether the bytes travel as they are. Then they can be read where they lie, into where they
  // belong, and in any parts. Otherwise an extent passes through staging at both ends, whole.
  [[nodiscard]] virtual bool is_plain() const = 0;
  // The most pages in one extent with data.
  [[nodiscard]] virtual std::uint64_t most_pages(std::uint64_t page_size) const = 0;
  // Fails unless the peer's extent is in this form.
  [[nodiscard]] virtual Expected<> check(const Extent& extent, std::uint64_t size) const = 0;

  // Also fills in what `decode` needs in the extent. For both, the two spans may be the same.
  virtual Expected<> encode(Extent& extent, std::uint32_t round, std::span<const std::byte> plain,
                            std::span<std::byte> encoded) = 0;
  virtual Expected<> decode(const Extent& extent, std::span<const std::byte> encoded,
                            std::span<std::byte> plain) = 0;
};

}  // namespace verbena::migration
