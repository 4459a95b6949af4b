#pragma once

// QEMU's migration stream, which is also its file format:
//
//   magic, version, [configuration], commands,
//   RAM: START with the block list, any PARTs, END; each holds records up to kEndOfSection
//   devices: sections that only QEMU can delimit, so they are carried unread
//   kEof, [description]
//
// In a file made with `mapped-ram`, no record holds a page. Each entry of the block list is instead
// followed by a MappedBlock, a bitmap of the pages with data, and room for the whole block.

#include <compare>
#include <concepts>
#include <string>
#include <string_view>

#include "base/big_endian.hpp"
#include "qemu/format/bytes.hpp"

namespace verbena::qemu {

constexpr std::uint32_t kMagic = 0x5145564d;  // "QEVM"
constexpr std::uint32_t kStreamVersion = 3;
constexpr std::uint32_t kRamVersion = 4;

constexpr std::size_t kMaxBlocks = 4096;
constexpr std::size_t kMaxDeviceState = 1 << 30;

enum class Tag : std::uint8_t {
  kEof,
  kStart,
  kPart,
  kEnd,
  kFull,
  kSubsection,
  kDescription,
  kConfiguration,
  kCommand,
  kFooter = 0x7e,
};

enum class Command : std::uint16_t {
  kOpenReturnPath = 1,
  kPing,
  kPostcopyAdvise,
  kPostcopyListen,
  kPostcopyRun,
  kPostcopyDiscard,
  kPackaged,
  kEnableColo,
  kSwitchoverStart = 11,
};

// On the return path.
enum class Reply : std::uint16_t {
  kShut = 1,
  kPong,
  kRequestNamingBlock,
  kRequest,
  kSwitchoverAck = 7,
};

// The low bits of a RAM record's first word. The others are an offset in the block.
namespace record {
constexpr std::uint64_t kZero = 0x2;
constexpr std::uint64_t kBlockList = 0x4;
constexpr std::uint64_t kPage = 0x8;
constexpr std::uint64_t kEndOfSection = 0x10;
constexpr std::uint64_t kSameBlock = 0x20;
constexpr std::uint64_t kXbzrle = 0x40;
constexpr std::uint64_t kHook = 0x80;
constexpr std::uint64_t kCompressed = 0x100;
constexpr std::uint64_t kMultifdFlush = 0x200;
}  // namespace record

struct Block {
  std::string name;
  std::uint64_t size = 0;
};

struct MappedBlock {
  static constexpr std::uint32_t kVersion = 1;

  Be32 version;
  Be64 page_size;
  Be64 bitmap_position;  // This and the next count from the start of the file.
  Be64 pages_position;
};

struct Version {
  unsigned major = 0;
  unsigned minor = 0;
  friend auto operator<=>(const Version&, const Version&) = default;
};

// What a stream says up to its device state, apart from the pages.
struct Outline {
  Bytes configuration;  // The whole item, if there is one, less its capabilities.
  std::string machine;
  std::uint64_t page_size = 4096;
  std::uint32_t ram_section = 0;
  std::vector<Block> blocks;
  bool states_page_size = false;  // In the configuration. If not, only the description does.
  bool is_mapped = false;
  bool has_footers = false;
  bool starts_switchover = false;

  // That in a machine type like "pc-q35-10.0". QEMU does not say its own, which is no older.
  [[nodiscard]] std::optional<Version> machine_version() const;
  [[nodiscard]] std::uint64_t total_size() const;
  [[nodiscard]] std::uint64_t pages_in(std::size_t block) const {
    return blocks[block].size / page_size;
  }
};

// Builds a stream, a piece at a time.
class Encoder {
 public:
  explicit Encoder(const Outline& outline) : outline_(outline) {}

  [[nodiscard]] View bytes() const { return View(buffer_).first(size_); }
  [[nodiscard]] std::size_t size() const { return size_; }
  void clear() { size_ = 0; }

  template <std::unsigned_integral T>
  void put(T value) {
    put(bytes_of(BigEndian<T>(value)));
  }
  void put(Tag tag) { put(static_cast<std::uint8_t>(tag)); }
  void put(View bytes);

  void header();
  void command(Command command, View payload = {});
  void discard(const Block& block);
  void start_section();
  void block_list();
  void begin_section(Tag tag);
  void end_section();

  void zero_page(std::size_t block, std::uint64_t page);
  // Returns where the page's bytes go, as a position for `at`.
  std::size_t data_page(std::size_t block, std::uint64_t page);
  [[nodiscard]] std::byte* at(std::size_t position) { return &buffer_[position]; }

 private:
  std::size_t grow(std::size_t size);
  void put_name(std::string_view name);
  void page_header(std::size_t block, std::uint64_t page, std::uint64_t kind);

  const Outline& outline_;
  Bytes buffer_;  // It never shrinks, so that pages are not cleared only to be overwritten.
  std::size_t size_ = 0;
  std::optional<std::size_t> last_block_;
};

// kEof, kDescription and the length.
constexpr std::size_t kDescriptionPrefix = 2 + sizeof(Be32);

// Where kEof is in what follows the RAM, if that ends with a whole description.
std::optional<std::size_t> find_described_end(View tail);
// The same, but a last section's footer will also do.
std::optional<std::size_t> find_end(View tail);

}  // namespace verbena::qemu
