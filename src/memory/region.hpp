#pragma once

#include <cstddef>
#include <cstdint>
#include <span>
#include <string>

#include "memory/mapping.hpp"
#include "memory/pages.hpp"
#include "verbena/source.hpp"

namespace verbena::memory {

// A stretch of the application's memory, or of a file at rest, at either end of a migration.
struct Region {
  std::string label;            // For messages: `region "name"`, made printable.
  std::span<std::byte> memory;  // Empty for a file at rest.
  FileRange file;               // That file, or the one behind `memory` if it is known.
  PageGrid grid;
  Mapping mapping;

  [[nodiscard]] bool is_file() const { return memory.empty(); }
  // The pages that the kernel maps as one.
  [[nodiscard]] std::uint64_t granule_pages() const {
    return std::max<std::uint64_t>(mapping.granule / page_size(), 1);
  }
  [[nodiscard]] std::span<std::byte> bytes_of(PageRun pages) const {
    const ByteRange bytes = grid.bytes_of(pages);
    return memory.subspan(bytes.offset, bytes.size);
  }

  // For the destination, whichever kind it is. The source uses a SafeReader.
  [[nodiscard]] Expected<> write(std::uint64_t offset, std::span<const std::byte> bytes) const;
  [[nodiscard]] Expected<> clear(PageRun pages) const;
  // Fails unless it is memory that starts and ends at the boundaries of its pages.
  [[nodiscard]] Expected<> check_whole_pages() const;
  // For such memory: gives the pages back to the kernel, so that they are missing.
  [[nodiscard]] Expected<> drop(PageRun pages) const;

  // Puts the label before a message.
  template <class T>
  [[nodiscard]] Expected<T> named(Expected<T> result) const {
    if (!result) result.error().message.insert(0, label + " ");
    return result;
  }
};

}  // namespace verbena::memory
