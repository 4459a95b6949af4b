#include "memory/tracking/pins.hpp"

#include <fcntl.h>
#include <sys/mman.h>
#include <sys/socket.h>
#include <sys/stat.h>
#include <sys/syscall.h>

#include <algorithm>
#include <cinttypes>
#include <filesystem>
#include <set>
#include <sstream>
#include <thread>

#include <fmt/format.h>

#include "base/try.hpp"
#include "memory/pages.hpp"
#include "memory/proc.hpp"

namespace verbena::memory {
namespace {

constexpr std::string_view kRingName = "anon_inode:[io_uring]";
// A ring that is in use at that moment leaves its lists out.
constexpr int kLooksAtABusyRing = 100;
constexpr std::size_t kLongestMapsPrefix = 128;  // The columns before a mapping's name.

std::uint64_t number_after(const std::string& label, const std::string& text) {
  const std::size_t at = text.find(label);
  return at == std::string::npos ? 0 : std::strtoull(&text[at + label.size()], nullptr, 10);
}

struct Ring {
  std::vector<std::span<const std::byte>> buffers;
  bool has_storage_files = false;
};

// Newer kernels give a registered file's path, and older ones only its last part.
bool may_be_storage(std::string_view name) {
  return std::ranges::none_of(
      std::array{"<none>", "socket:", "pipe:", "anon_inode:", "[", "TCP", "UDP", "UNIX"},
      [&](const char* kind) { return name.starts_with(kind); });
}

std::optional<Ring> parse_ring(const std::string& fdinfo) {
  if (fdinfo.find("UserBufs:") == std::string::npos) return std::nullopt;
  Ring ring;
  std::string list;
  bool has_entries = false;
  std::istringstream lines(fdinfo);
  for (std::string line; std::getline(lines, line);) {
    const std::size_t colon = line.find(": ");
    if (line.empty() || colon == std::string::npos || std::isalpha(line.front() & 0xff) != 0) {
      list = line.substr(0, line.find(':'));
      continue;
    }
    const char* entry = &line[colon + 2];
    std::uintptr_t address = 0;
    std::size_t size = 0;
    has_entries |= list.starts_with("User");
    ring.has_storage_files |= list == "UserFiles" && may_be_storage(entry);
    if (list == "UserBufs" && std::sscanf(entry, "%" SCNxPTR "/%zu", &address, &size) == 2 &&
        size != 0) {
      ring.buffers.emplace_back(reinterpret_cast<const std::byte*>(address), size);
    }
  }
  // Older kernels give the counts of a busy ring, but no entries.
  if (!has_entries && number_after("UserBufs:", fdinfo) != 0) return std::nullopt;
  return ring;
}

class Survey {
 public:
  Expected<> look_at(int fd) {
    // Other threads open and close these meanwhile. That is harmless, but ThreadSanitizer would
    // report it in the application if this used fstat or the C library's getsockopt.
    struct statx status{};
    constexpr unsigned kWanted = STATX_TYPE | STATX_SIZE | STATX_INO;
    if (statx(fd, "", AT_EMPTY_PATH | AT_STATX_DONT_SYNC, kWanted, &status) != 0) return {};
    switch (status.stx_mode & S_IFMT) {
      case S_IFSOCK:
        look_at_socket(fd);
        return {};
      case S_IFIFO:
      case S_IFDIR:
        return {};
      case S_IFREG:
      case S_IFBLK:
        // A file of the kernel's own, such as a ring, may pass for a regular one.
        if (const int flags = fcntl(fd, F_GETFL);
            flags >= 0 && (flags & O_DIRECT) != 0 && (flags & O_ACCMODE) != O_WRONLY) {
          signs_.push_back({fmt::format("descriptor {} is open with O_DIRECT", fd)});
        }
        if (status.stx_size != 0) return {};
        [[fallthrough]];
      default:
        return look_at_name(fd, status.stx_ino);
    }
  }

  // A ring stays in use after its descriptor has been registered and closed. For a process with
  // CAP_IPC_LOCK, its buffers may be missing from VmPin too.
  void look_for_closed_rings(const std::string& maps) {
    for (std::size_t at = maps.find(kRingName); at != std::string::npos;
         at = maps.find(kRingName, at + 1)) {
      std::istringstream line(maps.substr(maps.rfind('\n', at) + 1, kLongestMapsPrefix));
      std::string skipped;
      ino_t inode = 0;
      line >> skipped >> skipped >> skipped >> skipped >> inode;
      if (rings_.contains(inode)) continue;
      signs_.push_back({"an io_uring has no descriptor through which to list its buffers"});
      return;
    }
  }

  std::vector<PinSign> conclude(std::uint64_t pinned) && {
    if (pinned > explained_) {
      signs_.push_back(
          {fmt::format("the process has {} KiB of pinned memory (VmPin)", pinned >> 10)});
    }
    return std::move(signs_);
  }

 private:
  void look_at_socket(int fd) {
    int family = 0;
    socklen_t size = sizeof family;
    if (syscall(SYS_getsockopt, fd, SOL_SOCKET, SO_DOMAIN, &family, &size) == 0 &&
        family == AF_XDP) {
      signs_.push_back({fmt::format("descriptor {} is an AF_XDP socket", fd)});
    }
  }

  Expected<> look_at_name(int fd, ino_t inode) {
    std::error_code closed;
    const std::string name =
        std::filesystem::read_symlink(fmt::format("/proc/self/fd/{}", fd), closed).string();
    if (name == kRingName) {
      rings_.insert(inode);
      return look_at_ring(fd);
    }
    // VFIO counts its pins as locked memory, not as pinned.
    if (name.starts_with("/dev/vfio/")) {
      signs_.push_back({fmt::format("descriptor {} gives a device access through VFIO", fd)});
    }
    return {};
  }

  Expected<> look_at_ring(int fd) {
    std::optional<Ring> ring;
    for (int look = 0; !ring && look < kLooksAtABusyRing; ++look) {
      if (look != 0) std::this_thread::sleep_for(std::chrono::microseconds(50));
      const std::string fdinfo = VERBENA_TRY(read_proc(fmt::format("/proc/self/fdinfo/{}", fd)));
      if (fdinfo.empty()) return {};  // It has been closed.
      ring = parse_ring(fdinfo);
    }
    if (!ring) {
      signs_.push_back(
          {fmt::format("the io_uring at descriptor {} does not list its buffers", fd)});
      return {};
    }
    if (ring->has_storage_files) {
      signs_.push_back({fmt::format(
          "the io_uring at descriptor {} has registered files, which may use O_DIRECT", fd)});
    }
    for (const std::span<const std::byte> buffer : ring->buffers) {
      const PageRun bytes =
          PageRun{reinterpret_cast<std::uintptr_t>(buffer.data()), buffer.size()}.widened(
              page_size());
      // The kernel counts the whole of a huge page. That is left unexplained, since allowing for it
      // would let a few small buffers hide any other pin.
      explained_ += bytes.count;
      // After mremap, the ring still gives the old address.
      if (msync(reinterpret_cast<void*>(bytes.first), bytes.count, MS_ASYNC) == 0) {
        signs_.push_back(
            {fmt::format("the io_uring at descriptor {} has registered buffers", fd), buffer});
      } else {
        signs_.push_back(
            {fmt::format("the io_uring at descriptor {} has a buffer that moved", fd)});
      }
    }
    return {};
  }

  std::vector<PinSign> signs_;
  std::set<ino_t> rings_;
  std::uint64_t explained_ = 0;  // What the buffers found so far add to VmPin.
};

}  // namespace

Expected<std::vector<PinSign>> find_pin_signs(const std::function<std::uint64_t()>& own_pins) {
  // Another migration may be registering memory meanwhile.
  const std::uint64_t own_before = own_pins();
  const std::string status = VERBENA_TRY(read_proc("/proc/thread-self/status"));
  const std::uint64_t own = std::max(own_before, own_pins());
  const std::uint64_t pinned = number_after("\nVmPin:", status) << 10;

  // Trying each number is several times as fast as listing /proc/self/fd.
  Survey survey;
  const auto table_size = static_cast<int>(number_after("\nFDSize:", status));
  for (int fd = 0; fd < table_size; ++fd) VERBENA_TRY(survey.look_at(fd));
  survey.look_for_closed_rings(VERBENA_TRY(read_proc("/proc/thread-self/maps")));
  return std::move(survey).conclude(pinned - std::min(pinned, own));
}

}  // namespace verbena::memory
