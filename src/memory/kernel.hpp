#pragma once

// Parts of the kernel's interface that are newer than the headers we build against. The names are
// our own, so that they do not collide with newer headers.

#include <sys/ioctl.h>
#include <sys/mman.h>

#include <cstdint>

#ifndef MADV_POPULATE_WRITE
#define MADV_POPULATE_WRITE 23  // Linux 5.14.
#endif
#ifndef MADV_DONTNEED_LOCKED
#define MADV_DONTNEED_LOCKED 24  // Linux 5.18.
#endif

namespace verbena::memory::kernel {

constexpr int kUserModeOnly = 1;                         // A flag of userfaultfd(); Linux 5.11.
constexpr unsigned long kNewUserfaultfd = _IO(0xAA, 0);  // On /dev/userfaultfd; Linux 6.1.

// Features of userfaultfd.
constexpr std::uint64_t kProtectShared = 1 << 12;        // Linux 5.19.
constexpr std::uint64_t kProtectUnpopulated = 1 << 13;   // Linux 6.4.
constexpr std::uint64_t kProtectAsynchronous = 1 << 15;  // Linux 6.7.
constexpr std::uint64_t kMovePages = 1 << 16;            // Linux 6.8.

// UFFDIO_MOVE; Linux 6.8.
struct MoveRequest {
  std::uint64_t target;
  std::uint64_t source;
  std::uint64_t length;
  std::uint64_t mode;
  std::int64_t moved;
};
constexpr unsigned long kMove = _IOWR(0xAA, 5, MoveRequest);

// Bits of an entry in /proc/self/pagemap.
constexpr std::uint64_t kEntryProtected = 1ULL << 57;
constexpr std::uint64_t kEntryGuard = 1ULL << 58;  // Linux 6.15.
constexpr std::uint64_t kEntrySwapped = 1ULL << 62;
constexpr std::uint64_t kEntryPresent = 1ULL << 63;

// The PAGEMAP_SCAN request on /proc/self/pagemap; Linux 6.7.
struct ScanRange {
  std::uint64_t start;
  std::uint64_t end;
  std::uint64_t categories;
};

struct ScanRequest {
  std::uint64_t size = sizeof(ScanRequest);
  std::uint64_t flags = 0;
  std::uint64_t start = 0;
  std::uint64_t end = 0;
  std::uint64_t walk_end = 0;
  std::uint64_t ranges = 0;
  std::uint64_t range_count = 0;
  std::uint64_t max_pages = 0;
  std::uint64_t inverted = 0;
  std::uint64_t all_of = 0;
  std::uint64_t any_of = 0;
  std::uint64_t reported = 0;
};

constexpr unsigned long kScan = _IOWR('f', 16, ScanRequest);
constexpr std::uint64_t kScanProtectMatching = 1 << 0;
constexpr std::uint64_t kScanRequireAsynchronous = 1 << 1;

constexpr std::uint64_t kPageWritten = 1 << 1;
constexpr std::uint64_t kPagePresent = 1 << 3;
constexpr std::uint64_t kPageSwapped = 1 << 4;
constexpr std::uint64_t kPageZero = 1 << 5;
constexpr std::uint64_t kPageGuard = 1 << 8;  // Linux 6.15.

}  // namespace verbena::memory::kernel
