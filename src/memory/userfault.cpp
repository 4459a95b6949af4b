#include "memory/userfault.hpp"

#include <fcntl.h>
#include <linux/userfaultfd.h>
#include <sys/syscall.h>

#include <bit>

#include "base/system_error.hpp"
#include "memory/kernel.hpp"
#include "memory/pages.hpp"

namespace verbena::memory {
namespace {

constexpr int kFlags = O_CLOEXEC | O_NONBLOCK;

UniqueFd by_system_call(int flags) {
  return UniqueFd(static_cast<int>(syscall(SYS_userfaultfd, flags)));
}

// An administrator can grant kernel faults to a user through this file's permissions.
UniqueFd by_device_file() {
  const UniqueFd device(::open("/dev/userfaultfd", O_RDWR | O_CLOEXEC));
  return UniqueFd(device ? ioctl(device.get(), USERFAULTFD_IOC_NEW, kFlags) : -1);
}

uffdio_range range_of(std::span<std::byte> pages) {
  return {.start = reinterpret_cast<std::uintptr_t>(pages.data()), .len = pages.size()};
}

std::uintptr_t address_of(std::span<const std::byte> bytes) {
  return reinterpret_cast<std::uintptr_t>(bytes.data());
}

// The kernel writes a count, or a negative error, into the request.
template <class Request, class Count>
Userfault::Filled fill(int fd, unsigned long call, Request request, Count Request::* count) {
  const int error = ioctl(fd, call, &request) == 0 ? 0 : errno;
  return {static_cast<std::size_t>(std::max<Count>(request.*count, 0)), error};
}

}  // namespace

Expected<Userfault> Userfault::open(std::uint64_t features) {
  Userfault result;
  result.fd_ = by_system_call(kFlags);
  if (!result.fd_ && errno == EPERM) {
    result.fd_ = by_system_call(kFlags | UFFD_USER_MODE_ONLY);
    // Only a lack of privilege is made up for; a policy that forbids the call is respected.
    UniqueFd granted = result.fd_ ? by_device_file() : UniqueFd();
    result.sees_kernel_faults_ = static_cast<bool>(granted);
    if (granted || is_shortage(errno)) result.fd_ = std::move(granted);
  }
  if (!result.fd_ && is_shortage(errno)) {
    return fail(ErrorCode::kSystem, "cannot create a userfaultfd: " + error_text());
  }
  if (!result.fd_) {
    return fail(ErrorCode::kUnsupported, "userfaultfd is not available (" + error_text() + ")");
  }
  uffdio_api handshake{.api = UFFD_API, .features = features};
  if (ioctl(result.fd(), UFFDIO_API, &handshake) != 0) {
    return fail(ErrorCode::kUnsupported, "this kernel's userfaultfd is too old");
  }
  result.available_features_ = handshake.features;
  return result;
}

Expected<> Userfault::watch(std::span<std::byte> pages, std::uint64_t modes) const {
  uffdio_register request{.range = range_of(pages), .mode = modes};
  if (ioctl(fd(), UFFDIO_REGISTER, &request) == 0) return {};
  if (is_shortage(errno)) return fail(ErrorCode::kSystem, "cannot be watched: " + error_text());
  return fail(ErrorCode::kUnsupported,
              errno == EBUSY ? "another userfaultfd watches the memory"
                             : "userfaultfd cannot watch this mapping (" + error_text() + ")");
}

void Userfault::unwatch(std::span<std::byte> pages) const {
  uffdio_range range = range_of(pages);
  ioctl(fd(), UFFDIO_UNREGISTER, &range);
}

int Userfault::protect(std::span<std::byte> pages) const {
  return set_protection(pages, UFFDIO_WRITEPROTECT_MODE_WP);
}

int Userfault::unprotect(std::span<std::byte> pages) const { return set_protection(pages, 0); }

void Userfault::wake(std::span<std::byte> pages) const {
  uffdio_range range = range_of(pages);
  ioctl(fd(), UFFDIO_WAKE, &range);
}

Userfault::Filled Userfault::copy(std::span<std::byte> pages,
                                  std::span<const std::byte> from) const {
  return fill(fd(), UFFDIO_COPY, uffdio_copy{address_of(pages), address_of(from), pages.size()},
              &uffdio_copy::copy);
}

Userfault::Filled Userfault::move(std::span<std::byte> pages, std::span<std::byte> from) const {
  return fill(fd(), UFFDIO_MOVE, uffdio_move{address_of(pages), address_of(from), pages.size()},
              &uffdio_move::move);
}

Userfault::Filled Userfault::zero(std::span<std::byte> pages) const {
  return fill(fd(), UFFDIO_ZEROPAGE, uffdio_zeropage{range_of(pages)}, &uffdio_zeropage::zeropage);
}

// The kernel looks for that before it looks at the arguments.
bool Userfault::is_discard_pending() const { return zero({}).error == EAGAIN; }

int Userfault::set_protection(std::span<std::byte> pages, std::uint64_t mode) const {
  uffdio_writeprotect request{.range = range_of(pages), .mode = mode};
  if (ioctl(fd(), UFFDIO_WRITEPROTECT, &request) == 0) return 0;
  if (errno != ENOENT || pages.size() <= page_size()) return errno;

  // Before Linux 6.4, one call cannot cross from one mapping into the next. Splitting at the
  // roundest address never cuts a huge page unless the range is only that page.
  const std::uintptr_t first = address_of(pages), last = first + pages.size() - 1;
  const std::size_t half = (last & ~(std::bit_floor(first ^ last) - 1)) - first;
  const int error = set_protection(pages.first(half), mode);
  return error != 0 ? error : set_protection(pages.subspan(half), mode);
}

}  // namespace verbena::memory
