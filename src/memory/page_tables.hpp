#pragma once

#include <cstddef>
#include <functional>
#include <span>

#include "base/unique_fd.hpp"
#include "memory/kernel.hpp"
#include "verbena/error.hpp"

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
    kAbsent,    // No entry at all.
    kWritable,  // Mapped or in swap, and not protected.
    kUnmapped,  // Protected, but in swap or with no page.
  };

  static Result<PageTables> open(Method method);
  [[nodiscard]] bool can_scan() const { return can_scan_; }

  // Visits, in order, the stretches that are in one of the three states.
  Result<> classify(std::span<std::byte> pages,
                    const std::function<void(std::span<std::byte>, State)>& visit) const;
  // Protects what is kWritable, and visits it. Needs `can_scan` and asynchronous protection.
  Result<> protect_writable(std::span<std::byte> pages,
                            const std::function<void(std::span<std::byte>)>& visit) const;

 private:
  PageTables() = default;
  Result<> scan(std::span<std::byte> pages, kernel::ScanRequest request,
                const std::function<void(std::span<std::byte>, std::uint64_t)>& visit) const;
  Result<> read_entries(std::span<std::byte> pages,
                        const std::function<void(std::span<std::byte>, State)>& visit) const;

  UniqueFd pagemap_;
  bool can_scan_ = false;
};

}  // namespace verbena::memory
