#pragma once

#include <string>
#include <string_view>
#include <utility>

#include "verbena/error.hpp"

namespace verbena {

// What the engine decides by. An ErrorCode is for the application, and is coarser.
enum class Cause {
  kOther,
  kConnectionFailed,   // A connection broke, carried damaged data, or could not be made.
  kPeerSilent,         // The connections are up, but not even a heartbeat has come.
  kProtocolViolation,  // The peer sent what the protocol does not allow.
  kRefusal,            // This end declines what the peer asks for.
  kPeerAborted,        // Its next message said that it stops.
  kPeerLeft,           // It said so too, but messages before that one were skipped.
};

// An Error as it is inside the library. The application gets only the Error.
struct Failure : Error {
  Failure() = default;
  Failure(Error error) : Error(std::move(error)) {}
  Failure(ErrorCode error_code, std::string text, Cause why = Cause::kOther,
          std::string_view remedy = {})
      : Error{error_code, std::move(text)}, cause(why) {
    if (remedy.empty()) return;
    message.append("; ").append(remedy);
    remedy_size = remedy.size() + 2;
  }

  // The message without the remedy, for a caller that has a better one or is still trying.
  [[nodiscard]] std::string problem() const {
    return message.substr(0, message.size() - remedy_size);
  }
  // Whether new connections may cure it.
  [[nodiscard]] bool is_break() const {
    return cause == Cause::kConnectionFailed || cause == Cause::kPeerSilent;
  }
  [[nodiscard]] bool has_peer_stopped() const {
    return cause == Cause::kPeerAborted || cause == Cause::kPeerLeft;
  }

  Cause cause = Cause::kOther;
  std::size_t remedy_size = 0;  // At the end of the message.
};

template <class T = void>
using Expected = tl::expected<T, Failure>;

inline tl::unexpected<Failure> connection_failure(std::string problem) {
  return tl::unexpected(
      Failure(ErrorCode::kPeerFailed, std::move(problem), Cause::kConnectionFailed));
}

// For a result of the application's hooks, and for one that goes to the application.
inline Expected<> to_expected(Result<> result) {
  return result ? Expected<>() : tl::unexpected(std::move(result.error()));
}
inline Result<> to_result(Expected<> expected) {
  return expected ? Result<>() : tl::unexpected<Error>(std::move(expected.error()));
}

}  // namespace verbena
