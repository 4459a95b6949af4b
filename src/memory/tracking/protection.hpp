#pragma once

#include <cstddef>
#include <functional>
#include <memory>
#include <mutex>
#include <span>
#include <thread>
#include <vector>

#include "memory/page_tables.hpp"
#include "memory/region.hpp"
#include "memory/userfault.hpp"

namespace verbena::memory {

// Write protection by userfaultfd. A write lifts a page's protection, and the page tables keep the
// record. In the asynchronous kind the kernel lifts it; in the synchronous kind a thread does.
class Protection {
 public:
  enum class Kind { kAsynchronous, kSynchronous };
  enum class Rearm { kNo, kYes };
  using Visit = std::function<void(PageRun, PageTables::State)>;

  // Protects nothing yet. The regions outlive it.
  static Expected<std::unique_ptr<Protection>> create(Kind kind, std::span<const Region> regions,
                                                      bool needs_kernel_faults);
  Protection(Kind kind, Userfault userfault, PageTables tables);
  Protection(const Protection&) = delete;
  Protection& operator=(const Protection&) = delete;
  ~Protection();

  // The pages that can be protected: those that the region shares with nothing else.
  static PageRun covered(const Region& region);

  // Visits the covered pages of `within` that are not both mapped and protected, some perhaps
  // twice. With `rearm` it protects them, except for holes in anonymous memory.
  Expected<> scan(const Region& region, PageRun within, Rearm rearm, const Visit& visit) const;
  // What madvise has announced since the last call. The kernel does that before it discards, and
  // never says when it is done. Only anonymous memory shows a discard in its page tables.
  std::vector<std::span<std::byte>> take_discards();

 private:
  Expected<> protect(std::span<std::byte> pages) const;
  Expected<> start_serving();
  void serve();
  void lift(std::uintptr_t address) const;

  const Kind kind_;
  const Userfault userfault_;
  const PageTables tables_;
  std::vector<const Region*> watched_;  // Fixed before the thread starts.

  std::mutex mutex_;
  std::vector<std::span<std::byte>> discards_;  // Guarded by `mutex_`.
  UniqueFd stop_;
  std::jthread thread_;  // Reads the userfaultfd, if it has anything to say.
};

}  // namespace verbena::memory
