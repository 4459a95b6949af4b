#include "memory/pages.hpp"

#include <unistd.h>

#include <bit>

namespace verbena::memory {
namespace {

constexpr std::uint64_t kWordBits = 64;
constexpr std::uint64_t kFullWord = ~std::uint64_t{0};

constexpr std::uint64_t kBlockPages = 1 << 15;

// Returns how many bits it changed.
std::uint64_t assign_bits(std::vector<std::uint64_t>& words, bool value, PageRun bits) {
  std::uint64_t changed = 0;
  for (std::uint64_t bit = bits.first; bit < bits.end();) {
    const std::uint64_t length = std::min(kWordBits - bit % kWordBits, bits.end() - bit);
    std::uint64_t& word = words[bit / kWordBits];
    const std::uint64_t mask = kFullWord >> (kWordBits - length) << bit % kWordBits;
    const std::uint64_t flips = mask & (value ? ~word : word);
    word ^= flips;
    changed += flips == mask ? length : std::popcount(flips);
    bit += length;
  }
  return changed;
}

std::uint64_t find_bit(const std::vector<std::uint64_t>& words, bool value, PageRun bits) {
  const std::uint64_t flip = value ? 0 : kFullWord;
  for (std::uint64_t bit = bits.first; bit < bits.end(); bit += kWordBits - bit % kWordBits) {
    if (const std::uint64_t rest = (words[bit / kWordBits] ^ flip) >> bit % kWordBits) {
      return std::min(bits.end(), bit + std::countr_zero(rest));
    }
  }
  return bits.end();
}

}  // namespace

PageSet::PageSet(std::uint64_t page_count)
    : page_count_(page_count), blocks_((page_count + kBlockPages - 1) / kBlockPages) {}

PageRun PageSet::pages_of(std::size_t block) const {
  return PageRun{block * kBlockPages, kBlockPages}.within({0, page_count_});
}

void PageSet::assign(bool member, PageRun pages) {
  for (std::uint64_t page = pages.first; page < pages.end();) {
    Block& block = blocks_[page / kBlockPages];
    const PageRun all = pages_of(page / kBlockPages);
    const PageRun part = pages.within(all);
    const std::uint64_t uniform = member ? all.count : 0;
    page = all.first + kBlockPages;
    if (block.count == uniform) continue;

    count_ -= block.count;
    if (part == all) {
      block.count = uniform;
    } else {
      if (block.words.empty()) {
        block.words.resize((all.count + kWordBits - 1) / kWordBits);
        assign_bits(block.words, true, {0, block.count});
      }
      const auto changed = assign_bits(block.words, member, {part.first - all.first, part.count});
      block.count = member ? block.count + changed : block.count - changed;
    }
    count_ += block.count;
    if (block.count == uniform) block.words = std::vector<std::uint64_t>();
  }
}

std::uint64_t PageSet::count_shared(const PageSet& other) const {
  std::uint64_t count = 0;
  for (std::size_t i = 0; i < blocks_.size(); ++i) {
    const Block& ours = blocks_[i];
    const Block& theirs = other.blocks_[i];
    if (ours.words.empty() || theirs.words.empty()) {
      count += std::min(ours.count, theirs.count);
      continue;
    }
    for (std::size_t word = 0; word < ours.words.size(); ++word) {
      if (const auto both = ours.words[word] & theirs.words[word]) count += std::popcount(both);
    }
  }
  return count;
}

std::uint64_t PageSet::find(bool member, std::uint64_t from, std::uint64_t end) const {
  for (std::uint64_t page = from; page < end;) {
    const Block& block = blocks_[page / kBlockPages];
    const std::uint64_t start = page / kBlockPages * kBlockPages;
    const std::uint64_t stop = std::min(end, start + kBlockPages);
    if (!block.words.empty()) {
      page = start + find_bit(block.words, member, PageRun::between(page - start, stop - start));
    } else if ((block.count != 0) != member) {
      page = stop;
    }
    if (page != stop) return page;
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
