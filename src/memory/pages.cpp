#include "memory/pages.hpp"

#include <unistd.h>

#include <bit>

namespace verbena::memory {
namespace {

constexpr std::uint64_t kWordBits = 64;
constexpr std::uint64_t kFullWord = ~std::uint64_t{0};

// Calls `change` with each word that `pages` touches, and the bits that it covers there.
void for_each_word(std::vector<std::uint64_t>& words, PageRun pages, const auto& change) {
  for (std::uint64_t page = pages.first; page < pages.end();) {
    const std::uint64_t bit = page % kWordBits;
    const std::uint64_t length = std::min(kWordBits - bit, pages.end() - page);
    change(words[page / kWordBits], kFullWord >> (kWordBits - length) << bit);
    page += length;
  }
}

}  // namespace

PageSet::PageSet(std::uint64_t page_count) : words_((page_count + kWordBits - 1) / kWordBits) {}

void PageSet::add(PageRun pages) {
  for_each_word(words_, pages, [](std::uint64_t& word, std::uint64_t bits) { word |= bits; });
}

void PageSet::remove(PageRun pages) {
  for_each_word(words_, pages, [](std::uint64_t& word, std::uint64_t bits) { word &= ~bits; });
}

std::uint64_t PageSet::count_shared(const PageSet& other) const {
  std::uint64_t count = 0;
  for (std::size_t i = 0; i < words_.size(); ++i) {
    if (const std::uint64_t both = words_[i] & other.words_[i]) count += std::popcount(both);
  }
  return count;
}

std::uint64_t PageSet::find(bool member, std::uint64_t from, std::uint64_t end) const {
  const std::uint64_t flip = member ? 0 : kFullWord;
  for (std::uint64_t page = from; page < end; page += kWordBits - page % kWordBits) {
    if (const std::uint64_t rest = (words_[page / kWordBits] ^ flip) >> page % kWordBits) {
      return std::min(end, page + std::countr_zero(rest));
    }
  }
  return end;
}

PageRun PageSet::first_of(bool member, PageRun within) const {
  const std::uint64_t first = find(member, within.first, within.end());
  return PageRun::between(first, find(!member, first, within.end()));
}

std::size_t page_size() {
  static const auto size = static_cast<std::size_t>(sysconf(_SC_PAGESIZE));
  return size;
}

}  // namespace verbena::memory
