#pragma once

#include <cstddef>
#include <deque>
#include <optional>

namespace verbena::tunnel {

// Hands out unbroken parts of a buffer, and takes them back in the same order.
class Ring {
 public:
  explicit Ring(std::size_t capacity) : capacity_(capacity) {}

  // Where a part of that size would start, if there is room.
  [[nodiscard]] std::optional<std::size_t> find(std::size_t size) const {
    if (parts_.empty()) return size <= capacity_ ? std::optional<std::size_t>(0) : std::nullopt;
    const std::size_t oldest = parts_.front().start;
    const std::size_t next = parts_.back().end;
    const bool has_wrapped = next <= oldest;
    if (next + size <= (has_wrapped ? oldest : capacity_)) return next;
    return !has_wrapped && size <= oldest ? std::optional<std::size_t>(0) : std::nullopt;
  }

  // There must be room.
  std::size_t take(std::size_t size) {
    const std::size_t start = find(size).value();
    parts_.push_back({start, start + size});
    return start;
  }

  void release_oldest() { parts_.pop_front(); }
  void release_all() { parts_.clear(); }

 private:
  struct Part {
    std::size_t start;
    std::size_t end;
  };

  std::size_t capacity_;
  std::deque<Part> parts_;
};

}  // namespace verbena::tunnel
