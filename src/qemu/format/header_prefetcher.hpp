#pragma once

#include <cstdint>
#include <vector>

#include "base/big_endian.hpp"
#include "qemu/format/bytes.hpp"

namespace verbena::qemu {

// Fetches the words between a file's pages, many to a system call, on the guess that more pages
// follow. Reading each by itself would take longer than sending the pages.
class HeaderPrefetcher {
 public:
  HeaderPrefetcher(int fd, std::uint64_t file_size);

  // The word at `position`, which follows a page; the next may be `stride` further. It is empty if
  // the caller should read it itself, and valid until the next call.
  View word_at(std::uint64_t position, std::size_t stride);

 private:
  void fetch(std::uint64_t position, std::size_t stride);

  const int fd_;
  const std::uint64_t file_size_;
  std::size_t most_threads_;
  std::vector<Be64> words_;
  std::span<const Be64> unread_;
  bool is_of_use_ = true;  // Not for a file that cannot be mapped.
  std::uint64_t guess_ = 0;
  std::size_t streak_ = 0;  // Of right guesses.
};

}  // namespace verbena::qemu
