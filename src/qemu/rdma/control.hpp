#pragma once

// QEMU's RDMA control messages, which are the same in 7.2 and 10.0.
//
// Each is one SEND. The end that receives the stream says READY whenever it wants a message. A hook
// in the stream opens a window, in which the source asks for keys and WRITEs pages unseen.

#include <cstdint>

#include "base/big_endian.hpp"
#include "qemu/format/bytes.hpp"

namespace verbena::qemu {

// The private data of a request, and of its acceptance.
struct Handshake {
  static constexpr std::uint32_t kVersion = 1;
  static constexpr std::uint32_t kPinAll = 1;

  Be32 version;
  Be32 flags;

  static Handshake with(bool pin_all) { return {kVersion, pin_all ? kPinAll : 0}; }
  [[nodiscard]] bool pins_all() const { return (flags.value() & kPinAll) != 0; }
};

// Verbena's own acceptance. QEMU takes the mark for padding.
struct Acceptance {
  // Says that this end hangs up when the file is safe, however long that takes, and not before.
  static constexpr std::uint32_t kMark = 0x5652424e;  // "VRBN"

  Handshake handshake;
  Be32 mark = kMark;
};

enum class Type : std::uint32_t {
  kError = 1,
  kReady,   // Permits the other end one message. A reply needs none.
  kStream,  // The next bytes of the migration stream, or of the return path.
  // The rest are for windows, which the stream opens with a hook.
  kBlocksRequest,
  kBlocksResult,  // A RemoteBlock for each RAM block.
  kCompress,      // A Fill.
  kRegisterRequest,
  kRegisterResult,
  kRegisterFinished,  // Closes the window.
  kUnregisterRequest,
  kUnregisterFinished,
};

struct Header {
  Be32 length;
  Be32 type;
  Be32 repeat;  // The number of records; of no meaning in kStream.
  Be32 unused;
};

constexpr std::size_t kMaxPayload = (512 << 10) - sizeof(Header);
// The unit of registration, counted from the start of a block.
constexpr std::uint64_t kChunk = 1 << 20;

struct RemoteBlock {
  Be64 address;
  Be64 origin;  // The source adds this to the offsets that it names.
  Be64 size;
  Be32 rkey;  // With pin-all.
  Be32 unused;
};

struct Fill {
  Be32 value;
  Be32 block;
  Be64 offset;
  Be64 size;
};

struct Registration {
  Be64 offset;  // To unregister, the number of a chunk.
  Be32 block;
  Be32 unused;
  Be64 further_chunks;
};

struct Registered {
  Be32 rkey;
  Be32 unused;
  Be64 block_address;
};

struct Message {
  Type type{};
  std::uint32_t repeat = 0;
  Bytes payload;
};

}  // namespace verbena::qemu
