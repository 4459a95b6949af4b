#pragma once

#include <cstddef>
#include <memory>
#include <span>
#include <vector>

#include "errors/failure.hpp"
#include "verbena/key.hpp"

struct ssl_st;
struct ssl_session_st;

namespace verbena::crypto {

// A TLS 1.3 handshake with a pre-shared key and an ephemeral key exchange. It does no I/O.
class Tls {
 public:
  enum class Role { kClient, kServer };

  // Throws std::system_error if OpenSSL is unusable.
  Tls(Role role, const Key& key);

  // Takes what the peer has sent, or at first nothing, and returns what to send to it.
  Expected<std::vector<std::byte>> advance(std::span<const std::byte> input);
  // Whether the peer has proved that it holds the key.
  [[nodiscard]] bool is_done() const { return is_done_; }
  // Then: a key that only these two ends can know, and only if they give the same context.
  [[nodiscard]] Key export_key(std::span<const std::byte> context) const;

 private:
  std::unique_ptr<ssl_session_st, void (*)(ssl_session_st*)> shared_key_;
  std::unique_ptr<ssl_st, void (*)(ssl_st*)> connection_;
  std::size_t bytes_taken_ = 0;
  bool is_done_ = false;
};

}  // namespace verbena::crypto
