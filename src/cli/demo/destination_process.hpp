#pragma once

#include <sys/types.h>

#include <chrono>
#include <optional>
#include <stop_token>
#include <string>
#include <vector>

#include "base/unique_fd.hpp"
#include "verbena/key.hpp"

namespace verbena::cli::demo {

// The demo's destination is this program, started again with this option. Its standard input is a
// socket to the source, on which it finds the key, and sends one message as it listens, and one as
// it ends.
constexpr const char* kDestinationOption = "--as-destination";

// A message is a letter and a text.
enum class News : char {
  kListening = 'L',  // The address.
  // The downtime, the pages rewritten since, the time blocked in faults, and each bucket of their
  // histogram. Times are in nanoseconds.
  kVerified = 'V',
  kFailed = 'F',  // The error.
};

// For the destination. Says whether the source was there to hear it.
bool tell_source(News news, std::string_view text);
Result<std::optional<Key>> key_from_source();

// The source's view of the destination, which ends with this object.
class DestinationProcess {
 public:
  DestinationProcess() = default;
  DestinationProcess(const DestinationProcess&) = delete;
  DestinationProcess& operator=(const DestinationProcess&) = delete;
  ~DestinationProcess();

  // `words` is the demo's own command line.
  Result<> start(std::vector<std::string> words, const std::optional<Key>& key);
  [[nodiscard]] pid_t id() const { return id_; }

  // The text of the next message; or the destination's failure, or how it died.
  Result<std::string> await(News expected, const std::stop_token& cancel);
  // How it died, if it does so within `patience` and without a word.
  std::optional<Error> death(std::chrono::milliseconds patience);

 private:
  Error reap();

  pid_t id_ = 0;  // Zero once it is reaped.
  UniqueFd socket_;
};

// Says whether `fd` became readable in time.
bool wait_for_input(int fd, std::chrono::milliseconds patience);
// Fails only if it is cancelled.
Result<> wait_for_input(int fd, const std::stop_token& cancel);

}  // namespace verbena::cli::demo
