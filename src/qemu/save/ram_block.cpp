#include "qemu/save/ram_block.hpp"

#include <sys/mman.h>

#include <algorithm>

#include "base/try.hpp"
#include "memory/zero.hpp"

namespace verbena::qemu {
namespace {

using memory::PageRun;

constexpr std::uint64_t kChunksInHugePage = memory::kHugePage / kChunk;
// Less is not worth a system call.
constexpr std::size_t kShortestFreed = 32 << 10;

}  // namespace

Expected<RamBlock> RamBlock::create(const rdma::ProtectionDomain& domain, std::uint64_t size) {
  return RamBlock(domain, VERBENA_TRY(rdma::Pages::create(size, memory::kHugePage)));
}

RamBlock::RamBlock(const rdma::ProtectionDomain& domain, rdma::Pages memory)
    : domain_(&domain), memory_(std::move(memory)), used_(chunk_count()) {}

std::span<std::byte> RamBlock::part(PageRun chunks) const {
  const std::span<std::byte> rest = bytes().subspan(chunks.first * kChunk);
  return rest.first(std::min(rest.size(), chunks.count * kChunk));
}

Expected<std::uint32_t> RamBlock::grant(PageRun chunks) {
  auto found = grants_.find(chunks.first);
  if (found == grants_.end() || found->second->length < part(chunks).size()) {
    auto registration =
        VERBENA_TRY(domain_->register_memory(part(chunks), rdma::Access::kRemoteWrite));
    found = grants_.insert_or_assign(chunks.first, std::move(registration)).first;
    used_.for_each_gap(chunks, [&](PageRun gap) { unswept_.push_back(gap); });
    used_.add(chunks);
  }
  return found->second->rkey;
}

std::span<std::byte> RamBlock::open_for_writing(memory::ByteRange range) {
  used_.add(memory::PageGrid{kChunk, 0, bytes().size()}.pages_touching(range));
  return bytes().subspan(range.offset, range.size);
}

void RamBlock::clear(memory::ByteRange range) {
  const memory::PageGrid grid{kChunk, 0, bytes().size()};
  used_.for_each_run(grid.pages_touching(range), [&](PageRun chunks) {
    const std::uint64_t end = std::min(range.end(), chunks.end() * kChunk);
    for (std::uint64_t at = std::max(range.offset, chunks.first * kChunk); at < end;) {
      // One message can name terabytes that were granted and never written, too many to read.
      const std::uint64_t whole = (end - at) / memory::kHugePage * memory::kHugePage;
      if (whole != 0 && at % memory::page_size() == 0 && !domain_->device().pins &&
          madvise(&bytes()[at], whole, MADV_DONTNEED) == 0) {
        at += whole;
        continue;
      }
      // Page by page, since writing zeros over zeros would allocate them.
      const auto page =
          bytes().subspan(at, std::min(end - at, memory::page_size() - at % memory::page_size()));
      if (!memory::is_zero(page)) std::ranges::fill(page, std::byte{});
      at += page.size();
    }
  });
}

bool RamBlock::is_resident(std::uint64_t chunk) const {
  unsigned char state = 0;
  return mincore(part({chunk, 1}).data(), 1, &state) == 0 && (state & 1) != 0;
}

std::uint64_t RamBlock::sweep() {
  std::uint64_t arrived = 0;
  for (PageRun& chunks : unswept_) {
    // A long grant fills from its start, and the huge page at the front may be half written.
    std::uint64_t end = chunks.first;
    while (end < chunks.end() &&
           (end + kChunksInHugePage >= chunks.end() || is_resident(end + kChunksInHugePage))) {
      ++end;
    }
    const PageRun written = PageRun::between(chunks.first, end);
    if (written.empty()) continue;
    arrived += part(written).size();
    if (!domain_->device().pins) {
      free_zeros(written.widened(kChunksInHugePage).within({0, chunk_count()}));
    }
    chunks = PageRun::between(end, chunks.end());
  }
  std::erase_if(unswept_, [](PageRun chunks) { return chunks.empty(); });
  return arrived;
}

void RamBlock::free_zeros(PageRun chunks) const {
  const std::size_t page = memory::page_size();
  for (std::span<std::byte> rest = part(chunks); rest.size() >= page;) {
    std::size_t zeros = 0;
    while (rest.size() - zeros >= page && memory::is_zero(rest.subspan(zeros, page))) zeros += page;
    if (zeros >= kShortestFreed) madvise(rest.data(), zeros, MADV_DONTNEED);
    rest = rest.subspan(std::max(zeros, page));
  }
}

}  // namespace verbena::qemu
