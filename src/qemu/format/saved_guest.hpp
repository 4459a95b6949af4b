#pragma once

#include <sys/stat.h>

#include <algorithm>
#include <array>
#include <functional>
#include <map>

#include "errors/failure.hpp"
#include "memory/pages.hpp"
#include "qemu/format/stream.hpp"

namespace verbena::qemu {

// A migration file, read once through to learn where the last copy of each page is. Any thread may
// use it afterwards.
class SavedGuest {
 public:
  // Neighbouring pages that all have data, or are all zeros.
  struct Stretch {
    memory::PageRun pages;
    bool has_data = false;
  };

  // The stream begins at `start` in the file. `go_on` is asked now and then.
  static Expected<SavedGuest> index(int fd, const std::function<Expected<>()>& go_on,
                                    std::uint64_t start = 0);

  [[nodiscard]] const Outline& outline() const { return outline_; }
  // The device state, and what follows it from kEof on.
  [[nodiscard]] View devices() const { return View(tail_).first(eof_); }
  [[nodiscard]] View ending() const { return View(tail_).subspan(eof_); }
  // The JSON in that; empty if there is none.
  [[nodiscard]] View description() const {
    return ending().subspan(std::min(ending().size(), kDescriptionPrefix));
  }

  [[nodiscard]] std::uint64_t pages_with_data(std::size_t block) const;
  // The first of `within`, which is not empty.
  [[nodiscard]] Stretch first_stretch(std::size_t block, memory::PageRun within) const;
  [[nodiscard]] std::vector<Stretch> stretches(std::size_t block, memory::PageRun within) const;
  // Reads pages that have data to `target`, `stride` bytes apart.
  Expected<> read(std::size_t block, memory::PageRun pages, std::byte* target,
                  std::size_t stride) const;
  [[nodiscard]] Expected<> check_unchanged() const;

 private:
  class Indexer;
  // Where in the file each of some neighbouring pages is; 0 for a page of zeros.
  using Table = std::array<std::uint64_t, 256>;
  // By their first page's number, divided by their length. One that is absent has only zeros.
  using Tables = std::map<std::uint64_t, Table>;

  int fd_ = -1;
  struct stat status_{};
  Outline outline_;
  std::vector<Tables> positions_;  // For each block.
  Bytes tail_;
  std::size_t eof_ = 0;
};

}  // namespace verbena::qemu
