#include "device/os/fork.hpp"

#include <pthread.h>

#include <array>
#include <vector>

namespace verbena::device {
namespace {

struct ForkState {
  std::array<std::mutex, static_cast<std::size_t>(ForkLock::kDescriptors) + 1> locks;
  std::vector<void (*)()> child_actions;  // Guarded by ForkLock::kDescriptors.
};

ForkState& fork_state();

void lock_all() {
  for (std::mutex& lock : fork_state().locks) lock.lock();
}

void unlock_all() {
  for (std::mutex& lock : fork_state().locks) lock.unlock();
}

void separate_child() {
  Origin::enter_child();
  for (void (*action)() : fork_state().child_actions) action();
  unlock_all();
}

ForkState& fork_state() {
  static ForkState& state = *[] {
    auto* made = new ForkState;
    pthread_atfork(lock_all, unlock_all, separate_child);
    return made;
  }();
  return state;
}

}  // namespace

std::mutex& fork_lock(ForkLock which) {
  return fork_state().locks[static_cast<std::size_t>(which)];
}

void call_in_child(void (*action)()) {
  const std::scoped_lock lock(fork_lock(ForkLock::kDescriptors));
  fork_state().child_actions.push_back(action);
}

}  // namespace verbena::device
