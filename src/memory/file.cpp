#include "memory/file.hpp"

#include <fcntl.h>
#include <sys/stat.h>
#include <unistd.h>

#include <vector>

#include <fmt/format.h>

#include "base/system_error.hpp"
#include "base/try.hpp"

namespace verbena::memory::file {
namespace {

off_t position(const FileRange& file, std::uint64_t offset) {
  return static_cast<off_t>(file.offset + offset);
}

tl::unexpected<Error> cannot_be(std::string_view participle) {
  const int error = errno;
  const bool is_full = error == ENOSPC || error == EDQUOT;
  return fail(ErrorCode::kSystem,
              fmt::format("cannot be {}: {}{}", participle, error_text(error),
                          is_full ? "; free some space, or write to another disk" : ""));
}

tl::unexpected<Error> shrank() {
  return fail(ErrorCode::kSystem, "shrank while it was being sent; stop what changes the file");
}

// Only a regular file has a length to hold it to.
Expected<bool> is_short(const FileRange& file) {
  struct stat status{};
  if (fstat(file.fd, &status) != 0) return cannot_be("examined");
  return S_ISREG(status.st_mode) && status.st_size < position(file, file.size);
}

}  // namespace

Expected<> read(const FileRange& file, std::uint64_t offset, std::span<std::byte> bytes) {
  while (!bytes.empty()) {
    const ssize_t count =
        TEMP_FAILURE_RETRY(pread(file.fd, bytes.data(), bytes.size(), position(file, offset)));
    if (count < 0) return cannot_be("read");
    if (count == 0) return shrank();
    offset += count;
    bytes = bytes.subspan(count);
  }
  return {};
}

Expected<> write(const FileRange& file, std::uint64_t offset, std::span<const std::byte> bytes) {
  while (!bytes.empty()) {
    const ssize_t count =
        TEMP_FAILURE_RETRY(pwrite(file.fd, bytes.data(), bytes.size(), position(file, offset)));
    if (count == 0) errno = ENOSPC;
    if (count <= 0) return cannot_be("written");
    offset += count;
    bytes = bytes.subspan(count);
  }
  return {};
}

Expected<> clear(const FileRange& file, ByteRange bytes) {
  if (fallocate(file.fd, FALLOC_FL_PUNCH_HOLE | FALLOC_FL_KEEP_SIZE, position(file, bytes.offset),
                static_cast<off_t>(bytes.size)) == 0) {
    return {};
  }
  const std::vector<std::byte> zeros(std::min<std::uint64_t>(bytes.size, 1 << 20));
  for (std::uint64_t at = bytes.offset; at < bytes.end(); at += zeros.size()) {
    VERBENA_TRY(write(file, at, std::span(zeros).first(std::min(zeros.size(), bytes.end() - at))));
  }
  return {};
}

Expected<> check_length(const FileRange& file) {
  if (VERBENA_TRY(is_short(file))) return shrank();
  return {};
}

Expected<> extend(const FileRange& file) {
  if (VERBENA_TRY(is_short(file)) && ftruncate(file.fd, position(file, file.size)) != 0) {
    return cannot_be("extended");
  }
  return {};
}

void find_data(const FileRange& file, ByteRange within,
               const std::function<void(ByteRange)>& visit) {
  const off_t original = lseek(file.fd, 0, SEEK_CUR);
  const off_t end = position(file, within.end());
  for (off_t at = position(file, within.offset); at < end;) {
    const off_t data = lseek(file.fd, at, SEEK_DATA);
    if (data >= end || (data < 0 && errno == ENXIO)) break;
    const off_t start = std::max(at, data);
    const off_t hole = lseek(file.fd, start, SEEK_HOLE);
    at = hole > start ? std::min(hole, end) : end;
    visit({start - file.offset, static_cast<std::uint64_t>(at - start)});
  }
  lseek(file.fd, original, SEEK_SET);
}

}  // namespace verbena::memory::file
