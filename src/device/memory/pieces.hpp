#pragma once

// Scattered memory.

#include <sys/uio.h>

#include <algorithm>
#include <atomic>
#include <cstddef>
#include <cstring>
#include <span>

#include "device/os/mapping.hpp"

namespace verbena::device {

using Bytes = std::span<const std::byte>;
using Pieces = std::span<const iovec>;

inline std::size_t size_of(Pieces pieces) {
  std::size_t size = 0;
  for (const iovec& piece : pieces) size += piece.iov_len;
  return size;
}

// Calls `visit(address, size, offset)` for each part of the first `limit` bytes, and counts them.
std::size_t for_each_piece(Pieces pieces, std::size_t limit, auto visit) {
  std::size_t done = 0;
  for (const iovec& piece : pieces) {
    const std::size_t size = std::min(piece.iov_len, limit - done);
    if (size != 0) visit(static_cast<std::byte*>(piece.iov_base), size, done);
    done += size;
  }
  return done;
}

// The bytes from `begin` up to `end`. `storage` has room for as many pieces.
inline Pieces slice(Pieces pieces, std::size_t begin, std::size_t end, std::span<iovec> storage) {
  std::size_t count = 0;
  for_each_piece(pieces, end, [&](std::byte* at, std::size_t size, std::size_t done) {
    const std::size_t skipped = begin - std::min(begin, done);
    if (skipped < size) storage[count++] = {at + skipped, size - skipped};
  });
  return storage.first(count);
}

inline std::size_t scatter(Bytes from, Pieces to) {
  return for_each_piece(to, from.size(), [from](std::byte* at, std::size_t size, std::size_t done) {
    std::memcpy(at, from.data() + done, size);
  });
}

// Programs poll a WRITE's last byte. The pieces are as long as the bytes, which are not empty.
inline void scatter_last_byte_last(Bytes from, Pieces to) {
  scatter(from.first(from.size() - 1), to);
  auto* last = static_cast<std::byte*>(to.back().iov_base) + to.back().iov_len - 1;
  std::atomic_ref(*last).store(from.back(), std::memory_order_release);
}

inline std::size_t gather(Pieces from, std::span<std::byte> to) {
  return for_each_piece(from, to.size(), [to](std::byte* at, std::size_t size, std::size_t done) {
    std::memcpy(to.data() + done, at, size);
  });
}

inline bool fault_in(Pieces pieces, std::size_t limit, bool writable) {
  bool accessible = true;
  for_each_piece(pieces, limit, [&](std::byte* at, std::size_t size, std::size_t) {
    accessible = accessible && fault_in(at, size, writable);
  });
  return accessible;
}

}  // namespace verbena::device
