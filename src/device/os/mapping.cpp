#include "device/os/mapping.hpp"

#include <fcntl.h>
#include <linux/fs.h>
#include <sys/ioctl.h>
#include <sys/mman.h>
#include <sys/resource.h>
#include <sys/stat.h>
#include <unistd.h>

#include <array>
#include <cinttypes>
#include <cstdio>
#include <memory>
#include <optional>

#include "base/concat.hpp"
#include "base/system_error.hpp"
#include "device/os/errors.hpp"

#ifndef MADV_POPULATE_READ  // Both since Linux 5.14.
#define MADV_POPULATE_READ 22
#define MADV_POPULATE_WRITE 23
#endif

#ifndef PROCMAP_QUERY   // Since Linux 6.11.
struct procmap_query {  // NOLINT(readability-identifier-naming)
  std::uint64_t size, query_flags, query_addr, vma_start, vma_end;
  std::array<std::uint64_t, 8> unused;
};
#define PROCMAP_QUERY _IOWR('f', 17, procmap_query)
#define PROCMAP_QUERY_VMA_READABLE 1U
#define PROCMAP_QUERY_VMA_WRITABLE 2U
#endif

namespace verbena::device {
namespace {

constexpr int kSizeSeals = F_SEAL_SHRINK | F_SEAL_GROW;

std::uintptr_t page_start(std::uintptr_t address) {
  static const auto page_size = static_cast<std::uintptr_t>(sysconf(_SC_PAGESIZE));
  return address & ~(page_size - 1);
}

bool has_no_hole(std::uintptr_t address, std::uintptr_t end) {
  const std::uintptr_t start = page_start(address);
  return msync(reinterpret_cast<void*>(start), end - start, MS_ASYNC) == 0 || errno != ENOMEM;
}

// Nothing, if the kernel cannot be asked.
std::optional<bool> ask_for_rights(int maps, std::uintptr_t at, std::uintptr_t end, bool writable) {
  const unsigned rights = PROCMAP_QUERY_VMA_READABLE | (writable ? PROCMAP_QUERY_VMA_WRITABLE : 0);
  while (at < end) {
    procmap_query query{.size = sizeof query, .query_flags = rights, .query_addr = at};
    if (ioctl(maps, PROCMAP_QUERY, &query) != 0) {
      return errno == ENOENT ? std::optional(false) : std::nullopt;
    }
    at = query.vma_end;
  }
  return true;
}

bool read_rights(std::FILE* maps, std::uintptr_t at, std::uintptr_t end, bool writable) {
  std::uintptr_t first = 0;
  std::uintptr_t last = 0;
  char read = 0;
  char write = 0;
  while (std::fscanf(maps, "%" SCNxPTR "-%" SCNxPTR " %c%c%*[^\n]", &first, &last, &read, &write) ==
             4 &&
         first < end) {
    if (last > at && (read != 'r' || (writable && write != 'w'))) return false;
  }
  return true;
}

}  // namespace

PrivateFd make_sealed_file(std::size_t size) {
  // Past the limit, ftruncate would also raise SIGXFSZ, which ends the program.
  if (rlimit limit{}; getrlimit(RLIMIT_FSIZE, &limit) == 0 && size > limit.rlim_cur) {
    refuse(EFBIG, concat("cannot make ", size, " bytes of shared memory: ", error_text(EFBIG)));
  }
  PrivateFd file = PrivateFd::using_reserve(
      [] { return memfd_create("verbena0", MFD_CLOEXEC | MFD_ALLOW_SEALING); });
  checked(file.get(), "cannot make shared memory");
  checked(ftruncate(file.get(), static_cast<off_t>(size)), "cannot size shared memory");
  checked(fcntl(file.get(), F_ADD_SEALS, kSizeSeals | F_SEAL_SEAL), "cannot seal shared memory");
  return file;
}

std::size_t sealed_file_size(int fd) {
  struct stat status{};
  const int seals = fcntl(fd, F_GET_SEALS);
  if (seals < 0 || (seals & kSizeSeals) != kSizeSeals || fstat(fd, &status) != 0) return 0;
  return status.st_size;
}

SharedMapping::SharedMapping(int fd, std::size_t size, int protection) {
  void* data = mmap(nullptr, size, protection, MAP_SHARED, fd, 0);
  if (const int error = errno; data == MAP_FAILED) {
    refuse(error, "cannot map shared memory: " + error_text(error));
  }
  madvise(data, size, MADV_DONTFORK);
  data_ = data;
  size_ = size;
}

SharedMapping::~SharedMapping() {
  if (data_ != nullptr && !origin_.is_inherited()) munmap(data_, size_);
}

bool is_mapped(std::uintptr_t address, std::size_t length, bool writable) {
  const std::uintptr_t end = address + length;
  if (!has_no_hole(address, end)) return false;
  const std::unique_ptr<std::FILE, int (*)(std::FILE*)> maps(std::fopen("/proc/self/maps", "re"),
                                                             std::fclose);
  if (!maps) return true;
  if (const auto answer = ask_for_rights(fileno(maps.get()), address, end, writable))
    return *answer;
  return read_rights(maps.get(), address, end, writable);
}

bool fault_in(void* address, std::size_t length, bool writable) {
  static const bool can_populate = madvise(nullptr, 0, MADV_POPULATE_READ) == 0;
  const auto first = reinterpret_cast<std::uintptr_t>(address);
  if (!can_populate) return has_no_hole(first, first + length);
  const std::uintptr_t start = page_start(first);
  return madvise(reinterpret_cast<void*>(start), first + length - start,
                 writable ? MADV_POPULATE_WRITE : MADV_POPULATE_READ) == 0;
}

}  // namespace verbena::device
