#include "qemu/save/registration.hpp"

#include "base/try.hpp"

namespace verbena::qemu {
namespace {

void append(Bytes& bytes, const auto& record) {
  bytes.insert(bytes.end(), bytes_of(record).begin(), bytes_of(record).end());
}

// Every block's origin is zero, so QEMU's offsets count from the block's start.
class Window {
 public:
  Window(Peer& peer, std::span<RamBlock> ram, bool pin_all, Stats& stats)
      : peer_(peer), ram_(ram), pin_all_(pin_all), stats_(stats) {}

  Expected<> take(const Message& message) {
    switch (message.type) {
      case Type::kBlocksRequest:
        return describe_blocks();
      case Type::kCompress:
        return clear(message);
      case Type::kRegisterRequest:
      case Type::kUnregisterRequest:
        return change_grants(message);
      default:
        return violation("a message that has no place in a window");
    }
  }

 private:
  Expected<> describe_blocks() {
    Bytes table;
    for (RamBlock& block : ram_) {
      const std::uint32_t rkey = pin_all_ ? VERBENA_TRY(block.grant({0, block.chunk_count()})) : 0;
      append(table,
             RemoteBlock{.address = block.address(), .size = block.bytes().size(), .rkey = rkey});
    }
    return peer_.post(peer_.main(), Type::kBlocksResult, table);
  }

  Expected<> clear(const Message& message) {
    const std::optional<Fill> fill = record_at<Fill>(message.payload);
    if (!fill || fill->value.value() != 0) return violation("a fill that is not of zeros");
    RamBlock* block = VERBENA_TRY(find(fill->block));
    const memory::ByteRange range{fill->offset.value(), fill->size.value()};
    if (range.offset > block->bytes().size() || range.size > block->bytes().size() - range.offset) {
      return violation("a fill beyond the end of its block");
    }
    block->clear(range);
    stats_.landed({.covered = range.size});
    return {};
  }

  Expected<> change_grants(const Message& message) {
    if (message.repeat == 0 || message.payload.size() != message.repeat * sizeof(Registration)) {
      return violation("a request with another number of records than it says");
    }
    const bool grants = message.type == Type::kRegisterRequest;
    Bytes results;
    for (std::size_t i = 0; const auto request = record_at<Registration>(message.payload, i); ++i) {
      RamBlock* block = VERBENA_TRY(find(request->block));
      const std::uint64_t chunk = request->offset.value() / (grants ? kChunk : 1);
      const std::uint64_t further = grants ? request->further_chunks.value() : 0;
      if (chunk >= block->chunk_count() || further >= block->chunk_count() - chunk) {
        return violation("a chunk beyond the end of its block");
      }
      if (grants) {
        const std::uint32_t rkey = VERBENA_TRY(block->grant({chunk, further + 1}));
        append(results, Registered{.rkey = rkey, .block_address = block->address()});
      } else {
        block->revoke(chunk);
      }
    }
    return peer_.post(peer_.main(), grants ? Type::kRegisterResult : Type::kUnregisterFinished,
                      results, message.repeat);
  }

  Expected<RamBlock*> find(Be32 number) const {
    if (number.value() >= ram_.size()) return violation("a block that it never listed");
    return &ram_[number.value()];
  }

  Peer& peer_;
  const std::span<RamBlock> ram_;
  const bool pin_all_;
  Stats& stats_;
};

}  // namespace

Expected<> serve_window(Peer& peer, std::span<RamBlock> ram, bool pin_all, Stats& stats) {
  Window window(peer, ram, pin_all, stats);
  while (true) {
    const Message message = VERBENA_TRY(peer.receive());
    if (message.type == Type::kRegisterFinished) return {};
    VERBENA_TRY(window.take(message));
  }
}

}  // namespace verbena::qemu
