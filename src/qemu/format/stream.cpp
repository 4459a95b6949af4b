#include "qemu/format/stream.hpp"

#include <algorithm>
#include <charconv>

namespace verbena::qemu {
namespace {

bool has_tag(View bytes, std::size_t position, Tag tag) {
  return bytes[position] == static_cast<std::byte>(tag);
}

}  // namespace

std::optional<Version> Outline::machine_version() const {
  const char* const end = machine.data() + machine.size();
  Version version;
  const auto major = std::from_chars(machine.data() + (machine.rfind('-') + 1), end, version.major);
  if (major.ec != std::errc() || *major.ptr != '.' ||
      std::from_chars(major.ptr + 1, end, version.minor).ec != std::errc()) {
    return std::nullopt;
  }
  return version;
}

std::uint64_t Outline::total_size() const {
  std::uint64_t sum = 0;
  for (const Block& block : blocks) sum += block.size;
  return sum;
}

std::size_t Encoder::grow(std::size_t size) {
  if (buffer_.size() < size_ + size) buffer_.resize(size_ + size);
  return std::exchange(size_, size_ + size);
}

void Encoder::put(View bytes) {
  if (!bytes.empty()) std::ranges::copy(bytes, at(grow(bytes.size())));
}

void Encoder::put_name(std::string_view name) {
  put(static_cast<std::uint8_t>(name.size()));
  put(std::as_bytes(std::span(name)));
}

void Encoder::header() {
  put(kMagic);
  put(kStreamVersion);
  put(outline_.configuration);
}

void Encoder::command(Command command, View payload) {
  put(Tag::kCommand);
  put(static_cast<std::uint16_t>(command));
  put(static_cast<std::uint16_t>(payload.size()));
  put(payload);
}

void Encoder::discard(const Block& block) {
  Encoder payload(outline_);
  payload.put(std::uint8_t{0});
  payload.put_name(block.name);
  payload.put(std::uint8_t{0});
  payload.put(std::uint64_t{0});
  payload.put(block.size);
  command(Command::kPostcopyDiscard, payload.bytes());
}

void Encoder::start_section() {
  begin_section(Tag::kStart);
  put_name("ram");
  put(std::uint32_t{0});
  put(kRamVersion);
}

void Encoder::block_list() {
  put(outline_.total_size() | record::kBlockList);
  for (const Block& block : outline_.blocks) {
    put_name(block.name);
    put(block.size);
  }
}

void Encoder::begin_section(Tag tag) {
  put(tag);
  put(outline_.ram_section);
  last_block_.reset();
}

void Encoder::end_section() {
  put(record::kEndOfSection);
  if (!outline_.has_footers) return;
  put(Tag::kFooter);
  put(outline_.ram_section);
}

void Encoder::page_header(std::size_t block, std::uint64_t page, std::uint64_t kind) {
  const bool is_same_block = std::exchange(last_block_, block) == block;
  put(page * outline_.page_size | kind | (is_same_block ? record::kSameBlock : 0));
  if (!is_same_block) put_name(outline_.blocks[block].name);
}

void Encoder::zero_page(std::size_t block, std::uint64_t page) {
  page_header(block, page, record::kZero);
  put(std::uint8_t{0});
}

std::size_t Encoder::data_page(std::size_t block, std::uint64_t page) {
  page_header(block, page, record::kPage);
  return grow(outline_.page_size);
}

std::optional<std::size_t> find_described_end(View tail) {
  if (tail.empty() || tail.back() != std::byte{'}'}) return std::nullopt;
  // JSON has no zero byte, so the last one is kEof or a part of the length after it.
  const auto after_zero =
      static_cast<std::size_t>(tail.rend() - std::find(tail.rbegin(), tail.rend(), std::byte{}));
  for (std::size_t eof = after_zero - std::min(after_zero, kDescriptionPrefix); eof < after_zero;
       ++eof) {
    const View rest = tail.subspan(eof);
    if (rest.size() > kDescriptionPrefix && has_tag(rest, 0, Tag::kEof) &&
        has_tag(rest, 1, Tag::kDescription) && rest[kDescriptionPrefix] == std::byte{'{'} &&
        record_at<Be32>(rest.subspan(2)) ==
            static_cast<std::uint32_t>(rest.size() - kDescriptionPrefix)) {
      return eof;
    }
  }
  return std::nullopt;
}

std::optional<std::size_t> find_end(View tail) {
  if (const auto eof = find_described_end(tail)) return eof;
  // Sections are numbered from zero, and no machine has 65,536.
  constexpr std::size_t kFooterAndEof = 1 + sizeof(Be32) + 1;
  if (tail.size() < kFooterAndEof) return std::nullopt;
  const View last = tail.last(kFooterAndEof);
  const bool ends = has_tag(last, 0, Tag::kFooter) && record_at<Be16>(last.subspan(1)) == 0 &&
                    has_tag(last, kFooterAndEof - 1, Tag::kEof);
  return ends ? std::optional(tail.size() - 1) : std::nullopt;
}

}  // namespace verbena::qemu
