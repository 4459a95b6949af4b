#include "memory/postcopy/madvise_calls.hpp"

#include <sys/mman.h>
#include <sys/syscall.h>

#include <array>
#include <cinttypes>
#include <filesystem>
#include <thread>
#include <vector>

#include "base/try.hpp"
#include "memory/kernel.hpp"
#include "memory/pages.hpp"
#include "memory/proc.hpp"

namespace verbena::memory {
namespace {

using std::chrono::nanoseconds;
using std::chrono::steady_clock;

// A caller that was woken in vain is asleep again after microseconds. The rest is for a virtual
// processor that stalls, which counts as running.
constexpr std::chrono::milliseconds kLongerThanAWakeUp(10);
constexpr std::chrono::microseconds kBetweenLooks(20);
constexpr std::chrono::seconds kLongestSearch(2);

// Nothing, if it has ended.
std::optional<nanoseconds> processor_time_of(pid_t thread) {
  constexpr unsigned kThreadsScheduledTime = 6;  // The kernel's encoding of pthread_getcpuclockid.
  timespec time{};
  const auto clock =
      static_cast<clockid_t>(~static_cast<unsigned>(thread) << 3 | kThreadsScheduledTime);
  if (clock_gettime(clock, &time) != 0) return std::nullopt;
  return std::chrono::seconds(time.tv_sec) + nanoseconds(time.tv_nsec);
}

}  // namespace

Expected<> MadviseCalls::find() {
  // Listed first, so that one descriptor is enough.
  std::vector<pid_t> threads;
  std::error_code error;
  for (const auto& entry : std::filesystem::directory_iterator("/proc/self/task", error)) {
    const pid_t thread = threads.emplace_back(std::stoi(entry.path().filename()));
    if (since_wake_up_) {
      since_wake_up_->try_emplace(thread, processor_time_of(thread).value_or(nanoseconds()));
    }
  }
  if (is_shortage(error.value())) {
    return fail(ErrorCode::kSystem, "cannot list /proc/self/task: " + error_text(error.value()));
  }
  const steady_clock::time_point deadline = steady_clock::now() + kLongestSearch;
  for (const pid_t thread : threads) VERBENA_TRY(look_at(thread, deadline));
  return {};
}

// Of a thread that can run, /proc says only that. If it may be a caller that was woken in vain, it
// is watched until it sleeps, or has run for too long to be one.
Expected<> MadviseCalls::look_at(pid_t thread, steady_clock::time_point deadline) {
  const std::string path = "/proc/self/task/" + std::to_string(thread) + "/syscall";
  std::string text = VERBENA_TRY(read_proc(path));
  // One look is not enough: it says the same of a thread that is just falling asleep.
  for (bool is_last = false; text.starts_with("running") && !is_last;) {
    const std::optional<nanoseconds> time = processor_time_of(thread);
    is_last = !since_wake_up_ || calls_.contains(thread) || !time ||
              *time - since_wake_up_->at(thread) >= kLongerThanAWakeUp ||
              steady_clock::now() >= deadline;
    if (!is_last) std::this_thread::sleep_for(kBetweenLooks);
    text = VERBENA_TRY(read_proc(path));
  }
  if (text.starts_with("running")) return {};

  long number = -1;
  std::array<std::uint64_t, 4> arguments{};
  std::sscanf(text.c_str(), "%ld %" SCNx64 " %" SCNx64 " %" SCNx64 " %" SCNx64, &number,
              arguments.data(), &arguments[1], &arguments[2], &arguments[3]);
  if (number == SYS_madvise) {
    const PageRun bytes = PageRun{arguments[0], arguments[1]}.widened(page_size());
    calls_[thread] = {bytes.first, bytes.end(), arguments[2] & UINT32_MAX};
  } else if (number == SYS_process_madvise) {
    // Its ranges are in memory that may be missing, so they are not looked at.
    calls_[thread] = {0, UINTPTR_MAX, arguments[3] & UINT32_MAX};
  } else {
    calls_.erase(thread);
  }
  return {};
}

std::optional<bool> MadviseCalls::take(std::uintptr_t start, std::uintptr_t end) {
  since_wake_up_.emplace();
  bool keeps = false;
  bool removes = false;
  bool may_remove = false;
  // Any of these may have been let go, so each must be found again.
  std::erase_if(calls_, [&](const auto& entry) {
    const Call& call = entry.second;
    if (call.start > start || call.end < end) return false;
    keeps |= call.advice == MADV_DONTNEED || call.advice == MADV_DONTNEED_LOCKED;
    (call.end == UINTPTR_MAX ? may_remove : removes) |= call.advice == MADV_REMOVE;
    return true;
  });
  // If two calls cover it and one removes it, then it goes, whichever was announced.
  if (removes) return true;
  return keeps != may_remove ? std::optional(may_remove) : std::nullopt;
}

void MadviseCalls::forget() {
  calls_.clear();
  since_wake_up_.reset();
}

}  // namespace verbena::memory
