#pragma once

#include <chrono>
#include <thread>

namespace verbena::device {

// Waits for another thread or process to finish a copy. That is rare and brief, so the copier pays
// for no wake-up.
void wait_until(auto is_done) {
  for (int attempt = 0; !is_done(); ++attempt) {
    if (attempt < 100) {
      std::this_thread::yield();
    } else {
      std::this_thread::sleep_for(std::chrono::microseconds(200));
    }
  }
}

}  // namespace verbena::device
