#pragma once

#include <chrono>
#include <cstdint>
#include <span>
#include <unordered_map>
#include <vector>

#include "errors/failure.hpp"
#include "memory/safe_reader.hpp"

namespace verbena::memory {

// The checksums of pages as they were sent, for finding the writes that no tracker saw. One thread
// uses it.
class Checksums {
 public:
  // Both outlive it.
  Checksums(const SafeReader& reader, std::span<const Region> regions);

  // Copies the pages to `to`, from where they must be sent, and notes the copy's checksums.
  Expected<> read(std::size_t region, PageRun pages, std::span<std::byte> to);
  // For pages that are sent as zeros without being read.
  void note_zeros(std::size_t region, PageRun pages);
  // The pages that have a checksum.
  [[nodiscard]] const PageSet& known(std::size_t region) const { return notes_[region].known; }
  // Of those, the ones that were not zeros.
  [[nodiscard]] const PageSet& filled(std::size_t region) const { return notes_[region].filled; }

  // Reads these known pages again, on every core, and returns those that have changed.
  Expected<std::vector<PageRun>> compare(std::size_t region, std::span<const PageRun> runs) const;
  // For comparing every filled page, at the speed that `read` has had.
  [[nodiscard]] std::chrono::duration<double> time_to_compare() const;

 private:
  struct Notes {
    PageSet known;
    PageSet filled;
    // In blocks that are made when first needed, so that holes cost nothing.
    std::unordered_map<std::uint64_t, std::vector<std::uint64_t>> sums;
  };

  Expected<> compare_piece(std::size_t region, PageRun pages, std::span<std::byte> space,
                           std::vector<PageRun>& changed) const;
  [[nodiscard]] std::uint64_t sum_of(std::span<const std::byte> page) const;

  const SafeReader& reader_;
  const std::span<const Region> regions_;
  const std::uint64_t seed_;  // Random, so that a workload cannot aim for a collision.
  std::vector<Notes> notes_;
  std::uint64_t bytes_read_ = 0;
  std::chrono::duration<double> time_reading_{};
};

}  // namespace verbena::memory
