#pragma once

#include <array>
#include <cstddef>
#include <span>
#include <string>
#include <string_view>

#include "verbena/error.hpp"

namespace verbena {

// A secret that both ends of a migration hold; docs/security.md says what it protects. It never
// changes, so any thread may use it, and it is wiped from memory when it is destroyed.
class Key {
 public:
  static constexpr std::size_t kSize = 32;

  // From the system's random numbers. Fails with kSystem; the next two with kInvalidArgument.
  static Result<Key> generate();
  // Takes what `text` gives. White space around it, and a byte-order mark, do not count.
  static Result<Key> parse(std::string_view text);
  // Reads such a text from a file or a pipe.
  static Result<Key> load(const std::string& path);

  // The bytes must be random: a password will not do.
  explicit Key(std::span<const std::byte, kSize> bytes);
  Key(const Key&) = default;
  Key& operator=(const Key&) = default;
  ~Key();

  // One line, without its newline.
  [[nodiscard]] std::string text() const;
  [[nodiscard]] std::span<const std::byte, kSize> bytes() const { return bytes_; }

 private:
  std::array<std::byte, kSize> bytes_{};
};

}  // namespace verbena
