// Both sides of a Steering: the application's, which writes, and the engine's, which reads.

#include "stats/limits.hpp"

#include <mutex>
#include <optional>
#include <vector>

namespace verbena {

struct Steering::State {
  template <class Value>
  void change(Value& setting, const std::type_identity_t<Value>& value) {
    const std::scoped_lock lock(mutex);
    setting = value;
    for (const std::function<void()>* on_change : watchers) (*on_change)();
  }
  template <class Value>
  Value read(const Value& setting) {
    const std::scoped_lock lock(mutex);
    return setting;
  }

  std::mutex mutex;  // Guards the rest.
  std::optional<std::uint64_t> max_bandwidth;
  std::optional<std::chrono::microseconds> max_downtime;
  bool wants_postcopy = false;
  std::vector<const std::function<void()>*> watchers;
};

Steering::Steering() : state_(std::make_shared<State>()) {}

void Steering::set_max_bandwidth(std::uint64_t bytes_per_second) const {
  state_->change(state_->max_bandwidth, bytes_per_second);
}

void Steering::set_max_downtime(std::chrono::microseconds time) const {
  state_->change(state_->max_downtime, time);
}

void Steering::start_postcopy() const { state_->change(state_->wants_postcopy, true); }

Limits::Limits(const SendOptions& options, std::function<void()> on_change)
    : first_bandwidth_(options.max_bandwidth),
      first_downtime_(options.max_downtime),
      steering_(options.steering ? *options.steering : Steering()),
      on_change_(std::move(on_change)) {
  const std::scoped_lock lock(steering_.state_->mutex);
  if (on_change_) steering_.state_->watchers.push_back(&on_change_);
}

Limits::~Limits() {
  const std::scoped_lock lock(steering_.state_->mutex);
  std::erase(steering_.state_->watchers, &on_change_);
}

std::uint64_t Limits::max_bandwidth() const {
  return steering_.state_->read(steering_.state_->max_bandwidth).value_or(first_bandwidth_);
}

std::chrono::microseconds Limits::max_downtime() const {
  return steering_.state_->read(steering_.state_->max_downtime).value_or(first_downtime_);
}

bool Limits::wants_postcopy() const {
  return steering_.state_->read(steering_.state_->wants_postcopy);
}

}  // namespace verbena
