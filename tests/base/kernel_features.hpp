#pragma once

// What this kernel allows, found without the product: if that lost a feature, tests must fail and
// not skip.

#include <fcntl.h>
#include <linux/userfaultfd.h>
#include <poll.h>
#include <sys/ioctl.h>
#include <sys/mman.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <cstdint>
#include <fstream>
#include <future>
#include <optional>
#include <span>
#include <string>

namespace verbena::test::kernel {

// Nothing, if even one for faults in user mode is forbidden.
inline std::optional<std::uint64_t> userfaultfd_features() {
  constexpr int kUserModeOnly = 1;
  const int fd = static_cast<int>(syscall(SYS_userfaultfd, O_CLOEXEC | kUserModeOnly));
  uffdio_api handshake{.api = UFFD_API};
  const bool works = fd >= 0 && ioctl(fd, UFFDIO_API, &handshake) == 0;
  if (fd >= 0) close(fd);
  return works ? std::optional<std::uint64_t>(handshake.features) : std::nullopt;
}

inline bool has_feature_bit(int bit) {
  return (userfaultfd_features().value_or(0) >> bit & 1) != 0;
}

inline bool has_userfaultfd() { return userfaultfd_features().has_value(); }
inline bool has_write_protection() { return has_feature_bit(0); }
inline bool has_asynchronous_protection() { return has_feature_bit(15); }
inline bool has_page_moves() { return has_feature_bit(16); }

inline int open_for_kernel_faults() {
  constexpr int kFlags = O_CLOEXEC | O_NONBLOCK;
  if (const long fd = syscall(SYS_userfaultfd, kFlags); fd >= 0) return static_cast<int>(fd);
  const int device = open("/dev/userfaultfd", O_RDWR | O_CLOEXEC);
  if (device < 0) return -1;
  const int fd = ioctl(device, USERFAULTFD_IOC_NEW, kFlags);
  close(device);
  return fd;
}

// Whether `pin` succeeds on a page whose write protection is lifted once it is asked for. Linux 6.1
// does not wait for that. Nor does any kernel for a process that may handle only user-mode faults.
inline bool waits_to_pin_protected_pages(auto pin) {
  const auto size = static_cast<std::size_t>(getpagesize());
  void* page = mmap(nullptr, size, PROT_READ | PROT_WRITE,
                    MAP_PRIVATE | MAP_ANONYMOUS | MAP_POPULATE, -1, 0);
  const int fd = open_for_kernel_faults();
  uffdio_api handshake{.api = UFFD_API};
  uffdio_register watch{{reinterpret_cast<std::uintptr_t>(page), size}, UFFDIO_REGISTER_MODE_WP};
  uffdio_writeprotect protection{watch.range, UFFDIO_WRITEPROTECT_MODE_WP};
  bool is_pinned = false;
  if (ioctl(fd, UFFDIO_API, &handshake) == 0 && ioctl(fd, UFFDIO_REGISTER, &watch) == 0 &&
      ioctl(fd, UFFDIO_WRITEPROTECT, &protection) == 0) {
    auto pinned =
        std::async(std::launch::async, pin, std::span(static_cast<std::byte*>(page), size));
    protection.mode = 0;
    while (pinned.wait_for(std::chrono::milliseconds(1)) != std::future_status::ready) {
      if (pollfd fault{fd, POLLIN}; poll(&fault, 1, 0) == 1) {
        ioctl(fd, UFFDIO_WRITEPROTECT, &protection);
      }
    }
    is_pinned = pinned.get();
  }
  if (fd >= 0) close(fd);
  munmap(page, size);
  return is_pinned;
}

constexpr int kInstallGuard = 102;  // For madvise, from Linux 6.13.
constexpr int kRemoveGuard = 103;

// In /proc/self/pagemap, from Linux 6.15.
inline bool shows_guard_pages() {
  void* page = mmap(nullptr, 1, PROT_READ, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  const int pagemap = open("/proc/self/pagemap", O_RDONLY | O_CLOEXEC);
  const auto position =
      static_cast<off_t>(reinterpret_cast<std::uintptr_t>(page) / getpagesize() * 8);
  std::uint64_t entry = 0;
  const bool is_shown = madvise(page, 1, kInstallGuard) == 0 &&
                        pread(pagemap, &entry, 8, position) == 8 && (entry >> 58 & 1) != 0;
  close(pagemap);
  munmap(page, 1);
  return is_shown;
}

inline bool has_transparent_huge_pages() {
  std::string modes;
  std::getline(std::ifstream("/sys/kernel/mm/transparent_hugepage/enabled"), modes);
  return !modes.empty() && modes.find("[never]") == std::string::npos;
}

}  // namespace verbena::test::kernel
