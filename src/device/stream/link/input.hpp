#pragma once

#include <memory>
#include <optional>

#include "device/stream/link/byte_stream.hpp"
#include "device/stream/link/wire.hpp"

namespace verbena::device {

// Cuts a stream into frames. Short ones are handed over whole; the body of a data frame is moved
// piece by piece, as it arrives, to wherever its handler wants it.
class Input {
 public:
  struct Frame {
    wire::Kind kind;
    Bytes body;  // Empty for a data frame. Valid until `fill` or `give_back`.
  };

  explicit Input(ByteStream& stream) : stream_(stream) {}

  // The next buffered frame. A data frame comes again until its body has been taken.
  std::optional<Frame> next();
  // Reads more. False if there was none.
  bool fill();
  // Ends a batch of frames, which may have been handled where they lay in the stream.
  void give_back();
  // Whether the last read left the stream empty.
  [[nodiscard]] bool is_dry() const { return is_dry_; }
  [[nodiscard]] bool has_buffered() const { return begin_ != end_; }
  [[nodiscard]] std::uint64_t bytes_read() const { return bytes_read_; }
  // Non-zero once the stream has ended or broken the framing.
  [[nodiscard]] int error() const { return error_; }

  // For the handler of a data frame. `move_data` takes no more than the frame has, and gives
  // nothing if the memory cannot be written.
  [[nodiscard]] std::size_t data_left() const { return data_left_; }
  std::optional<std::size_t> move_data(Pieces into);
  Bytes take_buffered_data();

 private:
  static constexpr std::size_t kCapacity = 32 << 10;

  static constexpr std::size_t kWorthBorrowing = 1 << 10;

  std::size_t note(const Transfer& transfer);

  ByteStream& stream_;
  std::unique_ptr<std::byte[]> buffer_ = std::make_unique_for_overwrite<std::byte[]>(kCapacity);
  const std::byte* bytes_ = buffer_.get();  // Or else they are borrowed from the stream.
  std::size_t begin_ = 0;
  std::size_t end_ = 0;
  wire::Kind data_kind_{};
  std::size_t data_left_ = 0;
  bool expects_long_data_ = false;
  bool is_dry_ = false;
  std::uint64_t bytes_read_ = 0;
  int error_ = 0;
};

}  // namespace verbena::device
