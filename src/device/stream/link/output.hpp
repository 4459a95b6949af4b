#pragma once

#include <array>
#include <optional>
#include <vector>

#include "device/memory/key_refs.hpp"
#include "device/memory/safe_copy.hpp"
#include "device/stream/link/byte_stream.hpp"
#include "device/stream/link/wire.hpp"
#include "device/verbs/device.hpp"

namespace verbena::device {

// The frames that wait for a stream. One of them may have its body in registered memory, which is
// looked up anew for each write, so that a stalled peer never holds up a deregistration.
class Output {
 public:
  // The body is the caller's to fill.
  std::span<std::byte> add(wire::Kind kind, std::size_t size);
  // Only while there is room.
  void add_data(wire::Kind kind, SgeList sges, const Access& access, std::uint64_t offset,
                std::size_t size);

  // Writes what the stream takes. True if registered memory went out.
  bool flush(ByteStream& stream);
  // The same for short frames, as ByteStream::write_held does.
  void flush_held(ByteStream& stream);
  [[nodiscard]] bool is_empty() const { return !data_ && sent_ == end_; }
  [[nodiscard]] bool has_room() const { return !data_ && end_ - sent_ < kBatch; }
  [[nodiscard]] bool is_backed_up() const { return end_ - sent_ >= 2 * kBatch; }

  // Copies what is left of a data frame of this kind, so that the program has its memory back.
  void let_go(wire::Kind kind);
  // Whether such a frame was padded with zeros, since its memory could not be read. Forgets it.
  bool take_fault(wire::Kind kind) { return std::exchange(fault_of(kind), false); }

 private:
  static constexpr std::size_t kBatch = 64 << 10;
  static constexpr std::size_t kCacheLine = 64;

  struct Data {
    wire::Kind kind;
    std::array<ibv_sge, kMaxSge> sges;
    std::size_t sge_count;
    Access access;
    std::uint64_t offset;
    std::size_t size;
    std::size_t position;  // In `buffer_`, where the body belongs.
  };

  std::byte* extend(std::size_t size);
  void align_next_body();
  [[nodiscard]] bool add_data_to(KeyRefs& refs) const;
  Transfer write_data(ByteStream& stream);
  void buffer_data(bool is_readable);
  bool& fault_of(wire::Kind kind) { return faults_[kind == wire::Kind::kReadData ? 1 : 0]; }

  SafeCopy copy_{Device::instance().settings().allows_direct_copy};
  std::vector<std::byte> buffer_;
  std::size_t sent_ = 0;
  std::size_t end_ = 0;
  std::optional<Data> data_;
  std::array<bool, 2> faults_{};
};

}  // namespace verbena::device
