#include "device/os/mutex.hpp"

#include <fstream>
#include <string>
#include <thread>
#include <vector>

#include <gtest/gtest.h>

namespace verbena::device {
namespace {

bool is_asleep(pid_t thread) {
  std::string status;
  std::getline(std::ifstream("/proc/self/task/" + std::to_string(thread) + "/stat"), status);
  return status.find(") S ") != std::string::npos;
}

TEST(FairMutex, IsNotTakenAgainBeforeAThreadThatHasWaitedLong) {
  for (int round = 0; round < 20; ++round) {
    FairMutex mutex;
    std::atomic<pid_t> waiter = 0;
    bool has_had_it = false;
    std::jthread thread;
    std::unique_lock lock(mutex);
    thread = std::jthread([&] {
      waiter = gettid();
      const std::scoped_lock own(mutex);
      has_had_it = true;
    });
    while (!is_asleep(waiter)) std::this_thread::yield();
    std::this_thread::sleep_for(2 * FairMutex::kLongWait);
    lock.unlock();
    lock.lock();
    ASSERT_TRUE(has_had_it);
  }
}

TEST(FairMutex, AdmitsOneThreadAtATime) {
  constexpr int kThreads = 4;
  constexpr int kRounds = 20'000;
  FairMutex mutex;
  int count = 0;
  {
    std::vector<std::jthread> threads(kThreads);
    for (std::jthread& thread : threads) {
      thread = std::jthread([&] {
        for (int round = 0; round < kRounds; ++round) {
          const std::scoped_lock lock(mutex);
          const int seen = count;
          if (round % 2000 == 0) std::this_thread::sleep_for(2 * FairMutex::kLongWait);
          count = seen + 1;
        }
      });
    }
  }
  EXPECT_EQ(count, kThreads * kRounds);
}

}  // namespace
}  // namespace verbena::device
