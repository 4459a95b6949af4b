#include "cli/unpack/scratch_file.hpp"

#include <fcntl.h>
#include <sys/stat.h>

#include <cstdlib>

#include <fmt/format.h>

#include "base/system_error.hpp"
#include "base/try.hpp"
#include "memory/size_limit.hpp"
#include "memory/zero.hpp"

namespace verbena::cli {
namespace {

constexpr std::size_t kDiskBlock = 4096;

}  // namespace

Expected<ScratchFile> ScratchFile::create() {
  const char* given = std::getenv("TMPDIR");
  ScratchFile made;
  made.folder_ = given != nullptr && *given != '\0' ? given : "/var/tmp";
  made.file_.reset(
      open(made.folder_.c_str(), O_TMPFILE | O_RDWR | O_EXCL | O_CLOEXEC, S_IRUSR | S_IWUSR));
  if (!made.file_ && errno == EOPNOTSUPP) {
    std::string path = made.folder_ + "/.verbena-XXXXXX";
    made.file_.reset(mkostemp(path.data(), O_CLOEXEC));
    if (made.file_) unlink(path.c_str());
  }
  if (!made.file_) return made.failure();
  return made;
}

tl::unexpected<Error> ScratchFile::failure() const {
  const int error = errno;
  return fail(ErrorCode::kSystem,
              fmt::format("cannot unpack it into {}: {}{}", folder_, error_text(error),
                          is_shortage(error) ? "" : "; set TMPDIR to a folder with room for it"));
}

Expected<> ScratchFile::append(qemu::View bytes) {
  if (bytes.size() > kMaxTotalSize - size_) {
    return fail(ErrorCode::kRefused, "it unpacks to more than the 16 TiB allowed");
  }
  std::size_t unwritten = 0;  // Where the data begins that is still to be written.
  for (std::size_t at = 0; at < bytes.size();) {
    const std::size_t size = std::min(bytes.size() - at, kDiskBlock - (size_ + at) % kDiskBlock);
    if (memory::is_zero(bytes.subspan(at, size))) {
      VERBENA_TRY(write_at(size_ + unwritten, bytes.subspan(unwritten, at - unwritten)));
      unwritten = at + size;
    }
    at += size;
  }
  VERBENA_TRY(write_at(size_ + unwritten, bytes.subspan(unwritten)));
  size_ += bytes.size();
  return {};
}

Expected<> ScratchFile::write_at(std::uint64_t position, qemu::View bytes) {
  while (!bytes.empty()) {
    const ssize_t written = TEMP_FAILURE_RETRY(
        pwrite(file_.get(), bytes.data(), bytes.size(), static_cast<off_t>(position)));
    if (written < 0) return failure();
    position += written;
    bytes = bytes.subspan(written);
  }
  return {};
}

Expected<UniqueFd> ScratchFile::finish() {
  if (ftruncate(file_.get(), static_cast<off_t>(size_)) != 0) return failure();
  return std::move(file_);
}

}  // namespace verbena::cli
