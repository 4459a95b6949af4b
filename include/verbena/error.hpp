#pragma once

#include <string>

#include <tl/expected.hpp>

namespace verbena {

enum class ErrorCode {
  kInvalidArgument,  // The caller asked for something impossible.
  kUnsupported,      // This kernel or device lacks a feature.
  kSystem,           // A resource ran out, or a system call failed.
  kUnreachable,      // The address does not resolve, is in use, or has no listener.
  kRefused,          // The peer declined, or its regions do not match.
  kPeerFailed,       // The link broke, or the peer failed or broke the protocol.
  kTimedOut,         // Nothing advanced for as long as the time-out.
  kNotConverging,    // Memory is dirtied faster than the link carries it.
  kCancelled,
  kApplication,  // For hooks to report their own failures.
};

struct Error {
  ErrorCode code = ErrorCode::kApplication;
  // One printable line that names the cause and, where there is one, the remedy.
  std::string message;
};

template <class T = void>
using Result = tl::expected<T, Error>;

inline tl::unexpected<Error> fail(ErrorCode code, std::string message) {
  return tl::unexpected(Error{code, std::move(message)});
}

}  // namespace verbena
