#include "memory/tracking/protection.hpp"

#include <linux/userfaultfd.h>
#include <poll.h>
#include <sys/eventfd.h>

#include <array>
#include <chrono>

#include "base/thread.hpp"
#include "base/try.hpp"

namespace verbena::memory {
namespace {

using std::chrono::steady_clock;
using State = PageTables::State;

constexpr std::chrono::seconds kLongestRetry(10);

std::uintptr_t address_of(const std::byte* byte) { return reinterpret_cast<std::uintptr_t>(byte); }

bool is_anonymous(const Region& region) {
  return region.is_file() || region.mapping.backing == Backing::kAnonymous;
}

}  // namespace

Expected<std::unique_ptr<Protection>> Protection::create(Kind kind, std::span<const Region> regions,
                                                         bool needs_kernel_faults) {
  const bool is_asynchronous = kind == Kind::kAsynchronous;
  const bool needs_events = !std::ranges::all_of(regions, is_anonymous);
  std::uint64_t features = is_asynchronous ? UFFD_FEATURE_WP_ASYNC | UFFD_FEATURE_WP_UNPOPULATED
                                           : UFFD_FEATURE_PAGEFAULT_FLAG_WP;
  if (needs_events) features |= UFFD_FEATURE_WP_HUGETLBFS_SHMEM | UFFD_FEATURE_EVENT_REMOVE;
  Userfault userfault = VERBENA_TRY(Userfault::open(features));
  if (!is_asynchronous && needs_kernel_faults && !userfault.sees_kernel_faults()) {
    return fail(ErrorCode::kUnsupported,
                "without privilege, synchronous protection needs writes_only_in_user_mode");
  }
  PageTables tables = VERBENA_TRY(
      PageTables::open(is_asynchronous ? PageTables::Method::kScan : PageTables::Method::kEntries));
  if (is_asynchronous && !tables.can_scan()) {
    return fail(ErrorCode::kUnsupported, "this kernel lacks PAGEMAP_SCAN");
  }

  auto protection = std::make_unique<Protection>(kind, std::move(userfault), std::move(tables));
  for (const Region& region : regions) {
    if (covered(region).empty()) continue;
    VERBENA_TRY(
        protection->userfault_.watch(region.bytes_of(covered(region)), UFFDIO_REGISTER_MODE_WP));
    protection->watched_.push_back(&region);
    // Before Linux 6.0, an earlier watch leaves its marks behind on pages that are writable again.
    if (!is_asynchronous)
      std::ignore = protection->userfault_.unprotect(region.bytes_of(covered(region)));
  }
  if (!is_asynchronous || needs_events) VERBENA_TRY(protection->start_serving());
  return protection;
}

Protection::Protection(Kind kind, Userfault userfault, PageTables tables)
    : kind_(kind), userfault_(std::move(userfault)), tables_(std::move(tables)) {}

// Closing the descriptor is not enough, because a child of fork may hold a copy.
Protection::~Protection() {
  for (const Region* region : watched_) {
    const std::span<std::byte> pages = region->bytes_of(covered(*region));
    userfault_.unwatch(pages);
    userfault_.wake(pages);
  }
  if (thread_.joinable()) {
    eventfd_write(stop_.get(), 1);
    thread_.join();
  }
}

PageRun Protection::covered(const Region& region) {
  if (region.is_file()) return {};
  const std::uintptr_t granule = region.mapping.granule;
  const std::uintptr_t start = address_of(region.memory.data());
  const std::uintptr_t first = (start + granule - 1) / granule * granule;
  const std::uintptr_t end = (start + region.memory.size()) / granule * granule;
  return first < end ? region.grid.pages_touching({first - start, end - first}) : PageRun{};
}

Expected<> Protection::scan(const Region& region, PageRun within, Rearm rearm,
                            const Visit& visit) const {
  within = within.within(covered(region));
  if (within.empty()) return {};
  const auto report = [&](std::span<std::byte> pages, State state) {
    const auto offset = static_cast<std::uint64_t>(pages.data() - region.memory.data());
    visit(region.grid.pages_touching({offset, pages.size()}), state);
  };

  Expected<> outcome;
  bool needs_second_pass = false;
  VERBENA_TRY(
      tables_.classify(region.bytes_of(within), [&](std::span<std::byte> pages, State state) {
        report(pages, state);
        if (rearm == Rearm::kNo || state == State::kUnmapped || !outcome) return;
        if (state == State::kWritable && kind_ == Kind::kAsynchronous) {
          needs_second_pass = true;  // One pass costs far less than a call for each run.
        } else if (state == State::kWritable || !is_anonymous(region)) {
          outcome = protect(pages);
        }
      }));
  if (!outcome || !needs_second_pass) return outcome;
  return tables_.protect_writable(region.bytes_of(within), [&](std::span<std::byte> pages) {
    report(pages, State::kWritable);
  });
}

Expected<> Protection::protect(std::span<std::byte> pages) const {
  const steady_clock::time_point deadline = steady_clock::now() + kLongestRetry;
  int error = 0;
  while ((error = userfault_.protect(pages)) == EAGAIN && steady_clock::now() < deadline) {
    std::this_thread::yield();
  }
  if (error == 0) return {};
  return fail(ErrorCode::kSystem, "cannot be write-protected: " + error_text(error));
}

std::vector<std::span<std::byte>> Protection::take_discards() {
  if (!thread_.joinable()) return {};
  // A handler that wrote to a region now would wait for the thread, and the thread for the lock.
  const SignalsBlocked blocked;
  const std::scoped_lock lock(mutex_);
  return std::exchange(discards_, {});
}

Expected<> Protection::start_serving() {
  stop_.reset(eventfd(0, EFD_CLOEXEC));
  if (!stop_) return fail(ErrorCode::kSystem, "cannot create an eventfd: " + error_text());
  thread_ = start_thread("verbena-protect", [this] { serve(); });
  return {};
}

void Protection::serve() {
  std::array<pollfd, 2> watched{
      {{.fd = userfault_.fd(), .events = POLLIN}, {.fd = stop_.get(), .events = POLLIN}}};
  std::array<uffd_msg, 32> messages{};
  while (watched[1].revents == 0) {
    poll(watched.data(), watched.size(), -1);
    // The read lets a discarding thread go on, so the record must be there before anyone looks.
    const std::scoped_lock lock(mutex_);
    // NOLINTNEXTLINE(clang-analyzer-unix.BlockInCriticalSection): the descriptor never blocks.
    const ssize_t size = std::max<ssize_t>(0, read(userfault_.fd(), &messages, sizeof messages));
    for (const uffd_msg& message : std::span(messages).first(size / sizeof(uffd_msg))) {
      if (message.event == UFFD_EVENT_PAGEFAULT) {
        lift(message.arg.pagefault.address);
      } else if (message.event == UFFD_EVENT_REMOVE) {
        discards_.emplace_back(reinterpret_cast<std::byte*>(message.arg.remove.start),
                               reinterpret_cast<std::byte*>(message.arg.remove.end));
      }
    }
  }
}

void Protection::lift(std::uintptr_t address) const {
  for (const Region* region : watched_) {
    if (address - address_of(region->memory.data()) >= region->memory.size()) continue;
    const std::size_t granule = region->mapping.granule;
    const std::span page(reinterpret_cast<std::byte*>(address / granule * granule), granule);
    // While a discard waits to be read this fails; the writer then faults again.
    if (userfault_.unprotect(page) != 0) userfault_.wake(page);
    return;
  }
}

}  // namespace verbena::memory
