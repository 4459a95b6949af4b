#pragma once

#include <condition_variable>
#include <deque>
#include <mutex>
#include <thread>

#include "qemu/format/saved_guest.hpp"
#include "qemu/rdma/peer.hpp"

namespace verbena::qemu {

// A thread that reads chunks of the file into registered buffers, ahead of the WRITEs from them.
class ReadAhead {
 public:
  static constexpr std::uint64_t kBuffers = 4;

  struct Chunk {
    std::size_t block = 0;
    memory::PageRun pages;  // All of it, but only those with data are read.
  };

  ReadAhead(const SavedGuest& guest, std::span<const Chunk> chunks, rdma::Buffer buffers,
            const Peer& peer);

  // Whether chunk `number` has been read, or never will be.
  [[nodiscard]] bool is_settled(std::uint64_t number);
  [[nodiscard]] Expected<> health();
  [[nodiscard]] std::span<std::byte> buffer(std::uint64_t number) const;
  [[nodiscard]] std::uint32_t lkey() const { return buffers_.lkey(); }
  // The first `count` chunks have left their buffers.
  void release(std::uint64_t count);

 private:
  void work(const std::stop_token& stop);
  Expected<> read(const Chunk& chunk, std::byte* target) const;

  const SavedGuest& guest_;
  const std::span<const Chunk> chunks_;
  const rdma::Buffer buffers_;
  const Peer& peer_;

  std::mutex mutex_;  // Guards the next three.
  std::uint64_t read_ = 0;
  std::uint64_t released_ = 0;
  Expected<> health_;
  std::condition_variable_any has_room_;
  std::jthread thread_;
};

}  // namespace verbena::qemu
