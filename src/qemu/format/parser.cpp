#include "qemu/format/parser.hpp"

#include <algorithm>
#include <bit>
#include <charconv>
#include <map>

#include <fmt/format.h>

#include "base/try.hpp"
#include "memory/size_limit.hpp"

namespace verbena::qemu {
namespace {

constexpr std::uint32_t kMaxMachineName = 255;
constexpr std::uint32_t kMaxCapabilities = 64;
constexpr std::uint32_t kFewestPageBits = 10;
constexpr std::uint32_t kMostPageBits = 16;

constexpr std::string_view kLeaveItToQemu =
    "let QEMU save and load this guest itself, with `migrate \"exec:cat >FILE\"` and `-incoming "
    "\"exec:cat FILE\"`, or carry its migration to another QEMU with `verbena tunnel`";

tl::unexpected<Error> malformed(std::string_view what) {
  return fail(ErrorCode::kRefused, fmt::format("the stream is damaged: it has {}", what));
}

tl::unexpected<Error> made_with(std::string_view capability) {
  return fail(ErrorCode::kRefused,
              fmt::format("the stream was made with QEMU's {0} capability, which Verbena cannot "
                          "read; migrate again after `migrate_set_capability {0} off`",
                          capability));
}

tl::unexpected<Error> foreign_section(const std::string& name) {
  if (name == "dirty-bitmap") return made_with("dirty-bitmaps");
  return fail(ErrorCode::kRefused,
              name == "block"
                  ? "the stream holds a block migration; migrate again without -b and -i, and "
                    "with the block capability off"
                  : fmt::format("the guest's '{}' migrates in a form that only QEMU can read; {}",
                                name, kLeaveItToQemu));
}

tl::unexpected<Error> odd_page_size() {
  return fail(ErrorCode::kRefused,
              fmt::format("the guest's pages are not of 1 to 64 KiB; {}", kLeaveItToQemu));
}

class Parser {
 public:
  Parser(StreamReader& reader, Outline& outline) : reader_(reader), outline_(outline) {}

  Expected<> parse() {
    VERBENA_TRY(header());
    if (VERBENA_TRY(next_is(Tag::kConfiguration))) VERBENA_TRY(configuration());
    for (Tag tag{}; tag != Tag::kEnd;) {
      if (tag == Tag::kPart && VERBENA_TRY(next_is(Tag::kFull))) {
        return reader_.on_ram_without_end();
      }
      tag = Tag{VERBENA_TRY(get<std::uint8_t>())};
      VERBENA_TRY(tag == Tag::kCommand ? command() : section(tag));
    }
    return {};
  }

 private:
  Expected<> read(std::span<std::byte> bytes) {
    VERBENA_TRY(reader_.read(bytes));
    if (copy_ != nullptr) copy_->insert(copy_->end(), bytes.begin(), bytes.end());
    return {};
  }

  template <std::unsigned_integral T>
  Expected<T> get() {
    BigEndian<T> value;
    VERBENA_TRY(read(std::as_writable_bytes(std::span(&value, 1))));
    return value.value();
  }

  Expected<std::string> get_text(std::size_t size) {
    std::string text(size, '\0');
    VERBENA_TRY(read(std::as_writable_bytes(std::span(text))));
    return text;
  }

  Expected<std::string> get_name() { return get_text(VERBENA_TRY(get<std::uint8_t>())); }

  Expected<bool> next_is(Tag tag) {
    return VERBENA_TRY(reader_.look()).front() == static_cast<std::byte>(tag);
  }

  Expected<> header() {
    if (VERBENA_TRY(get<std::uint32_t>()) != kMagic) {
      return fail(ErrorCode::kRefused,
                  "it is no QEMU migration stream; unpack it if it is compressed, or save the "
                  "guest with QEMU's `migrate` command");
    }
    if (const auto version = VERBENA_TRY(get<std::uint32_t>()); version != kStreamVersion) {
      return fail(
          ErrorCode::kRefused,
          fmt::format("the stream has version {}, and Verbena reads {}", version, kStreamVersion));
    }
    return {};
  }

  Expected<> configuration() {
    copy_ = &outline_.configuration;
    VERBENA_TRY(get<std::uint8_t>());
    const std::uint32_t size = VERBENA_TRY(get<std::uint32_t>());
    if (size > kMaxMachineName) return malformed("an overlong machine type");
    outline_.machine = VERBENA_TRY(get_text(size));
    for (std::vector<std::string> seen; VERBENA_TRY(next_is(Tag::kSubsection));) {
      const std::size_t start = outline_.configuration.size();
      VERBENA_TRY(get<std::uint8_t>());
      const std::string name = VERBENA_TRY(get_name());
      if (std::ranges::count(seen, name) != 0) return malformed("a setting twice");
      VERBENA_TRY(get<std::uint32_t>());
      VERBENA_TRY(setting(seen.emplace_back(name)));
      // The streams that are made from this one need none of them.
      if (name == "configuration/capabilities") outline_.configuration.resize(start);
    }
    copy_ = nullptr;
    return {};
  }

  Expected<> setting(const std::string& name) {
    if (name == "configuration/uuid") return get_text(16).map([](const auto&) {});
    if (name == "configuration/target-page-bits") {
      const std::uint32_t bits = VERBENA_TRY(get<std::uint32_t>());
      if (bits < kFewestPageBits || bits > kMostPageBits) return odd_page_size();
      outline_.states_page_size = true;
      outline_.page_size = std::uint64_t{1} << bits;
      return {};
    }
    if (name != "configuration/capabilities") {
      return fail(ErrorCode::kRefused,
                  fmt::format("the stream has a setting '{}' that Verbena does not know; {}", name,
                              kLeaveItToQemu));
    }
    // Each that is listed here changes the format.
    const std::uint32_t count = VERBENA_TRY(get<std::uint32_t>());
    if (count > kMaxCapabilities) return malformed("too many capabilities");
    for (std::uint32_t i = 0; i < count; ++i) {
      const std::string capability = VERBENA_TRY(get_name());
      if (capability != "mapped-ram") return made_with(capability);
      outline_.is_mapped = true;
    }
    return {};
  }

  Expected<> command() {
    const Command command{VERBENA_TRY(get<std::uint16_t>())};
    const std::string payload = VERBENA_TRY(get_text(VERBENA_TRY(get<std::uint16_t>())));
    switch (command) {
      case Command::kOpenReturnPath:
        if (has_started()) return malformed("a return path that opens among its RAM");
        return reader_.on_return_path();
      case Command::kPing:
        return {};
      case Command::kSwitchoverStart:
        outline_.starts_switchover = true;
        return {};
      case Command::kPostcopyAdvise:
        return made_with(payload.empty() ? "dirty-bitmaps" : "postcopy-ram");
      case Command::kEnableColo:
        return made_with("x-colo");
      default:
        return malformed(fmt::format("the command {}", static_cast<int>(command)));
    }
  }

  Expected<> section(Tag tag) {
    if (tag < Tag::kStart || tag > Tag::kFull) return malformed("no section where one is due");
    const std::uint32_t number = VERBENA_TRY(get<std::uint32_t>());
    if (tag == Tag::kStart || tag == Tag::kFull) {
      const std::string name = VERBENA_TRY(get_name());
      if (name != "ram") return foreign_section(name);
      VERBENA_TRY(get<std::uint32_t>());
      if (VERBENA_TRY(get<std::uint32_t>()) != kRamVersion || tag != Tag::kStart || has_started()) {
        return malformed("a RAM section of an unknown kind");
      }
      outline_.ram_section = number;
      VERBENA_TRY(block_list());
    } else if (!has_started() || number != outline_.ram_section) {
      return malformed("a section that never started");
    }
    VERBENA_TRY(records(tag));
    if (tag == Tag::kEnd) VERBENA_TRY(reader_.on_ram_complete());
    if (tag == Tag::kStart) outline_.has_footers = VERBENA_TRY(next_is(Tag::kFooter));
    if (outline_.has_footers && (Tag{VERBENA_TRY(get<std::uint8_t>())} != Tag::kFooter ||
                                 VERBENA_TRY(get<std::uint32_t>()) != number)) {
      return malformed("a section without its footer");
    }
    return {};
  }

  [[nodiscard]] bool has_started() const { return !outline_.blocks.empty(); }

  Expected<> block_list() {
    const std::uint64_t word = VERBENA_TRY(get<std::uint64_t>());
    std::uint64_t left = word - word % outline_.page_size;
    if (word - left != record::kBlockList || left == 0) return malformed("no list of RAM blocks");
    if (left > kMaxTotalSize) {
      return fail(ErrorCode::kRefused, "the guest has more than the 16 TiB of RAM allowed");
    }
    while (left != 0) {
      if (outline_.blocks.size() == kMaxBlocks) {
        return fail(ErrorCode::kRefused,
                    fmt::format("the guest has more than the {} RAM blocks allowed", kMaxBlocks));
      }
      Block block;
      block.name = VERBENA_TRY(get_name());
      block.size = VERBENA_TRY(get<std::uint64_t>());
      if (block.size == 0 || block.size > left || block.size % outline_.page_size != 0 ||
          !numbers_.emplace(block.name, outline_.blocks.size()).second) {
        return malformed("an impossible list of RAM blocks");
      }
      left -= block.size;
      outline_.blocks.push_back(std::move(block));
      if (outline_.is_mapped) VERBENA_TRY(reader_.on_mapped_block());
    }
    return reader_.on_blocks();
  }

  Expected<> records(Tag section) {
    while (true) {
      const std::uint64_t word = VERBENA_TRY(get<std::uint64_t>());
      switch (word % outline_.page_size & ~record::kSameBlock) {
        case record::kEndOfSection:
          return {};
        case record::kHook:
          VERBENA_TRY(reader_.on_hook(section));
          break;
        case record::kZero:
        case record::kPage:
          VERBENA_TRY(page(word));
          break;
        case record::kXbzrle:
          return made_with("xbzrle");
        case record::kCompressed:
          return made_with("compress");
        case record::kMultifdFlush:
          if (outline_.is_mapped) break;
          return made_with("multifd");
        default:
          return malformed("a RAM record of an unknown kind");
      }
    }
  }

  Expected<> page(std::uint64_t word) {
    if ((word & record::kSameBlock) == 0) {
      const auto found = numbers_.find(VERBENA_TRY(get_name()));
      block_ = found != numbers_.end() ? std::optional(found->second) : std::nullopt;
    }
    const std::uint64_t number = word / outline_.page_size;
    if (!block_ || number >= outline_.pages_in(*block_)) {
      return malformed("a page outside the guest's RAM");
    }
    const std::size_t block = *block_;
    if ((word & record::kPage) != 0) return reader_.on_data_page(block, number);
    if (VERBENA_TRY(get<std::uint8_t>()) != 0) return malformed("a zero page that is not zero");
    reader_.on_zero_page(block, number);
    return {};
  }

  StreamReader& reader_;
  Outline& outline_;
  Bytes* copy_ = nullptr;  // Gets all that is read.
  std::map<std::string, std::size_t> numbers_;
  std::optional<std::size_t> block_;
};

}  // namespace

Expected<> StreamReader::read(std::span<std::byte> bytes) {
  while (!bytes.empty()) {
    const View available = VERBENA_TRY(look());
    const std::size_t size = std::min(available.size(), bytes.size());
    std::ranges::copy(available.first(size), bytes.begin());
    consume(size);
    bytes = bytes.subspan(size);
  }
  return {};
}

Expected<> StreamReader::on_mapped_block() { return made_with("mapped-ram"); }

Expected<> parse_stream(StreamReader& reader, Outline& outline) {
  return Parser(reader, outline).parse();
}

Expected<std::optional<std::uint64_t>> described_page_size(View description) {
  constexpr std::string_view kField = "\"page_size\": ";
  const std::string_view text = text_of(description);
  const std::size_t field = text.find(kField);
  if (field == std::string_view::npos) return std::nullopt;
  std::uint64_t size = 0;
  std::from_chars(text.data() + field + kField.size(), text.data() + text.size(), size);
  if (!std::has_single_bit(size) || size < 1U << kFewestPageBits || size > 1U << kMostPageBits) {
    return odd_page_size();
  }
  return size;
}

Expected<bool> adopt_page_size(Outline& outline, std::uint64_t page_size) {
  if (page_size == outline.page_size) return false;
  const auto is_ragged = [&](const Block& block) { return block.size % page_size != 0; };
  if (outline.states_page_size || std::ranges::any_of(outline.blocks, is_ragged)) {
    return malformed("two different page sizes");
  }
  outline.page_size = page_size;
  return true;
}

}  // namespace verbena::qemu
