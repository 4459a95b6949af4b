#pragma once

#include <atomic>
#include <cstdint>

namespace verbena::rdma {

// For as long as it lives, counts bytes that the engine has had a device pin. What else the process
// has pinned is the application's, and may be written to behind the tracker's back.
class OwnPins {
 public:
  explicit OwnPins(std::uint64_t bytes) : bytes_(bytes) { sum() += bytes_; }
  OwnPins(const OwnPins&) = delete;
  OwnPins& operator=(const OwnPins&) = delete;
  ~OwnPins() { sum() -= bytes_; }

  // Of every migration in this process.
  static std::uint64_t total() { return sum(); }

 private:
  static std::atomic<std::uint64_t>& sum() {
    static std::atomic<std::uint64_t> bytes = 0;
    return bytes;
  }

  const std::uint64_t bytes_;
};

}  // namespace verbena::rdma
