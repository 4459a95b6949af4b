#pragma once

// A workload that does what databases, collectors and profilers do to their memory, and knows what
// each page must hold.

#include <fcntl.h>
#include <liburing.h>
#include <sys/mman.h>
#include <sys/time.h>

#include <algorithm>
#include <atomic>
#include <csignal>
#include <cstring>
#include <mutex>
#include <random>
#include <set>
#include <span>
#include <string>
#include <thread>
#include <vector>

#include "base/unique_fd.hpp"

namespace verbena::test {

class RestlessWorkload {
 public:
  static constexpr std::size_t kSize = 8 << 20;

  // The habits are any of: shared, direct, fixed, discards, mprotect, signals.
  RestlessWorkload(std::set<std::string> habits, std::uint64_t seed)
      : habits_(std::move(habits)), random_(seed) {
    const int kind = has("shared") ? MAP_SHARED : MAP_PRIVATE;
    memory_ = static_cast<std::byte*>(
        mmap(nullptr, kSize, PROT_READ | PROT_WRITE, kind | MAP_ANONYMOUS, -1, 0));
  }
  RestlessWorkload(const RestlessWorkload&) = delete;
  RestlessWorkload& operator=(const RestlessWorkload&) = delete;

  [[nodiscard]] std::span<std::byte> memory() const { return {memory_, kSize}; }

  // For the source. Habits that the kernel forbids are left out.
  void fill() {
    for (std::size_t page = 0; page < 3 * pages_ / 4; ++page) write(page, random_() | 1);
    if (!has("direct") && !has("fixed")) return;
    file_.reset(open(VERBENA_TEST_FOLDER, O_TMPFILE | O_RDWR | O_CLOEXEC, 0600));
    std::vector<std::uint64_t> words(page_size_ / 8);
    for (std::uint64_t tag = 1; tag <= 2 * kReadPages; ++tag) {
      stamp(words, tag);
      if (::write(file_.get(), words.data(), page_size_) < 0) file_.reset();
    }
    if (has("direct") && fsync(file_.get()) == 0) fcntl(file_.get(), F_SETFL, O_DIRECT);
    const iovec buffer{memory_, kSize / 8};
    has_ring_ = has("fixed") && io_uring_queue_init(4, &ring_, 0) == 0 &&
                io_uring_register_buffers(&ring_, &buffer, 1) == 0;
  }

  // The thread starts idle, so that running needs nothing that could be short.
  void start_thread() {
    worker_ = std::jthread([this](const std::stop_token& stop) {
      for (; !stop.stop_requested(); std::this_thread::sleep_for(std::chrono::microseconds(200))) {
        const std::scoped_lock lock(mutex_);
        if (is_running_) step();
      }
    });
  }

  void resume() {
    const std::scoped_lock lock(mutex_);
    is_running_ = true;
    if (has("signals")) start_profiler();
  }
  void pause() {
    is_running_ = false;
    const std::scoped_lock lock(mutex_);
  }
  // The engine refuses a region that is unreadable when it starts.
  void allow_protection() { may_protect_ = true; }
  void protect_some() {
    for (int count = 0; has("mprotect") && count < 8; ++count) protect(random_() % pages_);
  }

  [[nodiscard]] std::vector<std::byte> save() const {
    const auto bytes = std::as_bytes(std::span(tags_));
    return {bytes.begin(), bytes.end()};
  }
  void load(std::span<const std::byte> state) {
    std::memcpy(tags_.data(), state.data(), state.size());
  }

  // While it is paused.
  bool is_right() {
    for (std::size_t page = 0; page < pages_; ++page) check(page);
    return is_right_;
  }

 private:
  static constexpr std::size_t kReadPages = 32;

  [[nodiscard]] bool has(const std::string& habit) const { return habits_.contains(habit); }
  [[nodiscard]] std::byte* address_of(std::size_t page) const {
    return memory_ + page * page_size_;
  }

  // A tag of zero stands for zeros.
  static void stamp(std::span<std::uint64_t> words, std::uint64_t tag) {
    for (std::size_t at = 0; at < words.size(); ++at) words[at] = tag * (2 * at + 1);
  }

  void write(std::size_t page, std::uint64_t tag) {
    unprotect(page, 1);
    stamp({reinterpret_cast<std::uint64_t*>(address_of(page)), page_size_ / 8}, tags_[page] = tag);
  }

  void check(std::size_t page) {
    unprotect(page, 1);
    stamp(expected_, tags_[page]);
    is_right_ &= std::memcmp(address_of(page), expected_.data(), page_size_) == 0;
  }

  // The profiler's pages stay readable.
  void protect(std::size_t page) {
    if (page < pages_ / 4) return;
    is_protected_[page] = mprotect(address_of(page), page_size_, PROT_NONE) == 0;
  }
  void unprotect(std::size_t first, std::size_t count) {
    for (std::size_t page = first; page < first + count; ++page) {
      if (is_protected_[page]) mprotect(address_of(page), page_size_, PROT_READ | PROT_WRITE);
      is_protected_[page] = false;
    }
  }

  void discard(std::size_t first, std::size_t count) {
    unprotect(first, count);
    const bool keeps = has("shared") && random_() % 2 == 0;
    const int advice = has("shared") && !keeps ? MADV_REMOVE : MADV_DONTNEED;
    if (madvise(address_of(first), count * page_size_, advice) != 0) is_right_ = false;
    if (!keeps) std::fill_n(&tags_[first], count, 0);
  }

  void read_file() {
    const bool is_fixed = has_ring_ && random_() % 2 == 0;
    const std::size_t first = random_() % ((is_fixed ? pages_ / 8 : pages_) - kReadPages);
    const std::size_t skipped = random_() % kReadPages;
    const auto size = static_cast<unsigned>(kReadPages * page_size_);
    const auto offset = static_cast<off_t>(skipped * page_size_);
    unprotect(first, kReadPages);
    ssize_t result = 0;
    if (is_fixed) {
      io_uring_prep_read_fixed(io_uring_get_sqe(&ring_), file_.get(), address_of(first), size,
                               offset, 0);
      io_uring_submit(&ring_);
      io_uring_cqe* done = nullptr;
      while (io_uring_wait_cqe(&ring_, &done) != 0) {
      }
      result = done->res;
      io_uring_cqe_seen(&ring_, done);
    } else {
      result = pread(file_.get(), address_of(first), size, offset);
    }
    is_right_ &= result == size;
    for (std::size_t page = 0; page < kReadPages; ++page) tags_[first + page] = skipped + page + 1;
  }

  void step() {
    const std::size_t page = random_() % pages_;
    const auto choice = random_() % 8;
    // A discard would part the registered buffer from the pages that the ring has pinned.
    if (choice < 2 && has("discards") && page >= pages_ / 8) {
      discard(page, std::min<std::size_t>(1 + random_() % 16, pages_ - page));
    } else if (choice == 2 && has("mprotect") && may_protect_) {
      protect(page);
    } else if (choice == 3 && file_) {
      read_file();
    } else if (choice < 6) {
      check(page);
    } else {
      write(page, random_() | 1);
    }
  }

  void start_profiler() const {
    profiled = memory_;
    struct sigaction action{};
    action.sa_flags = SA_RESTART;
    action.sa_handler = [](int) {
      static std::atomic<std::size_t> samples = 0;
      const volatile std::byte* byte = profiled + samples++ * 37 * 4096 % (kSize / 4);
      [[maybe_unused]] const std::byte sample = *byte;
    };
    sigaction(SIGALRM, &action, nullptr);
    const itimerval often{{0, 500}, {0, 500}};
    setitimer(ITIMER_REAL, &often, nullptr);
  }

  static inline std::atomic<std::byte*> profiled = nullptr;

  const std::set<std::string> habits_;
  const std::size_t page_size_ = getpagesize();
  const std::size_t pages_ = kSize / page_size_;
  std::byte* memory_;
  std::atomic<bool> may_protect_ = false;
  std::atomic<bool> is_running_ = false;

  std::mutex mutex_;  // Guards the rest while it runs.
  std::mt19937_64 random_;
  std::vector<std::uint64_t> tags_ = std::vector<std::uint64_t>(pages_);
  std::vector<bool> is_protected_ = std::vector<bool>(pages_);
  std::vector<std::uint64_t> expected_ = std::vector<std::uint64_t>(page_size_ / 8);
  bool is_right_ = true;
  UniqueFd file_;
  io_uring ring_{};
  bool has_ring_ = false;
  std::jthread worker_;
};

}  // namespace verbena::test
