#pragma once

#include <atomic>
#include <chrono>
#include <cstdint>
#include <functional>
#include <optional>
#include <thread>

namespace verbena::device {

// A thread that takes parts of a long copy to another core. The caller works from the first part
// on and the helper from the last, so nobody waits for it to wake, and each keeps to its own cache.
class CopyHelper {
 public:
  // Does the parts from `first` up to `end`, and says whether it could.
  using Task = std::function<bool(std::size_t first, std::size_t end)>;

  // Neither may overlap with `share`.
  void start();
  void stop();

  // Has each part done once, in any order, and says whether all succeeded. The caller does them all
  // if it may use only one core, or if the others seem to have work of their own.
  bool share(std::uint16_t parts, const Task& task);

 private:
  using Clock = std::chrono::steady_clock;
  enum class End { kFirst, kLast };
  enum class State { kAwake, kAsleep, kStopping };
  struct alignas(4) Range {
    std::uint16_t first;
    std::uint16_t end;
  };

  bool keep_off_this_core();
  bool work_together(std::uint16_t parts, const Task& task);
  std::optional<std::size_t> claim(End end);
  void help();
  void help_with(std::size_t part);
  [[nodiscard]] bool has_work() const;

  std::thread thread_;
  std::atomic<State> state_ = State::kAwake;
  std::atomic<unsigned> callers_ = 0;
  std::atomic<Clock::time_point> rests_until_{};

  // Written by the caller that found no other, while no part is open.
  int avoided_core_ = -1;
  const Task* task_ = nullptr;

  std::atomic<Range> unclaimed_{};
  std::atomic<std::size_t> parts_helped_ = 0;
  std::atomic<bool> has_failed_ = false;
};

}  // namespace verbena::device
