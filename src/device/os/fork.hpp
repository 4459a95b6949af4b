#pragma once

// What keeps a parent and its forked child apart.

#include <atomic>
#include <cstddef>
#include <mutex>

namespace verbena::device {

inline constexpr std::size_t kMaxWorkers = 4;

// The locks that `fork` waits for, in the order in which they may be taken. Each worker thread
// holds one while it works, so a child never inherits half of a worker's step.
enum class ForkLock : std::size_t { kFirstWorker, kObjects = kMaxWorkers, kKeys, kDescriptors };
std::mutex& fork_lock(ForkLock which);

// Runs in every later child, before `fork` returns there.
void call_in_child(void (*action)());

// Remembers the process in which it was made.
class Origin {
 public:
  [[nodiscard]] bool is_inherited() const { return generation_ != current(); }
  static void enter_child() { process_generation.fetch_add(1, std::memory_order_relaxed); }

 private:
  static unsigned current() { return process_generation.load(std::memory_order_relaxed); }
  static inline std::atomic<unsigned> process_generation;
  unsigned generation_ = current();
};

// This process's T, made on first use. It is never destroyed, since threads may outlive `main`,
// and a child abandons its parent's, since threads that it lacks may hold the locks.
template <class T>
T& per_process() {
  struct Instance {
    Origin origin;
    Instance* abandoned;
    T value;
  };
  static std::atomic<Instance*> instance;
  Instance* seen = instance.load();
  if (seen != nullptr && !seen->origin.is_inherited()) return seen->value;
  auto* made = new Instance{{}, seen, {}};
  if (instance.compare_exchange_strong(seen, made)) return made->value;
  delete made;
  return seen->value;
}

}  // namespace verbena::device
