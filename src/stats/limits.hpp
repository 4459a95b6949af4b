#pragma once

#include <chrono>
#include <cstdint>
#include <functional>

#include "verbena/options.hpp"

namespace verbena {

// What the application wants of a source now: its options, as its Steering has changed them. Any
// thread may read it.
class Limits {
 public:
  // `on_change` runs on the thread that steers, under the Steering's lock, so it must only wake
  // another thread. It is not called once this object has been destroyed.
  explicit Limits(const SendOptions& options, std::function<void()> on_change = {});
  Limits(const Limits&) = delete;
  Limits& operator=(const Limits&) = delete;
  ~Limits();

  [[nodiscard]] std::uint64_t max_bandwidth() const;
  [[nodiscard]] std::chrono::microseconds max_downtime() const;
  [[nodiscard]] bool wants_postcopy() const;

 private:
  const std::uint64_t first_bandwidth_;
  const std::chrono::microseconds first_downtime_;
  const Steering steering_;
  const std::function<void()> on_change_;
};

}  // namespace verbena
