#include "device/os/fork.hpp"

#include <fcntl.h>
#include <pthread.h>
#include <sys/eventfd.h>
#include <unistd.h>

#include <array>
#include <cerrno>
#include <map>
#include <utility>
#include <vector>

namespace verbena::device {
namespace {

struct ForkState {
  std::array<std::mutex, static_cast<std::size_t>(ForkLock::kDescriptors) + 1> locks;
  // Both are guarded by ForkLock::kDescriptors.
  std::map<int, PrivateFd::InChild> descriptors;
  std::vector<void (*)()> child_actions;
};

ForkState& fork_state();

void lock_all() {
  for (std::mutex& lock : fork_state().locks) lock.lock();
}

void unlock_all() {
  for (std::mutex& lock : fork_state().locks) lock.unlock();
}

// Keeps the number, which the program knows, and its blocking mode.
void renew_counter(int fd) {
  const int mode = (fcntl(fd, F_GETFL) & O_NONBLOCK) != 0 ? EFD_NONBLOCK : 0;
  const int fresh = eventfd(0, EFD_CLOEXEC | EFD_SEMAPHORE | mode);
  dup3(fresh, fd, O_CLOEXEC);
  close(fresh);
}

void separate_child() {
  ForkState& state = fork_state();
  Origin::enter_child();
  std::erase_if(state.descriptors, [](const auto& entry) {
    const bool closes = entry.second == PrivateFd::InChild::kClose;
    if (closes) close(entry.first);
    return closes;
  });
  for (const auto& entry : state.descriptors) renew_counter(entry.first);
  for (void (*action)() : state.child_actions) action();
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

PrivateFd::PrivateFd(const std::function<int()>& open, InChild in_child) : in_child_(in_child) {
  const std::scoped_lock lock(fork_lock(ForkLock::kDescriptors));
  fd_ = open();
  if (fd_ >= 0) fork_state().descriptors[fd_] = in_child;
}

PrivateFd& PrivateFd::operator=(PrivateFd&& other) noexcept {
  reset();
  fd_ = std::exchange(other.fd_, -1);
  in_child_ = other.in_child_;
  origin_ = other.origin_;
  return *this;
}

void PrivateFd::reset() {
  const int fd = std::exchange(fd_, -1);
  if (fd < 0 || (origin_.is_inherited() && in_child_ == InChild::kClose)) return;
  const int error = errno;
  const std::scoped_lock lock(fork_lock(ForkLock::kDescriptors));
  fork_state().descriptors.erase(fd);
  close(fd);
  errno = error;
}

}  // namespace verbena::device
