#include "qemu/restore/read_ahead.hpp"

#include "base/thread.hpp"
#include "base/try.hpp"
#include "errors/guarded.hpp"

namespace verbena::qemu {

ReadAhead::ReadAhead(const SavedGuest& guest, std::span<const Chunk> chunks, rdma::Buffer buffers,
                     const Peer& peer)
    : guest_(guest),
      chunks_(chunks),
      buffers_(std::move(buffers)),
      peer_(peer),
      thread_(start_thread("verbena-read", [this](const std::stop_token& stop) { work(stop); })) {}

bool ReadAhead::is_settled(std::uint64_t number) {
  const std::scoped_lock lock(mutex_);
  return number < read_ || !health_;
}

Expected<> ReadAhead::health() {
  const std::scoped_lock lock(mutex_);
  return health_;
}

std::span<std::byte> ReadAhead::buffer(std::uint64_t number) const {
  return buffers_.bytes().subspan(number % kBuffers * kChunk, kChunk);
}

void ReadAhead::release(std::uint64_t count) {
  const std::scoped_lock lock(mutex_);
  released_ = count;
  has_room_.notify_one();
}

void ReadAhead::work(const std::stop_token& stop) {
  std::unique_lock lock(mutex_);
  while (health_ && read_ < chunks_.size() &&
         has_room_.wait(lock, stop, [&] { return read_ < released_ + kBuffers; })) {
    const std::uint64_t number = read_;
    lock.unlock();
    Expected<> outcome = guarded([&] { return read(chunks_[number], buffer(number).data()); });
    lock.lock();
    health_ = std::move(outcome);
    ++read_;
    peer_.wake();
  }
}

Expected<> ReadAhead::read(const Chunk& chunk, std::byte* target) const {
  const std::uint64_t page_size = guest_.outline().page_size;
  for (const auto& [pages, has_data] : guest_.stretches(chunk.block, chunk.pages)) {
    if (!has_data) continue;
    VERBENA_TRY(guest_.read(chunk.block, pages,
                            target + (pages.first - chunk.pages.first) * page_size, page_size));
  }
  return {};
}

}  // namespace verbena::qemu
