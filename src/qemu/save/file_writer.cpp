#include "qemu/save/file_writer.hpp"

#include <fcntl.h>
#include <unistd.h>

#include <algorithm>

#include "base/system_error.hpp"
#include "base/try.hpp"
#include "memory/zero.hpp"

namespace verbena::qemu {
namespace {

constexpr std::uint64_t kChunksToWriteback = 32;

tl::unexpected<Error> cannot_write() {
  return fail(ErrorCode::kSystem, "cannot write the guest's file: " + error_text());
}

Expected<> write_all(int fd, View bytes) {
  while (!bytes.empty()) {
    const ssize_t written = write(fd, bytes.data(), bytes.size());
    if (written < 0 && errno != EINTR) return cannot_write();
    bytes = bytes.subspan(std::max<ssize_t>(written, 0));
  }
  return {};
}

// A pipe has nothing to sync.
Expected<> sync(int fd) {
  if (fdatasync(fd) != 0 && errno != EINVAL) return cannot_write();
  return {};
}

}  // namespace

Expected<PageCounts> write_ram(int fd, const Outline& outline, std::span<const RamBlock> ram,
                               const std::function<Expected<>()>& go_on) {
  Encoder out(outline);
  out.header();
  out.start_section();
  out.block_list();
  out.end_section();
  if (outline.starts_switchover) out.command(Command::kSwitchoverStart);
  out.begin_section(Tag::kEnd);

  PageCounts pages;
  const std::uint64_t pages_in_chunk = kChunk / outline.page_size;
  for (std::size_t block = 0; block < ram.size(); ++block) {
    for (std::uint64_t chunk = 0; chunk < ram[block].chunk_count(); ++chunk) {
      const std::uint64_t end = std::min((chunk + 1) * pages_in_chunk, outline.pages_in(block));
      for (std::uint64_t page = chunk * pages_in_chunk; page < end; ++page) {
        const View bytes = ram[block].bytes().subspan(page * outline.page_size, outline.page_size);
        if (!ram[block].is_used(chunk) || memory::is_zero(bytes)) {
          out.zero_page(block, page);
          ++pages.zero;
        } else {
          std::ranges::copy(bytes, out.at(out.data_page(block, page)));
          ++pages.normal;
        }
      }
      VERBENA_TRY(write_all(fd, out.bytes()));
      out.clear();
      if (chunk % kChunksToWriteback == 0) sync_file_range(fd, 0, 0, SYNC_FILE_RANGE_WRITE);
      VERBENA_TRY(go_on());
    }
  }
  VERBENA_TRY(sync(fd));
  return pages;
}

Expected<> write_tail(int fd, const Outline& outline, View tail) {
  Encoder out(outline);
  out.end_section();
  VERBENA_TRY(write_all(fd, out.bytes()));
  VERBENA_TRY(write_all(fd, tail));
  return sync(fd);
}

}  // namespace verbena::qemu
