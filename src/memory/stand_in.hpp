#pragma once

#include <poll.h>
#include <pthread.h>
#include <sys/eventfd.h>

#include <array>
#include <thread>

#include "base/unique_fd.hpp"
#include "memory/placer.hpp"

namespace verbena::memory {

// A thread that reads a placer's events while no page can be fetched. Without one, a discard or a
// touch of a zero page would wait too, and the wait for a missing page would go untimed.
class StandIn {
 public:
  // If it fails, the events wait for their next reader.
  explicit StandIn(Placer& placer)
      : thread_([&placer](const std::stop_token& stop) {
          pthread_setname_np(pthread_self(), "verbena-standin");
          const UniqueFd stopped(eventfd(0, EFD_CLOEXEC));
          const std::stop_callback wake(stop, [&] { eventfd_write(stopped.get(), 1); });
          std::array watched{pollfd{.fd = placer.fd(), .events = POLLIN},
                             pollfd{.fd = stopped.get(), .events = POLLIN}};
          while (stopped && !stop.stop_requested() && placer.read_events()) {
            poll(watched.data(), watched.size(), -1);
          }
        }) {}

 private:
  std::jthread thread_;
};

}  // namespace verbena::memory
