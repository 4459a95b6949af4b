#include "memory/safe_reader.hpp"

#include <fcntl.h>
#include <sys/mman.h>
#include <sys/syscall.h>

#include <array>

#include <fmt/format.h>

#include "base/system_error.hpp"
#include "base/try.hpp"
#include "memory/file.hpp"
#include "memory/page_tables.hpp"

// The calls that read a region are made with syscall(), past the sanitizers' wrappers. They race
// with the workload by design, and cross its poisoned bytes.

namespace verbena::memory {
namespace {

iovec piece_of(std::span<const std::byte> bytes) {
  return {const_cast<std::byte*>(bytes.data()), bytes.size()};
}

std::span<iovec> without_front(std::span<iovec> pieces, std::size_t size) {
  for (; !pieces.empty() && size >= pieces.front().iov_len; pieces = pieces.subspan(1)) {
    size -= pieces.front().iov_len;
  }
  if (size != 0) {
    iovec& first = pieces.front();
    first = {static_cast<std::byte*>(first.iov_base) + size, first.iov_len - size};
  }
  return pieces;
}

// A guard that was put into anonymous memory has replaced the page's contents.
Expected<bool> is_emptied_by_guard(const Region& region, std::span<std::byte> part) {
  if (region.mapping.backing != Backing::kAnonymous) return false;
  const PageTables tables = VERBENA_TRY(PageTables::open(PageTables::Method::kEntries));
  return tables.is_guard(part.data());
}

// A guard belongs to one mapping, so another mapping of a shared page has none.
bool read_second_mapping(const SafeReader& reader, const Region& region, std::span<std::byte> from,
                         std::span<std::byte> to) {
  const std::size_t size = region.mapping.granule;
  const std::size_t skew = reinterpret_cast<std::uintptr_t>(from.data()) % size;
  void* page = mremap(from.data() - skew, 0, size, MREMAP_MAYMOVE);
  if (page == MAP_FAILED) return false;
  const bool is_read = mprotect(page, size, PROT_READ) == 0 &&
                       reader.copy({static_cast<std::byte*>(page) + skew, to.size()}, to);
  munmap(page, size);
  return is_read;
}

// For a part of one page. As a debugger does, this reads past PROT_NONE and protection keys.
Expected<> read_by_force(const SafeReader& reader, const Region& region, std::uint64_t offset,
                         std::span<std::byte> to) {
  const std::span<std::byte> from = region.memory.subspan(offset, to.size());
  const UniqueFd memory(open("/proc/self/mem", O_RDONLY | O_CLOEXEC));
  if (!memory && is_shortage(errno)) {
    return fail(ErrorCode::kSystem, "cannot open /proc/self/mem: " + error_text());
  }
  const auto address = static_cast<off_t>(reinterpret_cast<std::uintptr_t>(from.data()));
  if (pread(memory.get(), to.data(), to.size(), address) == std::ssize(to)) return {};
  if (region.mapping.is_shared() && read_second_mapping(reader, region, from, to)) return {};
  if (is_emptied_by_guard(region, from).value_or(false)) {
    std::ranges::fill(to, std::byte{});
    return {};
  }
  return fail(ErrorCode::kInvalidArgument,
              fmt::format("{} cannot be read at byte {}: that page is a guard, is no longer "
                          "mapped, or lies past the end of its file; keep it readable while it "
                          "moves, or leave it out of the regions",
                          region.label, offset));
}

}  // namespace

Expected<std::unique_ptr<SafeReader>> SafeReader::create() {
  std::array<int, 2> ends{};
  if (pipe2(ends.data(), O_CLOEXEC | O_NONBLOCK) != 0) {
    return fail(ErrorCode::kSystem, "cannot create a pipe: " + error_text());
  }
  return std::make_unique<SafeReader>(UniqueFd(ends[0]), UniqueFd(ends[1]));
}

Expected<> SafeReader::read(const Region& region, std::uint64_t offset,
                            std::span<std::byte> to) const {
  if (region.is_file()) return region.named(file::read(region.file, offset, to));
  if (copy(region.memory.subspan(offset, to.size()), to)) return {};
  while (!to.empty()) {
    const std::uint64_t page_end =
        region.grid.bytes_of(region.grid.pages_touching({offset, 1})).end();
    const std::span<std::byte> part = to.first(std::min(to.size(), page_end - offset));
    if (!copy(region.memory.subspan(offset, part.size()), part)) {
      VERBENA_TRY(read_by_force(*this, region, offset, part));
    }
    offset += part.size();
    to = to.subspan(part.size());
  }
  return {};
}

bool SafeReader::copy(std::span<const std::byte> from, std::span<std::byte> to) const {
  iovec source = piece_of(from);
  if (has_process_vm_) {
    const iovec target = piece_of(to);
    const long size = syscall(SYS_process_vm_readv, gettid(), &target, 1, &source, 1, 0);
    if (size == std::ssize(from)) return true;
    if (size < 0 && (errno == EPERM || errno == ENOSYS || errno == EACCES)) has_process_vm_ = false;
  }
  // Slower, but it also reads memory that cannot be pinned, such as a device's.
  return gather({&source, 1}, to);
}

bool SafeReader::gather(std::span<iovec> from, std::span<std::byte> to) const {
  const std::scoped_lock lock(mutex_);
  while (!to.empty()) {
    const long size = syscall(SYS_writev, pipe_in_.get(), from.data(), from.size());
    // NOLINTNEXTLINE(clang-analyzer-unix.BlockInCriticalSection): the descriptor never blocks.
    if (size <= 0 || ::read(pipe_out_.get(), to.data(), size) != size) return false;
    to = to.subspan(size);
    from = without_front(from, size);
  }
  return true;
}

}  // namespace verbena::memory
