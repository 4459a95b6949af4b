#pragma once

#include "errors/failure.hpp"
#include "qemu/format/stream.hpp"

namespace verbena::qemu {

// Where a stream comes from, and what becomes of its parts. The parser has checked every block and
// page number that it hands over.
class StreamReader {
 public:
  StreamReader() = default;
  StreamReader(const StreamReader&) = delete;
  StreamReader& operator=(const StreamReader&) = delete;
  virtual ~StreamReader() = default;

  // At least one byte, which stays valid until the next call.
  virtual Expected<View> look() = 0;
  virtual void consume(std::size_t size) = 0;
  Expected<> read(std::span<std::byte> bytes);

  // The outline's blocks are known.
  virtual Expected<> on_blocks() = 0;
  // Before that, with `mapped-ram`: it consumes all that follows the latest block's entry.
  virtual Expected<> on_mapped_block();
  // It reads, or skips, the page's bytes.
  virtual Expected<> on_data_page(std::size_t block, std::uint64_t page) = 0;
  virtual void on_zero_page(std::size_t block, std::uint64_t page) = 0;
  virtual Expected<> on_hook(Tag /*section*/) { return {}; }
  virtual Expected<> on_return_path() { return {}; }
  // After the last record of RAM, and before any further byte is asked for.
  virtual Expected<> on_ram_complete() { return {}; }
  // Instead of that, when the devices follow a PART, as in a background snapshot.
  virtual Expected<> on_ram_without_end() { return {}; }
};

// Reads up to the device state. ErrorCode::kRefused is for a stream that is malformed, or that
// needs another setting of the QEMU that made it; the reader's own errors pass through.
Expected<> parse_stream(StreamReader& reader, Outline& outline);

// Some processors' pages are not 4 KiB, and their streams say so only in the description after the
// device state. Nothing if that names no size.
Expected<std::optional<std::uint64_t>> described_page_size(View description);
// Fails if the outline has another page size, and cannot take this one. Says whether it changed.
Expected<bool> adopt_page_size(Outline& outline, std::uint64_t page_size);

}  // namespace verbena::qemu
