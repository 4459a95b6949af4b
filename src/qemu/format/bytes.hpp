#pragma once

#include <cstddef>
#include <cstring>
#include <optional>
#include <span>
#include <string_view>
#include <vector>

namespace verbena::qemu {

using Bytes = std::vector<std::byte>;
using View = std::span<const std::byte>;

template <class Record>
View bytes_of(const Record& record) {
  static_assert(alignof(Record) == 1, "a record is made of bytes alone");
  return std::as_bytes(std::span(&record, 1));
}

inline std::string_view text_of(View bytes) {
  return {reinterpret_cast<const char*>(bytes.data()), bytes.size()};
}

// Nothing if the bytes end before it does.
template <class Record>
std::optional<Record> record_at(View bytes, std::size_t index = 0) {
  if (index >= bytes.size() / sizeof(Record)) return std::nullopt;
  Record record;
  std::memcpy(&record, &bytes[index * sizeof(Record)], sizeof record);
  return record;
}

}  // namespace verbena::qemu
