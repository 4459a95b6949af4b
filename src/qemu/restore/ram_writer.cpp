#include "qemu/restore/ram_writer.hpp"

#include "base/try.hpp"

namespace verbena::qemu {
namespace {

using memory::PageRun;

// A COMPRESS costs a round trip, and a page's record nine bytes.
constexpr std::uint64_t kShortestCompress = 256 << 10;
// QEMU answers neither a COMPRESS nor a registration until it has been through the range.
constexpr std::uint64_t kLongestCompress = 256 << 20;
constexpr std::uint64_t kMostChunksInGrant = 64;

}  // namespace

Expected<> RamWriter::ask_for_blocks() {
  const Bytes table = VERBENA_TRY(peer_.ask(Type::kBlocksRequest, {}, Type::kBlocksResult));
  for (std::size_t block = 0; block < outline_.blocks.size(); ++block) {
    const std::optional<RemoteBlock> remote = record_at<RemoteBlock>(table, block);
    if (!remote) return violation("fewer RAM blocks than the guest has");
    blocks_.push_back(*remote);
  }
  return peer_.send(peer_.main(), Type::kRegisterFinished);
}

Expected<> RamWriter::write_all() {
  for (std::size_t block = 0; block < blocks_.size(); ++block) {
    // QEMU resizes some blocks to fit the stream, but registers them as they were.
    if (blocks_[block].size != outline_.blocks[block].size) continue;
    list_chunks(block);
    VERBENA_TRY(clear_zeros(block));
  }
  read_ahead_.emplace(guest_, chunks_,
                      VERBENA_TRY(rdma::Buffer::create(*peer_.main().connection().domain(),
                                                       ReadAhead::kBuffers * kChunk,
                                                       rdma::Access::kLocal, memory::kHugePage)),
                      peer_);
  for (std::uint64_t number = 0; number < chunks_.size(); ++number) {
    VERBENA_TRY(write_chunk(number));
  }
  // A queue pair keeps its order, so the WRITEs land before this.
  VERBENA_TRY(peer_.send(peer_.main(), Type::kRegisterFinished));
  VERBENA_TRY(peer_.await([&] { return peer_.main().can_send(); }));
  read_ahead_.reset();
  return {};
}

void RamWriter::list_chunks(std::size_t block) {
  const std::uint64_t pages_in_chunk = kChunk / outline_.page_size;
  const PageRun all{0, outline_.pages_in(block)};
  for (PageRun rest = all; !rest.empty();) {
    const SavedGuest::Stretch stretch = guest_.first_stretch(block, rest);
    const PageRun pages = stretch.has_data ? stretch.pages.widened(pages_in_chunk) : stretch.pages;
    for (std::uint64_t first = pages.first; stretch.has_data && first < pages.end();
         first += pages_in_chunk) {
      chunks_.push_back({block, all.within({first, pages_in_chunk})});
    }
    rest = PageRun::between(pages.end(), all.end());
  }
}

Expected<> RamWriter::clear_zeros(std::size_t block) {
  const std::uint64_t page_size = outline_.page_size;
  for (PageRun rest{0, outline_.pages_in(block)}; !rest.empty();) {
    const SavedGuest::Stretch stretch =
        guest_.first_stretch(block, rest.within({rest.first, kLongestCompress / page_size}));
    if (!stretch.has_data && stretch.pages.count * page_size >= kShortestCompress) {
      const Fill fill{.block = static_cast<std::uint32_t>(block),
                      .offset = blocks_[block].origin.value() + stretch.pages.first * page_size,
                      .size = stretch.pages.count * page_size};
      VERBENA_TRY(peer_.send(peer_.main(), Type::kCompress, bytes_of(fill)));
      stream_.mark_sent(block, stretch);
    }
    rest = PageRun::between(stretch.pages.end(), rest.end());
  }
  return {};
}

Expected<rdma::RemoteAddress> RamWriter::grant_for(std::uint64_t number) {
  const ReadAhead::Chunk& chunk = chunks_[number];
  const RemoteBlock& block = blocks_[chunk.block];
  if (pin_all_) return rdma::RemoteAddress{block.address.value(), block.rkey.value()};
  if (number < granted_until_) return grant_;

  // One request covers the neighbours that have data too.
  std::uint64_t end = number + 1;
  while (end < chunks_.size() && end - number < kMostChunksInGrant &&
         chunks_[end].block == chunk.block &&
         chunks_[end].pages.first == chunks_[end - 1].pages.end()) {
    ++end;
  }
  const Registration request{
      .offset = block.origin.value() + chunk.pages.first * outline_.page_size,
      .block = static_cast<std::uint32_t>(chunk.block),
      .further_chunks = end - number - 1};
  const auto granted = record_at<Registered>(
      VERBENA_TRY(peer_.ask(Type::kRegisterRequest, bytes_of(request), Type::kRegisterResult)));
  if (!granted) return violation("a registration without its key");
  granted_until_ = end;
  grant_ = {granted->block_address.value(), granted->rkey.value()};
  return grant_;
}

Expected<> RamWriter::write_chunk(std::uint64_t number) {
  const rdma::RemoteAddress block = VERBENA_TRY(grant_for(number));
  VERBENA_TRY(stream_.await_turn());
  VERBENA_TRY(peer_.await([&] {
    release_buffers();
    return read_ahead_->is_settled(number);
  }));
  VERBENA_TRY(read_ahead_->health());

  Channel& channel = peer_.main();
  const ReadAhead::Chunk& chunk = chunks_[number];
  const std::uint64_t page_size = outline_.page_size;
  for (const SavedGuest::Stretch& stretch : guest_.stretches(chunk.block, chunk.pages)) {
    if (!stretch.has_data) continue;
    if (!channel.has_room()) VERBENA_TRY(peer_.await([&] { return channel.has_room(); }));
    channel.write(
        read_ahead_->buffer(number).subspan((stretch.pages.first - chunk.pages.first) * page_size,
                                            stretch.pages.count * page_size),
        read_ahead_->lkey(), {block.address + stretch.pages.first * page_size, block.rkey});
    stream_.mark_sent(chunk.block, stretch);
  }
  last_writes_.push_back(channel.posted());
  return channel.health();
}

void RamWriter::release_buffers() {
  while (!last_writes_.empty() && last_writes_.front() <= peer_.main().completed()) {
    last_writes_.pop_front();
    read_ahead_->release(++chunks_landed_);
  }
}

}  // namespace verbena::qemu
