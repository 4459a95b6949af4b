#include "cli/unpack/guest_file.hpp"

#include <fcntl.h>
#include <sys/stat.h>

#include <algorithm>
#include <array>

#include <fmt/format.h>

#include "base/system_error.hpp"
#include "base/try.hpp"
#include "cli/unpack/decompress.hpp"
#include "cli/unpack/libvirt.hpp"
#include "cli/unpack/scratch_file.hpp"

namespace verbena::cli {
namespace {

using qemu::Bytes;
using qemu::View;

constexpr std::size_t kMostWrappers = 4;
constexpr std::size_t kReadSize = 256 << 10;
constexpr std::size_t kLongestMagic = 16;

tl::unexpected<Error> cannot_read() {
  return fail(ErrorCode::kSystem, "cannot read it: " + error_text());
}

bool is_qemu_stream(View start) { return qemu::record_at<Be32>(start) == qemu::kMagic; }

Expected<> check_known(View start) {
  if (is_qemu_stream(start) || is_libvirt(start) || compression_of(start)) return {};
  if (start.size() < kLongestMagic) {
    return fail(ErrorCode::kRefused, "it is empty or truncated; save the guest again");
  }
  return fail(ErrorCode::kRefused,
              "it holds no QEMU migration stream; give a file from QEMU's `migrate` or from `virsh "
              "save`, plain or compressed with gzip, zstd, xz or bzip2");
}

}  // namespace

Expected<GuestFile> GuestFile::open(const std::string& path) {
  // Without O_NONBLOCK, opening a named pipe would wait for its writer.
  UniqueFd file(path == "-" ? fcntl(STDIN_FILENO, F_DUPFD_CLOEXEC, 0)
                            : ::open(path.c_str(), O_RDONLY | O_CLOEXEC | O_NONBLOCK | O_NOCTTY));
  if (!file) return fail(ErrorCode::kSystem, error_text());
  return adopt(std::move(file));
}

Expected<GuestFile> GuestFile::adopt(UniqueFd file) {
  struct stat status{};
  if (fstat(file.get(), &status) != 0) return cannot_read();
  if (S_ISDIR(status.st_mode)) return fail(ErrorCode::kSystem, "it is a directory");
  if (isatty(file.get()) != 0) {
    return fail(ErrorCode::kInvalidArgument, "it is a terminal; give a pipe or a file");
  }
  GuestFile made;
  made.is_stream_ = !S_ISREG(status.st_mode);
  if (!made.is_stream_) {
    made.start_ = std::clamp<off_t>(lseek(file.get(), 0, SEEK_CUR), 0, status.st_size);
    made.size_ = status.st_size - made.start_;
  }
  made.file_ = std::move(file);
  return made;
}

Expected<const qemu::SavedGuest*> GuestFile::load(const rdma::Waiter& waiter) {
  if (guest_) return &*guest_;
  if (is_stream_) VERBENA_TRY(unpack(std::nullopt, waiter));
  for (Bytes buffer(kLibvirtHeaderSize);;) {
    const View start = VERBENA_TRY(read_at(start_, buffer));
    VERBENA_TRY(check_known(start));
    if (is_qemu_stream(start)) break;
    if (wrappers_.size() == kMostWrappers) {
      return fail(ErrorCode::kRefused,
                  fmt::format("it is packed in more than the {} layers allowed; unpack it first",
                              kMostWrappers));
    }
    const std::optional<std::string_view> compression = compression_of(start);
    if (compression) {
      VERBENA_TRY(unpack(compression, waiter));
    } else {
      start_ += VERBENA_TRY(libvirt_prefix_size(start));
    }
    wrappers_.emplace_back(compression.value_or("libvirt"));
  }
  guest_ = VERBENA_TRY(
      qemu::SavedGuest::index(file_.get(), [&] { return waiter.check_cancelled(); }, start_));
  return &*guest_;
}

Expected<View> GuestFile::read_at(std::uint64_t position, Bytes& buffer) const {
  const ssize_t size = TEMP_FAILURE_RETRY(
      pread(file_.get(), buffer.data(), buffer.size(), static_cast<off_t>(position)));
  if (size < 0) return cannot_read();
  return View(buffer).first(size);
}

// A writer may take any time, so only a cancel ends the wait.
Expected<View> GuestFile::read_stream(Bytes& buffer, const rdma::Waiter& waiter) {
  while (true) {
    VERBENA_TRY(waiter.check_cancelled());
    if (pollfd state{.fd = file_.get(), .events = POLLIN}; poll(&state, 1, 0) <= 0) {
      waiter.wait(std::array{file_.get()}, Time::max());
      continue;
    }
    const ssize_t size = read(file_.get(), buffer.data(), buffer.size());
    if (size >= 0) {
      size_ += size;
      return View(buffer).first(size);
    }
    if (errno != EAGAIN && errno != EINTR) return cannot_read();
  }
}

Expected<> GuestFile::unpack(std::optional<std::string_view> compression,
                             const rdma::Waiter& waiter) {
  ScratchFile scratch = VERBENA_TRY(ScratchFile::create());
  Bytes start;
  const Output output = [&](View bytes) -> Expected<> {
    VERBENA_TRY(waiter.check_cancelled());
    // Something that is no guest is refused before it fills the disk.
    if (start.size() < kLongestMagic) {
      const View wanted = bytes.first(std::min(bytes.size(), kLongestMagic - start.size()));
      start.insert(start.end(), wanted.begin(), wanted.end());
      if (start.size() == kLongestMagic) VERBENA_TRY(check_known(start));
    }
    return scratch.append(bytes);
  };
  Bytes buffer(kReadSize);
  if (compression) {
    const Input input = [&]() -> Expected<View> {
      VERBENA_TRY(waiter.check_cancelled());
      const View bytes = VERBENA_TRY(read_at(start_, buffer));
      start_ += bytes.size();
      return bytes;
    };
    VERBENA_TRY(decompress(*compression, input, output));
  } else {
    while (true) {
      const View bytes = VERBENA_TRY(read_stream(buffer, waiter));
      if (bytes.empty()) break;
      VERBENA_TRY(output(bytes));
    }
  }
  file_ = VERBENA_TRY(scratch.finish());
  start_ = 0;
  return {};
}

}  // namespace verbena::cli
