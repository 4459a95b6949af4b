#pragma once

#include <openssl/err.h>

#include <cstddef>
#include <span>
#include <string>
#include <system_error>

namespace verbena::crypto {

inline const unsigned char* octets(std::span<const std::byte> bytes) {
  return reinterpret_cast<const unsigned char*>(bytes.data());
}
inline unsigned char* writable(std::span<std::byte> bytes) {
  return reinterpret_cast<unsigned char*>(bytes.data());
}

// Why this thread's last call failed. It empties the queue, which the application uses too.
inline std::string take_failure() {
  const char* reason = ERR_reason_error_string(ERR_peek_last_error());
  ERR_clear_error();
  return reason != nullptr ? reason : "no reason given";
}

// For calls that no peer can make fail: only a lack of memory, or an OpenSSL without its ciphers.
inline void require(bool has_succeeded, const char* action) {
  if (has_succeeded) return;
  throw std::system_error(std::make_error_code(std::errc::not_supported),
                          std::string("OpenSSL cannot ") + action + " (" + take_failure() + ")");
}

}  // namespace verbena::crypto
