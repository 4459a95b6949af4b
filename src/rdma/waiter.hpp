#pragma once

#include <poll.h>

#include <functional>
#include <memory>
#include <span>
#include <stop_token>

#include "base/clock.hpp"
#include "base/unique_fd.hpp"
#include "errors/failure.hpp"

namespace verbena::rdma {

// Where one thread sleeps. Any thread may wake it, and so does a request to stop.
class Waiter {
 public:
  static Expected<std::unique_ptr<Waiter>> create(const std::stop_token& cancel);
  Waiter(UniqueFd event, const std::stop_token& cancel);

  void wake() const;
  // Returns when a descriptor is readable, `until` has passed, or it is woken; or for no reason.
  // `others` end the wait too, with events of their own.
  void wait(std::span<const int> descriptors, Time until,
            std::span<const pollfd> others = {}) const;
  // Fails once a stop has been requested.
  [[nodiscard]] Expected<> check_cancelled() const;

 private:
  UniqueFd event_;
  std::stop_token cancel_;
  std::stop_callback<std::function<void()>> on_cancel_;
};

Expected<> make_nonblocking(int descriptor);

}  // namespace verbena::rdma
