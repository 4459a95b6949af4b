#pragma once

#include <cstddef>
#include <functional>
#include <span>

#include "base/unique_fd.hpp"
#include "errors/failure.hpp"
#include "memory/kernel.hpp"

namespace verbena::memory {

// This process's page tables, seen through /proc/self/pagemap. Spans are whole pages.
class PageTables {
 public:
  enum class Method {
    kScan,     // PAGEMAP_SCAN, or kEntries where the kernel lacks it.
    kEntries,  // Reads eight bytes for each page.
  };
  // Every state but the usual one, which is mapped and write-protected.
  enum class State {
    kAbsent,    // No entry at all, or a guard.
    kZeroPage,  // The kernel's shared page of zeros, which reading a hole maps. Only from kScan.
    kWritable,  // Mapped or in swap, and not protected.
    kUnmapped,  // Protected, but in swap or with no page.
  };
  // In anonymous memory.
  static bool is_hole(State state) { return state == State::kAbsent || state == State::kZeroPage; }

  static Expected<PageTables> open(Method method);
  [[nodiscard]] bool can_scan() const { return can_scan_; }

  // Visits, in order, the stretches that are in one of those states.
  Expected<> classify(std::span<std::byte> pages,
                      const std::function<void(std::span<std::byte>, State)>& visit) const;
  // Protects what is kWritable, and visits it. Needs `can_scan` and asynchronous protection.
  Expected<> protect_writable(std::span<std::byte> pages,
                              const std::function<void(std::span<std::byte>)>& visit) const;
  // Whether MADV_GUARD_INSTALL has made it a guard. Kernels say so from Linux 6.15.
  [[nodiscard]] bool is_guard(const std::byte* page) const;

 private:
  PageTables() = default;
  Expected<> scan(std::span<std::byte> pages, pm_scan_arg request,
                  const std::function<void(std::span<std::byte>, std::uint64_t)>& visit) const;
  Expected<> read_entries(std::span<std::byte> pages,
                          const std::function<void(std::span<std::byte>, State)>& visit) const;

  UniqueFd pagemap_;
  bool can_scan_ = false;
  std::uint64_t guard_category_ = 0;  // If the scan knows it.
};

}  // namespace verbena::memory
