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

// Stays awake for what is likely to come sooner than a sleeping thread could be woken, though only
// on a core that nobody else wants. False if it has not come.
bool spin_until(auto has_come, std::chrono::microseconds limit) {
  const auto deadline = std::chrono::steady_clock::now() + limit;
  while (!has_come()) {
    if (std::chrono::steady_clock::now() >= deadline) return false;
    std::this_thread::yield();
  }
  return true;
}

}  // namespace verbena::device
