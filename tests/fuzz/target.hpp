#pragma once

// What a fuzz target is, and how it reads its input.

#include <algorithm>
#include <concepts>
#include <cstdint>
#include <cstdio>
#include <cstdlib>
#include <initializer_list>
#include <map>
#include <span>
#include <string>
#include <vector>

namespace verbena::fuzz {

using Bytes = std::vector<std::byte>;
using View = std::span<const std::byte>;

struct Target {
  // True if the product took the input for sound. Some seed must get that far, or else the target
  // has fallen behind the product.
  bool (*run)(View input);
  std::vector<Bytes> (*seeds)();
};

inline std::map<std::string, Target>& targets() {
  static std::map<std::string, Target> all;
  return all;
}

inline bool add_target(const char* name, const Target& target) {
  return targets().emplace(name, target).second;
}

// Moves the process, before it has threads, to a network with only loopback, so that no input can
// reach anything else. False if the kernel forbids that.
bool enter_own_network();

inline void require(bool holds, const char* promise) {
  if (holds) return;
  std::fprintf(stderr, "broken promise: %s\n", promise);
  std::abort();
}

inline Bytes bytes_from(std::initializer_list<std::uint8_t> values) {
  const View view = std::as_bytes(std::span(values));
  return {view.begin(), view.end()};
}

inline void append(Bytes& bytes, View more) { bytes.insert(bytes.end(), more.begin(), more.end()); }

// An input, read as a series of decisions. Past its end all are zero, which is the honest one.
class Choices {
 public:
  explicit Choices(View input) : rest_(input) {}

  [[nodiscard]] bool any_left() const { return !rest_.empty(); }

  View bytes(std::size_t most) {
    const View taken = rest_.first(std::min(most, rest_.size()));
    rest_ = rest_.subspan(taken.size());
    return taken;
  }

  template <std::unsigned_integral T = std::uint8_t>
  T number() {
    T value = 0;
    std::ranges::copy(bytes(sizeof value), reinterpret_cast<std::byte*>(&value));
    return value;
  }

  std::uint8_t below(std::size_t limit) { return static_cast<std::uint8_t>(number() % limit); }
  bool flag() { return below(2) != 0; }

  template <class T>
  T one_of(std::initializer_list<T> values) {
    return values.begin()[below(values.size())];
  }

  // Mostly `honest`, or else a neighbour of it, or anything.
  template <std::unsigned_integral T>
  T near(T honest) {
    const std::uint8_t choice = number();
    if (choice < 0xd0) return honest;
    return choice < 0xf0 ? static_cast<T>(honest + choice - 0xe0) : number<T>();
  }

  // `honest`, mostly as it is, or else with some bytes changed or of another length.
  Bytes spoiled(View honest) {
    Bytes result(honest.begin(), honest.end());
    while (number() >= 0xc0) {
      const std::size_t at = number();
      if (at >= result.size()) {
        result.resize(number());
      } else {
        result[at] ^= std::byte{number()};
      }
    }
    return result;
  }

 private:
  View rest_;
};

}  // namespace verbena::fuzz
