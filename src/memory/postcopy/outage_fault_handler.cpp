#include "memory/postcopy/outage_fault_handler.hpp"

#include <poll.h>
#include <sys/eventfd.h>

#include <array>

#include "base/thread.hpp"

namespace verbena::memory {
namespace {

constexpr int kRetryMilliseconds = 10;

bool has_read_events(Placer& placer) {
  try {
    return placer.read_events().has_value();
  } catch (const std::bad_alloc&) {
    return false;
  }
}

}  // namespace

Expected<std::unique_ptr<OutageFaultHandler>> OutageFaultHandler::create(Placer& placer) {
  UniqueFd change(eventfd(0, EFD_CLOEXEC | EFD_NONBLOCK));
  if (!change) return fail(ErrorCode::kSystem, "cannot create an eventfd: " + error_text());
  return std::make_unique<OutageFaultHandler>(placer, std::move(change));
}

OutageFaultHandler::OutageFaultHandler(Placer& placer, UniqueFd change)
    : placer_(placer),
      change_(std::move(change)),
      thread_(start_thread("verbena-outage", [this](const auto& stop) { serve(stop); })) {}

void OutageFaultHandler::set_active(bool is_active) {
  const std::scoped_lock lock(mutex_);
  is_active_ = is_active;
  eventfd_write(change_.get(), 1);
}

void OutageFaultHandler::serve(const std::stop_token& stop) {
  const std::stop_callback wake(stop, [this] { eventfd_write(change_.get(), 1); });
  while (!stop.stop_requested()) {
    std::unique_lock lock(mutex_);
    const bool is_active = is_active_;
    const bool has_failed = is_active && !has_read_events(placer_);  // For a shortage.
    lock.unlock();
    std::array watched{pollfd{.fd = change_.get(), .events = POLLIN},
                       pollfd{.fd = placer_.fd(), .events = POLLIN}};
    poll(watched.data(), is_active && !has_failed ? 2 : 1, has_failed ? kRetryMilliseconds : -1);
    eventfd_t ignored = 0;
    eventfd_read(change_.get(), &ignored);
  }
}

}  // namespace verbena::memory
