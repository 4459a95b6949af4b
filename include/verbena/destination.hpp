#pragma once

#include <cstddef>
#include <cstdint>
#include <functional>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "verbena/options.hpp"
#include "verbena/qemu.hpp"
#include "verbena/source.hpp"

namespace verbena {

// A region as the sender describes it. The name is the peer's text.
struct RegionInfo {
  std::string name;
  std::uint64_t size = 0;
};

// Where a region lands: in `memory` or, if that is empty, in `file`. Its size is the region's.
struct DestinationRegion {
  std::span<std::byte> memory;
  FileRange file;
  // Says that it holds only zeros, so that zero pages need not be written.
  bool zeroed = false;
};

// The workload as the receiving end sees it. Hooks are called on the thread that called `receive`;
// any may be left empty, but without `place` only a QEMU is let in.
struct Destination {
  // Supplies a place for each region, in order, or refuses with an error that the sender is shown.
  std::function<Result<std::vector<DestinationRegion>>(std::span<const RegionInfo>)> place;
  // Called once all memory is in place or, in postcopy, is fetched when touched. The workload must
  // not run yet: the source may still resume, and this is then called again with a later state.
  std::function<Result<>(std::span<const std::byte> state)> load_state;
  // Called once the source has given the workload up. It now runs here.
  std::function<void()> resume;

  // Without privilege, a system call or KVM that touches a missing page fails with EFAULT. Set this
  // to allow postcopy all the same, if only the workload's own instructions touch the regions.
  bool touches_only_in_user_mode = false;
  // A sender whose regions, or guest, have more bytes than this is refused before `place`.
  std::uint64_t max_size = std::uint64_t{16} << 40;
  // The state is gathered in memory. A sender that sends more bytes than this is refused.
  std::uint64_t max_state_size = std::uint64_t{4} << 30;

  // With this, and without a key, a QEMU may be the sender. Its guest goes to the file, and no hook
  // above is called.
  std::optional<QemuFile> qemu;
};

// A listening address. Any thread may use it, but it takes one migration at a time, and refuses
// another with kInvalidArgument.
class Receiver {
 public:
  // Port 0 takes a free port. Fails with kInvalidArgument for a malformed address, or one beyond
  // loopback with neither a key nor `insecure`; with kUnreachable if it is in use or not this
  // host's; and with kUnsupported if the device is missing.
  static Result<Receiver> listen(std::string_view address, Options options = {});

  Receiver(Receiver&&) noexcept;
  Receiver& operator=(Receiver&&) noexcept;
  ~Receiver();

  // "HOST:PORT", as `send` takes it.
  [[nodiscard]] std::string address() const;

  // Waits for a sender, turning strangers away, and takes one migration. Unless the status is
  // kCompleted or kIncomplete, the workload never ran here, and the regions hold nothing of use.
  // It may be called again for the next migration.
  [[nodiscard]] Report receive(const Destination& destination);

 private:
  friend class Migration;
  class Listener;
  explicit Receiver(std::shared_ptr<Listener> listener);
  std::shared_ptr<Listener> listener_;
};

}  // namespace verbena
