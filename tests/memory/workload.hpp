#pragma once

// Memory of every kind, and a workload that does to it everything that a tracker must notice.

#include <fcntl.h>
#include <sys/mman.h>
#include <sys/stat.h>

#include <algorithm>
#include <atomic>
#include <cstring>
#include <fstream>
#include <random>
#include <string>
#include <tuple>

#include <gtest/gtest.h>

#include "base/kernel_features.hpp"
#include "base/unique_fd.hpp"
#include "memory/pages.hpp"
#include "verbena/source.hpp"

namespace verbena::test {

constexpr std::size_t kMiB = 1 << 20;
inline const std::size_t kPage = memory::page_size();

enum class Kind { kAnonymous, kShared, kMemfd, kHugetlb, kSharedHugetlb };

class Memory {
 public:
  explicit Memory(std::size_t size, Kind kind = Kind::kAnonymous) : kind_(kind) {
    int flags = kind == Kind::kAnonymous || kind == Kind::kHugetlb ? MAP_PRIVATE : MAP_SHARED;
    if (kind == Kind::kMemfd) {
      file_.reset(memfd_create("test", MFD_CLOEXEC));
      EXPECT_EQ(ftruncate(file_.get(), static_cast<off_t>(size)), 0);
    } else {
      flags |= MAP_ANONYMOUS | (is_huge() ? MAP_HUGETLB : MAP_NORESERVE);
    }
    void* start = mmap(nullptr, size, PROT_READ | PROT_WRITE, flags, file_.get(), 0);
    if (start != MAP_FAILED) bytes_ = {static_cast<std::byte*>(start), size};
  }
  Memory(const Memory&) = delete;
  Memory& operator=(const Memory&) = delete;
  ~Memory() { munmap(bytes_.data(), bytes_.size()); }

  // Empty if the kernel has no such memory.
  [[nodiscard]] std::span<std::byte> bytes() const { return bytes_; }
  [[nodiscard]] int fd() const { return file_.get(); }
  [[nodiscard]] bool is_huge() const { return kind_ >= Kind::kHugetlb; }
  [[nodiscard]] std::size_t granule() const { return is_huge() ? 2 * kMiB : kPage; }

  void discard(std::size_t offset, std::size_t size) const {
    const bool is_private = kind_ == Kind::kAnonymous || kind_ == Kind::kHugetlb;
    EXPECT_EQ(madvise(&bytes_[offset], size, is_private ? MADV_DONTNEED : MADV_REMOVE), 0);
  }

 private:
  Kind kind_;
  UniqueFd file_;
  std::span<std::byte> bytes_;
};

inline std::uint64_t allocated_bytes(int fd) {
  struct stat status{};
  EXPECT_EQ(fstat(fd, &status), 0);
  return static_cast<std::uint64_t>(status.st_blocks) * 512;
}

struct Areas {
  int count = 0;
  std::uint64_t resident_kib = 0;
  std::uint64_t huge_kib = 0;
};

// The mappings that overlap `bytes`.
inline Areas areas_in(std::span<const std::byte> bytes) {
  std::ifstream smaps("/proc/self/smaps");
  Areas areas;
  bool is_ours = false;
  for (std::string line; std::getline(smaps, line);) {
    void* start = nullptr;
    void* end = nullptr;
    if (std::sscanf(line.c_str(), "%p-%p", &start, &end) == 2) {
      is_ours = start < bytes.data() + bytes.size() && bytes.data() < end;
      areas.count += is_ours ? 1 : 0;
    }
    if (is_ours && line.starts_with("Rss:")) areas.resident_kib += std::stoull(line.substr(4));
    if (is_ours && line.starts_with("AnonHugePages:"))
      areas.huge_kib += std::stoull(line.substr(14));
  }
  return areas;
}

// Really reads it: assigning to std::ignore would only bind a reference.
inline std::byte touch(const std::byte* address) {
  return *static_cast<const volatile std::byte*>(address);
}

// No page is all zeros, and no two are alike.
inline void fill(std::span<std::byte> bytes, std::uint64_t seed = 1) {
  std::memset(bytes.data(), static_cast<int>(seed % 255 + 1), bytes.size());
  for (std::size_t at = 0; at + sizeof seed <= bytes.size(); at += 512) {
    const std::uint64_t stamp = seed << 40 | at;
    std::memcpy(&bytes[at], &stamp, sizeof stamp);
  }
}

inline testing::AssertionResult same(std::span<const std::byte> a, std::span<const std::byte> b) {
  if (a.size() != b.size()) return testing::AssertionFailure() << "the sizes differ";
  if (a.empty() || std::memcmp(a.data(), b.data(), a.size()) == 0)
    return testing::AssertionSuccess();
  return testing::AssertionFailure()
         << "they differ at byte " << std::ranges::mismatch(a, b).in1 - a.begin();
}

// Works on a region that begins `head` bytes into the memory and ends `tail` bytes short of it.
// It keeps a log of its changes, for the bitmap tracker.
class Workload {
 public:
  Workload(const Memory& memory, std::size_t head, std::size_t tail)
      : memory_(memory),
        head_(head),
        region_(memory.bytes().subspan(head, memory.bytes().size() - head - tail)),
        log_((region_.size() / kPage + 64) / 64) {
    fill(region_.first(region_.size() / 2));  // The other half is a hole.
  }

  [[nodiscard]] std::span<std::byte> region() const { return region_; }

  void step() {
    const std::size_t at = random_() % region_.size();
    const std::size_t size = std::min(region_.size() - at, 1 + random_() % (3 * kPage));
    switch (random_() % 6) {
      case 0:
        std::memset(&region_[at], 0, size);
        return note(at, size);
      case 1:
        return discard_around(at);
      case 2:
        discard_around(at);
        region_[at] = std::byte{0x5a};
        return note(at, 1);
      case 3:  // Reading brings the page back, with no write to show for it.
        discard_around(at);
        touch(&region_[at]);
        return;
      default:
        fill(region_.subspan(at, size), random_() % 1000);
        return note(at, size);
    }
  }

  [[nodiscard]] Source as_source(Tracking tracking) {
    Source source{
        .regions = {{"workload", region_}}, .tracking = tracking, .writes_only_in_user_mode = true};
    if (tracking == Tracking::kBitmap) {
      source.collect_dirty = [this](std::size_t, std::span<std::uint64_t> bitmap) {
        for (std::size_t i = 0; i < bitmap.size(); ++i) bitmap[i] = log_.at(i).exchange(0);
        return Result<>();
      };
    }
    return source;
  }

 private:
  void discard_around(std::size_t at) {
    const std::size_t granule = memory_.granule();
    const std::size_t start = (head_ + at) / granule * granule;
    if (memory_.is_huge() && random_() % 16 != 0) return;  // Or little else would be left.
    memory_.discard(start, granule);
    const std::size_t first = std::max(start, head_) - head_;
    note(first, std::min(region_.size(), start + granule - head_) - first);
  }

  void note(std::size_t at, std::size_t size) {
    for (std::size_t page = at / kPage; page <= (at + size - 1) / kPage; ++page) {
      log_[page / 64] |= std::uint64_t{1} << page % 64;
    }
  }

  const Memory& memory_;
  std::size_t head_;
  std::span<std::byte> region_;
  std::vector<std::atomic<std::uint64_t>> log_;
  std::mt19937_64 random_{1};
};

// Runs a test for each tracker, each kind of memory, and a region that is aligned or is not.
class EveryTracker : public testing::TestWithParam<std::tuple<Tracking, Kind, bool>> {
 public:
  static auto cases() {
    return testing::Combine(
        testing::Values(Tracking::kAsynchronous, Tracking::kSynchronous, Tracking::kBitmap),
        testing::Values(Kind::kAnonymous, Kind::kShared, Kind::kMemfd, Kind::kHugetlb,
                        Kind::kSharedHugetlb),
        testing::Bool());
  }

  static std::string name(const testing::TestParamInfo<ParamType>& info) {
    const std::array trackers{"", "Asynchronous", "Synchronous", "Bitmap"};
    const std::array kinds{"Anonymous", "Shared", "Memfd", "Hugetlb", "SharedHugetlb"};
    const auto [way, kind, is_aligned] = info.param;
    return std::string(trackers.at(static_cast<int>(way))) + kinds.at(static_cast<int>(kind)) +
           (is_aligned ? "" : "Unaligned");
  }

 protected:
  void SetUp() override {
    if (tracking == Tracking::kAsynchronous && !kernel::has_asynchronous_protection()) {
      GTEST_SKIP() << "the kernel lacks asynchronous write protection";
    }
    if (tracking == Tracking::kSynchronous && !kernel::has_write_protection()) {
      GTEST_SKIP() << "the kernel lacks userfaultfd write protection";
    }
    if (memory.bytes().empty()) GTEST_SKIP() << "the kernel has no free hugetlb pages";
    const bool is_aligned = std::get<bool>(GetParam());
    workload.emplace(memory, is_aligned ? 0 : kPage + 100, is_aligned ? 0 : 777);
  }

  const Tracking tracking = std::get<Tracking>(GetParam());
  const Memory memory{8 * kMiB, std::get<Kind>(GetParam())};
  std::optional<Workload> workload;
};

}  // namespace verbena::test
