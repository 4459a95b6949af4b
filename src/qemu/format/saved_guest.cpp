#include "qemu/format/saved_guest.hpp"

#include <fcntl.h>
#include <sys/uio.h>
#include <unistd.h>

#include <algorithm>
#include <climits>

#include <fmt/format.h>

#include "base/system_error.hpp"
#include "base/try.hpp"
#include "qemu/format/header_prefetcher.hpp"
#include "qemu/format/parser.hpp"

namespace verbena::qemu {
namespace {

using memory::PageRun;

constexpr std::uint64_t kTableLength = 256;
// After a page, little more than the next header is worth reading.
constexpr std::size_t kShortestLook = 64;
constexpr std::size_t kLongestLook = 64 << 10;
// Pages that are closer in the file than this are read in one call.
constexpr std::size_t kLongestGap = 512;
// That of a bare PC has about 100 KB.
constexpr std::uint64_t kUsualDescription = 256 << 10;
constexpr std::uint64_t kLongestDescription = 64 << 20;

tl::unexpected<Error> truncated() {
  return fail(ErrorCode::kRefused,
              "the file is truncated; save the guest again, and wait until its migration has "
              "completed");
}

Expected<> read_exactly(int fd, std::span<iovec> pieces, std::uint64_t position) {
  while (!pieces.empty()) {
    const ssize_t result =
        preadv(fd, pieces.data(), static_cast<int>(pieces.size()), static_cast<off_t>(position));
    if (result < 0 && errno == EINTR) continue;
    if (result < 0) return fail(ErrorCode::kSystem, "cannot read the file: " + error_text());
    if (result == 0) return truncated();
    position += result;
    auto size = static_cast<std::size_t>(result);
    for (; !pieces.empty() && size >= pieces[0].iov_len; pieces = pieces.subspan(1)) {
      size -= pieces[0].iov_len;
    }
    if (size != 0) {
      pieces[0] = {static_cast<std::byte*>(pieces[0].iov_base) + size, pieces[0].iov_len - size};
    }
  }
  return {};
}

}  // namespace

class SavedGuest::Indexer : public StreamReader {
 public:
  Indexer(SavedGuest& guest, std::uint64_t start, const std::function<Expected<>()>& go_on)
      : guest_(guest), file_size_(guest.status_.st_size), go_on_(go_on), position_(start) {}

  Expected<> run() {
    if (position_ >= file_size_) return truncated();
    // The records cannot be read without it.
    const std::optional<std::uint64_t> page_size = VERBENA_TRY(find_page_size());
    if (page_size) guest_.outline_.page_size = *page_size;
    VERBENA_TRY(parse_stream(*this, guest_.outline_));
    if (page_size) VERBENA_TRY(adopt_page_size(guest_.outline_, *page_size));
    if (!outline().is_mapped && data_records_ == 0 &&
        zero_records_ < outline().total_size() / outline().page_size) {
      return fail(ErrorCode::kRefused,
                  "the guest's RAM is not in the file, as happens with QEMU's multifd; save it "
                  "again after `migrate_set_capability multifd off`");
    }
    if (file_size_ - position_ > kMaxDeviceState) {
      return fail(ErrorCode::kRefused, "the device state is longer than the 1 GiB allowed");
    }
    guest_.tail_.resize(file_size_ - position_);
    VERBENA_TRY(read(guest_.tail_));
    const std::optional<std::size_t> eof = find_end(guest_.tail_);
    if (!eof) return truncated();
    guest_.eof_ = *eof;
    return {};
  }

 private:
  [[nodiscard]] const Outline& outline() const { return guest_.outline_; }

  Expected<std::optional<std::uint64_t>> find_page_size() const {
    for (std::uint64_t size = kUsualDescription; size <= kLongestDescription; size *= 4) {
      Bytes last(std::min(size, file_size_ - position_));
      iovec piece{last.data(), last.size()};
      VERBENA_TRY(read_exactly(guest_.fd_, {&piece, 1}, file_size_ - last.size()));
      if (const auto eof = find_described_end(last)) {
        return described_page_size(View(last).subspan(*eof));
      }
      if (last.size() < size || last.back() != std::byte{'}'}) break;
    }
    return std::nullopt;
  }

  Expected<View> look() override {
    if (!unread_.empty()) return unread_;
    if (position_ >= file_size_) return truncated();
    VERBENA_TRY(go_on_());
    iovec piece{buffer_.data(), std::min<std::uint64_t>(next_look_, file_size_ - position_)};
    unread_ = View(buffer_).first(piece.iov_len);
    next_look_ = std::min(next_look_ * 4, kLongestLook);
    VERBENA_TRY(read_exactly(guest_.fd_, {&piece, 1}, position_));
    return unread_;
  }

  void consume(std::size_t size) override {
    position_ += size;
    unread_ = unread_.subspan(std::min(size, unread_.size()));
  }

  Expected<> on_blocks() override {
    guest_.positions_.resize(outline().blocks.size());
    return {};
  }

  Expected<> on_mapped_block() override {
    const std::size_t block = outline().blocks.size() - 1;
    guest_.positions_.resize(block + 1);
    table_ = nullptr;
    MappedBlock header;
    VERBENA_TRY(read(std::as_writable_bytes(std::span(&header, 1))));
    if (header.version != MappedBlock::kVersion) {
      return fail(ErrorCode::kRefused,
                  fmt::format("the file is damaged, or has version {} of mapped-ram where Verbena "
                              "reads {}; save the guest again without mapped-ram",
                              header.version.value(), MappedBlock::kVersion));
    }
    // A file that is cut short has lost the description, and with it the page size.
    const std::uint64_t pages = header.pages_position.value();
    const std::uint64_t size = outline().blocks[block].size;
    if (pages > file_size_ || size >= file_size_ - pages) return truncated();
    const std::uint64_t count = outline().pages_in(block);
    if (header.page_size != outline().page_size || header.bitmap_position != position_ ||
        pages % outline().page_size != 0 || pages < position_ + (count + CHAR_BIT - 1) / CHAR_BIT) {
      return fail(ErrorCode::kRefused,
                  "a mapped-ram header does not fit its place in the file, which is damaged or has "
                  "lost its beginning; use the file as it was written");
    }
    // The bitmap is in the words of the host that wrote it, taken here to be little-endian.
    for (std::uint64_t first = 0; first < count; first += CHAR_BIT) {
      auto bits = std::to_integer<unsigned>(VERBENA_TRY(look()).front());
      consume(1);
      for (std::uint64_t page = first; bits != 0 && page < count; ++page, bits >>= 1) {
        if ((bits & 1) != 0) place(block, page, pages + page * outline().page_size);
      }
    }
    consume(pages + size - position_);
    return {};
  }

  void place(std::size_t block, std::uint64_t page, std::uint64_t position) {
    const std::pair key(block, page / kTableLength);
    if (table_ == nullptr || key != table_key_) table_ = &guest_.positions_[block][key.second];
    table_key_ = key;
    (*table_)[page % kTableLength] = position;
  }

  Expected<> on_data_page(std::size_t block, std::uint64_t page) override {
    place(block, page, position_);
    ++data_records_;
    consume(outline().page_size);
    next_look_ = kShortestLook;
    if (position_ >= file_size_) return truncated();
    unread_ = prefetcher_.word_at(position_, sizeof(Be64) + outline().page_size);
    return go_on_();
  }

  void on_zero_page(std::size_t block, std::uint64_t page) override {
    Tables& tables = guest_.positions_[block];
    const auto table = tables.find(page / kTableLength);
    if (table != tables.end()) table->second[page % kTableLength] = 0;
    ++zero_records_;
  }

  SavedGuest& guest_;
  const std::uint64_t file_size_;
  const std::function<Expected<>()>& go_on_;
  Bytes buffer_ = Bytes(kLongestLook);
  HeaderPrefetcher prefetcher_{guest_.fd_, file_size_};
  View unread_;  // It starts at `position_` in the file.
  std::uint64_t position_;
  std::size_t next_look_ = kShortestLook;
  Table* table_ = nullptr;  // The last that was written.
  std::pair<std::size_t, std::uint64_t> table_key_;
  std::uint64_t data_records_ = 0;
  std::uint64_t zero_records_ = 0;
};

Expected<SavedGuest> SavedGuest::index(int fd, const std::function<Expected<>()>& go_on,
                                       std::uint64_t start) {
  SavedGuest guest;
  guest.fd_ = fd;
  if (fstat(fd, &guest.status_) != 0 || !S_ISREG(guest.status_.st_mode)) {
    return fail(ErrorCode::kInvalidArgument, "a saved guest must be in an ordinary file");
  }
  posix_fadvise(fd, 0, 0, POSIX_FADV_SEQUENTIAL);
  VERBENA_TRY(Indexer(guest, start, go_on).run());
  return guest;
}

std::uint64_t SavedGuest::pages_with_data(std::size_t block) const {
  std::uint64_t count = 0;
  for (const auto& [number, table] : positions_[block]) {
    count += table.size() - std::ranges::count(table, std::uint64_t{0});
  }
  return count;
}

SavedGuest::Stretch SavedGuest::first_stretch(std::size_t block, PageRun within) const {
  const Tables& tables = positions_[block];
  std::optional<bool> has_data;
  std::uint64_t page = within.first;
  for (auto table = tables.lower_bound(page / kTableLength); page < within.end();) {
    const bool has_table = table != tables.end() && table->first == page / kTableLength;
    const bool is_data = has_table && table->second[page % kTableLength] != 0;
    if (has_data.value_or(is_data) != is_data) break;
    has_data = is_data;
    if (!has_table) {
      page = table != tables.end() ? table->first * kTableLength : within.end();
    } else if (++page % kTableLength == 0) {
      ++table;
    }
  }
  return {PageRun::between(within.first, page).within(within), has_data.value_or(false)};
}

std::vector<SavedGuest::Stretch> SavedGuest::stretches(std::size_t block, PageRun within) const {
  std::vector<Stretch> all;
  while (!within.empty()) {
    all.push_back(first_stretch(block, within));
    within = PageRun::between(all.back().pages.end(), within.end());
  }
  return all;
}

Expected<> SavedGuest::read(std::size_t block, PageRun pages, std::byte* target,
                            std::size_t stride) const {
  std::array<std::byte, kLongestGap> unwanted;
  std::array<iovec, IOV_MAX> pieces;
  std::size_t count = 0;
  std::uint64_t start = 0;
  std::uint64_t end = 0;
  auto table = positions_[block].find(pages.first / kTableLength);
  for (std::uint64_t page = pages.first; page < pages.end(); ++page, target += stride) {
    if (table->first != page / kTableLength) ++table;
    const std::uint64_t position = table->second[page % kTableLength];
    if (count != 0 && position >= end && position - end <= kLongestGap && count + 2 <= IOV_MAX) {
      if (position != end) pieces[count++] = {unwanted.data(), position - end};
    } else {
      VERBENA_TRY(read_exactly(fd_, std::span(pieces).first(std::exchange(count, 0)), start));
      start = position;
    }
    pieces[count++] = {target, outline_.page_size};
    end = position + outline_.page_size;
  }
  return read_exactly(fd_, std::span(pieces).first(count), start);
}

Expected<> SavedGuest::check_unchanged() const {
  struct stat now{};
  if (fstat(fd_, &now) == 0 && now.st_size == status_.st_size &&
      now.st_mtim.tv_sec == status_.st_mtim.tv_sec &&
      now.st_mtim.tv_nsec == status_.st_mtim.tv_nsec) {
    return {};
  }
  return fail(ErrorCode::kApplication,
              "the file changed while it was being sent; stop what writes to it, or send a copy");
}

}  // namespace verbena::qemu
