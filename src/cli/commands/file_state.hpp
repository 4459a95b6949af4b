#pragma once

#include <sys/types.h>

#include <cstddef>
#include <cstring>
#include <span>
#include <string_view>
#include <vector>

#include "base/big_endian.hpp"
#include "verbena/error.hpp"

// What `send` and `receive` agree on: one region with the file's bytes, and this state.
namespace verbena::cli {

constexpr std::string_view kFileRegion = "file";

// A receiver that writes to a pipe refuses a region with these words, since pages arrive in any
// order. The sender knows them, and sends the file as a stream.
constexpr std::string_view kNeedsStream = "the receiver writes to a pipe, and takes only a stream";

constexpr std::string_view kUnconfirmed =
    "the receiver did not confirm; see there whether the file has arrived";

struct FileState {
  static constexpr std::uint16_t kVersion = 1;
  static constexpr mode_t kPermissionBits = 0777;  // Never set-user-ID, whatever the peer says.

  Be16 version;
  Be16 permissions;
};

inline std::vector<std::byte> encode_file_state(mode_t mode) {
  const FileState state{FileState::kVersion,
                        static_cast<std::uint16_t>(mode & FileState::kPermissionBits)};
  const std::span bytes = std::as_bytes(std::span(&state, 1));
  return {bytes.begin(), bytes.end()};
}

// Returns the permissions.
inline Result<mode_t> decode_file_state(std::span<const std::byte> bytes) {
  FileState state;
  if (bytes.size() == sizeof state) std::memcpy(&state, bytes.data(), sizeof state);
  if (state.version.value() != FileState::kVersion) {
    return fail(ErrorCode::kRefused, "the sender is not this version of `verbena send`");
  }
  return state.permissions.value() & FileState::kPermissionBits;
}

}  // namespace verbena::cli
