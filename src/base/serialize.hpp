#pragma once

// Values as they travel: integers big-endian, a bool or an enumeration in one byte, a string or a
// list as a 16-bit count and then its elements, an array as its elements, an optional value as a
// bool and then perhaps the value, a structure as its fields with no padding.

#include <algorithm>
#include <concepts>
#include <cstddef>
#include <cstdint>
#include <span>
#include <tuple>
#include <vector>

// A structure lists its fields in the order in which they travel. Enumerations start at 1.
#define VERBENA_FIELDS(...)                       \
  auto fields() { return std::tie(__VA_ARGS__); } \
  [[nodiscard]] auto fields() const { return std::tie(__VA_ARGS__); }

namespace verbena {

template <class T>
concept HasFields = requires(T value) { value.fields(); };
template <class T>
concept List = requires(T value) { value.resize(0); };
template <class T>
concept Array = requires(T value) { value.fill({}); };
template <class T>
concept Optional = requires(T value) { value.has_value(); };
template <class T>
concept Octet = std::same_as<T, char> || std::same_as<T, std::byte>;

class Serializer {
 public:
  template <class T>
  void put(const T& value) {
    if constexpr (HasFields<T>) {
      std::apply([this](const auto&... field) { (this->put(field), ...); }, value.fields());
    } else if constexpr (Array<T>) {
      for (const auto& element : value) put(element);
    } else if constexpr (Optional<T>) {
      put(value.has_value());
      if (value) put(*value);
    } else if constexpr (List<T>) {
      put(static_cast<std::uint16_t>(value.size()));
      if constexpr (Octet<typename T::value_type>) {
        const auto octets = std::as_bytes(std::span(value));
        bytes_.insert(bytes_.end(), octets.begin(), octets.end());
      } else {
        for (const auto& element : value) put(element);
      }
    } else {
      for (std::size_t left = sizeof(T); left-- > 0;) {
        bytes_.push_back(static_cast<std::byte>(static_cast<std::uint64_t>(value) >> (8 * left)));
      }
    }
  }

  std::vector<std::byte> take() && { return std::move(bytes_); }

 private:
  std::vector<std::byte> bytes_;
};

class Deserializer {
 public:
  explicit Deserializer(std::span<const std::byte> bytes) : rest_(bytes) {}

  // False if the bytes run out or hold no such value.
  template <class T>
  [[nodiscard]] bool get(T& value) {
    if constexpr (HasFields<T>) {
      return std::apply([this](auto&... field) { return (this->get(field) && ...); },
                        value.fields());
    } else if constexpr (Array<T>) {
      return std::ranges::all_of(value, [this](auto& element) { return this->get(element); });
    } else if constexpr (Optional<T>) {
      bool is_present = false;
      return get(is_present) && (!is_present || get(value.emplace(typename T::value_type())));
    } else if constexpr (List<T>) {
      return get_list(value);
    } else {
      return get_number(value);
    }
  }

  [[nodiscard]] bool is_at_end() const { return rest_.empty(); }

 private:
  std::span<const std::byte> take(std::size_t count) {
    const std::span<const std::byte> front = rest_.first(count);
    rest_ = rest_.subspan(count);
    return front;
  }

  template <class T>
  bool get_list(T& list) {
    std::uint16_t count = 0;
    if (!get(count) || count > rest_.size()) return false;
    list.resize(count);
    if constexpr (Octet<typename T::value_type>) {
      std::ranges::copy(take(count), std::as_writable_bytes(std::span(list)).begin());
      return true;
    } else {
      return std::ranges::all_of(list, [this](auto& element) { return this->get(element); });
    }
  }

  template <class T>
  bool get_number(T& value) {
    if (rest_.size() < sizeof(T)) return false;
    std::uint64_t number = 0;
    for (const std::byte byte : take(sizeof(T))) number = number << 8 | std::to_integer<int>(byte);
    value = static_cast<T>(number);
    if constexpr (std::is_enum_v<T> && !Octet<T>) {
      return number != 0 && value < T::kEnd;
    } else {
      return static_cast<std::uint64_t>(value) == number;
    }
  }

  std::span<const std::byte> rest_;
};

}  // namespace verbena
