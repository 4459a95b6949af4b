#pragma once

#include <cstddef>
#include <cstdint>
#include <functional>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "verbena/options.hpp"

namespace verbena {

// A range of an open file, which the engine reads or writes in place of a mapping.
struct FileRange {
  int fd = -1;
  std::uint64_t offset = 0;
  std::uint64_t size = 0;
};

// Memory that moves. It stays mapped, and its descriptor open, until `send` returns.
struct SourceRegion {
  std::string name;
  // Anonymous, shared, memfd or hugetlb memory of any length. Empty for a file at rest.
  std::span<std::byte> memory;
  // With `memory`: the file behind it, if the caller has one, so that its holes can be found.
  // Without: the bytes to move, which must not change.
  FileRange file;
};

// How the engine learns which pages the running workload has written.
//
// Write protection sees only CPU writes through the region's own mapping. Writes by another
// process or mapping, or by pwrite, need `Source::collect_dirty` or `SendOptions::verify`.
enum class Tracking {
  kAuto,          // The first of the three below that this kernel and this Source allow.
  kAsynchronous,  // userfaultfd write protection, read with PAGEMAP_SCAN.
  kSynchronous,   // userfaultfd write protection, served by a thread.
  kBitmap,        // `Source::collect_dirty` alone.
  kNone,          // The memory does not change.
};

// The workload as the sending end sees it. Hooks are called on the thread that called `send`, and
// any may be left empty.
struct Source {
  std::vector<SourceRegion> regions;

  // Returns once nothing writes to the regions any more. If it fails, it leaves the workload
  // running.
  std::function<Result<>()> pause;
  // Called while paused. Its bytes reach `Destination::load_state` unread.
  std::function<Result<std::vector<std::byte>>()> save_state;
  // Undoes `pause`, when the migration fails or the link breaks before the handover is committed.
  // Once the link is back, the workload is paused again.
  std::function<void()> resume;
  // Lets the workload run at only this share of its speed. The share is halved after each round
  // that does not gain, down to 1/1024, and is 1 again when `send` returns.
  std::function<void(double share)> throttle;

  Tracking tracking = Tracking::kAuto;
  // Sets a bit in the cleared `bitmap` for each page of the region written since the last call, in
  // the layout of KVM's dirty log: page N is bit N % 64 of word N / 64. Under write protection its
  // pages are added to those that the kernel saw.
  std::function<Result<>(std::size_t region, std::span<std::uint64_t> bitmap)> collect_dirty;
  // Without privilege, synchronous protection makes a system call that writes into a region, such
  // as read(), fail with EFAULT. Set this if the workload makes no such call.
  bool writes_only_in_user_mode = false;
  // Write protection misses what direct I/O, io_uring's registered buffers and devices write
  // through pinned pages. So where the process shows signs of those, the pages at risk are verified
  // as with `SendOptions::verify`. Set this to keep the pause short instead, if `collect_dirty`
  // reports every such write to the regions, or there are none.
  bool reports_pinned_writes = false;
};

// Moves the workload to the receiver at `address`: "rdma:HOST:PORT", "HOST:PORT" or
// "[IPv6]:PORT". Blocks until the outcome is known; failures are in the report. Several threads may
// each send other memory at once.
//
// After Status::kInDoubt the workload is still paused and whole. Ask the destination's operator,
// then either resume it or release its memory.
[[nodiscard]] Report send(const Source& source, std::string_view address,
                          const SendOptions& options = {});

}  // namespace verbena
