#pragma once

#include <algorithm>

namespace verbena::device {

// Decides whether a thread that arms a completion queue first watches it for a moment. That pays if
// the thread would only go to sleep, and is soon answered; otherwise it delays the program's other
// work. So it goes on only while nearly every watch sees a completion.
class SpinPolicy {
 public:
  bool should_spin() {
    if (pause_ == 0) return true;
    --pause_;
    return false;
  }

  void note(bool saw_completion) {
    credit_ = saw_completion ? std::min(credit_ + 1, kMostCredit) : credit_ - kCostOfMiss;
    if (credit_ == kMostCredit) next_pause_ = kFirstPause;
    if (credit_ >= 0) return;
    credit_ = 0;
    pause_ = next_pause_;
    next_pause_ = std::min(2 * next_pause_, kLongestPause);
  }

 private:
  static constexpr int kCostOfMiss = 8;
  static constexpr int kMostCredit = 8 * kCostOfMiss;
  static constexpr int kFirstPause = 32;
  static constexpr int kLongestPause = 4096;

  int credit_ = 0;
  int pause_ = kFirstPause;
  int next_pause_ = kFirstPause;
};

}  // namespace verbena::device
