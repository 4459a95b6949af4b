#pragma once

#include "qemu/format/stream.hpp"
#include "verbena/error.hpp"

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
  virtual Result<View> look() = 0;
  virtual void consume(std::size_t size) = 0;
  Result<> read(std::span<std::byte> bytes);

  // The outline's blocks are known.
  virtual Result<> on_blocks() = 0;
  // It reads, or skips, the page's bytes.
  virtual Result<> on_data_page(std::size_t block, std::uint64_t page) = 0;
  virtual void on_zero_page(std::size_t block, std::uint64_t page) = 0;
  virtual Result<> on_hook(Tag /*section*/) { return {}; }
  virtual Result<> on_return_path() { return {}; }
  // After the last record of RAM, and before any further byte is asked for.
  virtual Result<> on_ram_complete() { return {}; }
  // Instead of that, when the devices follow a PART, as in a background snapshot.
  virtual Result<> on_ram_without_end() { return {}; }
};

// Reads up to the device state. ErrorCode::kRefused is for a stream that is malformed, or that
// needs another setting of the QEMU that made it; the reader's own errors pass through.
Result<> parse_stream(StreamReader& reader, Outline& outline);

// Fails if the description after the device state names another page size than the outline.
Result<> check_page_size(const Outline& outline, View description);

}  // namespace verbena::qemu
