#include "rdma/waiter.hpp"

#include <fcntl.h>
#include <poll.h>
#include <sys/eventfd.h>

#include <vector>

#include "rdma/handle.hpp"

namespace verbena::rdma {

Expected<std::unique_ptr<Waiter>> Waiter::create(const std::stop_token& cancel) {
  UniqueFd event(eventfd(0, EFD_CLOEXEC | EFD_NONBLOCK));
  if (!event) return cannot("create an eventfd");
  return std::make_unique<Waiter>(std::move(event), cancel);
}

Waiter::Waiter(UniqueFd event, const std::stop_token& cancel)
    : event_(std::move(event)), cancel_(cancel), on_cancel_(cancel, [this] { wake(); }) {}

void Waiter::wake() const { eventfd_write(event_.get(), 1); }

void Waiter::wait(std::span<const int> descriptors, Time until,
                  std::span<const pollfd> others) const {
  std::vector<pollfd> watched{{.fd = event_.get(), .events = POLLIN}};
  for (const int descriptor : descriptors) watched.push_back({.fd = descriptor, .events = POLLIN});
  watched.insert(watched.end(), others.begin(), others.end());
  const Time now = Clock::now();
  const std::chrono::nanoseconds left = std::max(until, now) - now;
  const timespec limit{.tv_sec = left.count() / std::nano::den,
                       .tv_nsec = left.count() % std::nano::den};
  ppoll(watched.data(), watched.size(), &limit, nullptr);
  eventfd_t ignored = 0;
  if (watched.front().revents != 0) eventfd_read(event_.get(), &ignored);
}

Expected<> Waiter::check_cancelled() const {
  if (cancel_.stop_requested()) return fail(ErrorCode::kCancelled, "the migration was cancelled");
  return {};
}

Expected<> make_nonblocking(int descriptor) {
  if (fcntl(descriptor, F_SETFL, fcntl(descriptor, F_GETFL) | O_NONBLOCK) == 0) return {};
  return cannot("set up an event descriptor");
}

}  // namespace verbena::rdma
