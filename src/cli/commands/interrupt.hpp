#pragma once

#include <stop_token>
#include <thread>

#include "base/unique_fd.hpp"

namespace verbena::cli {

// Turns Ctrl-C, SIGTERM and SIGHUP into a request to stop. Another, a second or more later, ends
// the process. Make it before any other thread, since threads inherit the signal mask.
class Interrupt {
 public:
  // The request is also made when the other end of the socket `lifeline` closes.
  explicit Interrupt(int lifeline = -1);
  ~Interrupt();

  [[nodiscard]] std::stop_token token() const { return request_.get_token(); }
  // As the token says, but without its short delay.
  static bool has_come(const std::stop_token& token);

 private:
  void watch(int lifeline);

  std::stop_source request_;
  UniqueFd signals_;
  UniqueFd finished_;
  std::jthread watcher_;
};

}  // namespace verbena::cli
