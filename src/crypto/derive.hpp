#pragma once

// What is computed from a key. These throw std::system_error if OpenSSL is unusable.

#include <array>
#include <cstddef>
#include <span>
#include <string_view>

#include "verbena/key.hpp"

namespace verbena::crypto {

// Shows that some bytes come from a holder of a key.
using Tag = std::array<std::byte, 16>;

// HKDF with SHA-256. Each purpose has a key of its own, which tells nothing about the others.
Key derive(const Key& key, std::string_view purpose);
// HMAC-SHA-256, cut short.
Tag sign(const Key& key, std::span<const std::byte> bytes);
// Takes the same time wherever they differ.
[[nodiscard]] bool are_equal(const Tag& one, const Tag& other);

}  // namespace verbena::crypto
