#include "device/link/direct_access.hpp"

#include <fcntl.h>
#include <poll.h>
#include <sys/mman.h>
#include <sys/uio.h>

#include <map>
#include <string>

#include "device/os/patience.hpp"
#include "device/os/settings.hpp"
#include "device/os/sockets.hpp"

namespace verbena::device {
namespace {

// A process id that was the peer's this recently is not yet another's.
constexpr auto kPidTrust = std::chrono::milliseconds(1);
// Long enough that the system call itself costs little.
constexpr std::size_t kSharedPart = 256 << 10;

// Queue pair numbers have 24 bits, and domain numbers too.
std::uint64_t pack(const Access& access) {
  return std::uint64_t{access.domain} << 40 | std::uint64_t{access.queue_pair} << 16 |
         access.rights;
}

Access unpack(std::uint64_t word) {
  return {.domain = static_cast<std::uint32_t>(word >> 40),
          .rights = static_cast<std::uint32_t>(word & 0xffff),
          .queue_pair = static_cast<std::uint32_t>(word >> 16 & 0xffffff)};
}

bool read_word(pid_t pid, std::uint64_t address, std::uint64_t& word) {
  const iovec local{&word, sizeof word};
  const iovec remote{reinterpret_cast<void*>(address), sizeof word};
  return process_vm_readv(pid, &local, 1, &remote, 1, 0) == sizeof word;
}

// Maps each peer's keys once, however many links lead to it.
class PeerKeys {
 public:
  std::shared_ptr<SharedMapping> map(pid_t pid, std::uint64_t identity, int number) {
    const std::scoped_lock lock(mutex_);
    std::erase_if(mappings_, [](const auto& entry) { return entry.second.expired(); });
    std::weak_ptr<SharedMapping>& known = mappings_[{pid, identity}];
    if (auto mapping = known.lock()) return mapping;

    const std::string path = "/proc/" + std::to_string(pid) + "/fd/" + std::to_string(number);
    const PrivateFd file = PrivateFd::using_reserve(
        [&] { return open(path.c_str(), O_RDONLY | O_CLOEXEC | O_NONBLOCK | O_NOCTTY); });
    if (sealed_file_size(file.get()) != sizeof(SharedGrantTable)) return nullptr;
    auto mapping = std::make_shared<SharedMapping>(file.get(), sizeof(SharedGrantTable), PROT_READ);
    // /proc may belong to another PID namespace, where the number names another process.
    if (mapping->as<SharedGrantTable>()->owner != identity) return nullptr;
    known = mapping;
    return mapping;
  }

 private:
  std::mutex mutex_;
  std::map<std::pair<pid_t, std::uint64_t>, std::weak_ptr<SharedMapping>> mappings_;
};

}  // namespace

DirectAccess::DirectAccess(PrivateFd socket)
    : socket_(std::move(socket)),
      peer_pid_(settings::allows_direct_copy() ? peer_of_user(socket_.get(), geteuid()).value_or(0)
                                               : 0) {}

DirectAccess::~DirectAccess() { per_process<DirectWriters>().remove(this); }

bool DirectAccess::is_likely() const {
  std::uint64_t word = 0;
  return peer_pid_ != 0 && (read_word(peer_pid_, 0, word) || errno == EFAULT);
}

SharedArea& DirectAccess::map_area(int file, std::size_t size, std::size_t own_end) {
  area_ = SharedMapping(file, size, PROT_READ | PROT_WRITE);
  SharedArea& area = *area_.as<SharedArea>();
  own_ = &area.ends[own_end];
  peer_ = &area.ends[1 - own_end];
  if (settings::allows_direct_copy()) {
    own_keys_ = KeyTable::instance().mirror();
    own_->key_file = own_keys_->file.get();
    own_->identity = own_keys_->identity;
    own_->identity_address = reinterpret_cast<std::uintptr_t>(&own_keys_->identity);
  }
  return area;
}

void DirectAccess::meet_peer() {
  const std::uint64_t identity = peer_->identity;
  std::uint64_t found = 0;
  if (peer_pid_ == 0 || !read_word(peer_pid_, peer_->identity_address, found)) return;
  if (found != identity) return;
  peer_keys_ = per_process<PeerKeys>().map(peer_pid_, identity, peer_->key_file);
  is_usable_ = peer_keys_ != nullptr;
  own_->reads_directly = is_usable_;
}

void DirectAccess::expose(const Access& access) {
  const Access before = unpack(own_->exposure.exchange(pack(access)));
  if ((before.rights & ~access.rights & IBV_ACCESS_REMOTE_WRITE) != 0) wait_for_write();
}

bool DirectAccess::add(Batch& batch, Extents extents, std::uint32_t rights, std::uint64_t offset,
                       std::uint64_t size) const {
  if (!is_usable_) return false;
  if (batch.count_ == 0) batch.exposure_ = peer_->exposure;
  Access access = unpack(batch.exposure_);
  if ((rights & ~access.rights) != 0) return false;
  access.rights = rights;

  const std::size_t before = batch.count_;
  const bool granted =
      for_each_part(extents, offset, size, [&](const ibv_sge& extent, auto skipped, auto taken) {
        const auto found = peer_keys_->as<SharedGrantTable>()->find(extent.lkey);
        if (!found) return false;
        const auto address = found->slot->read().locate(extent.addr, extent.length, access);
        batch.grants_[batch.count_] = *found;
        batch.pieces_[batch.count_++] = {reinterpret_cast<void*>(address.value_or(0) + skipped),
                                         taken};
        return address.has_value();
      });
  if (!granted) batch.truncate(before);
  return granted;
}

bool DirectAccess::copy(Direction direction, Pieces local, const Batch& batch,
                        bool is_one_request) {
  if (const auto now = Clock::now(); now - peer_seen_ > kPidTrust) {
    if (has_peer_gone()) return false;
    peer_seen_ = now;
  }
  const Pieces remote(batch.pieces_.data(), batch.count_);
  const auto call = [&] {
    return is_one_request && size_of(local) >= kSharedCopy
               ? transfer_shared(direction, local, remote)
               : transfer(direction, local, remote);
  };

  // A reader checks afterwards, so that it never holds up the owner.
  if (direction == Direction::kRead) {
    return is_still_granted(batch) && call() && is_still_granted(batch);
  }
  // A writer announces itself and then checks; the owner revokes and then looks for writers.
  ++own_->direct_writes;
  const bool written = is_still_granted(batch) && call();
  ++own_->direct_writes;
  return written;
}

bool DirectAccess::transfer(Direction direction, Pieces local, Pieces remote) {
  const auto call = direction == Direction::kRead ? process_vm_readv : process_vm_writev;
  const ssize_t copied =
      call(peer_pid_, local.data(), local.size(), remote.data(), remote.size(), 0);
  if (copied < 0 && (errno == EPERM || errno == ENOSYS || errno == EACCES)) {
    is_usable_ = false;
    own_->reads_directly = 0;
  }
  return copied == static_cast<ssize_t>(size_of(local));
}

bool DirectAccess::transfer_shared(Direction direction, Pieces local, Pieces remote) {
  const auto transfer_range = [&](std::size_t begin, std::size_t end) {
    std::array<iovec, Pinned::kCapacity> here;
    std::array<iovec, Pinned::kCapacity> there;
    return transfer(direction, slice(local, begin, end, here), slice(remote, begin, end, there));
  };
  // Programs poll a flag or a footer there, which is often longer than the one byte promised.
  constexpr std::size_t kTail = 4096;
  const std::size_t last = size_of(local) - kTail;
  const auto parts = static_cast<std::uint16_t>((last + kSharedPart - 1) / kSharedPart);
  const auto transfer_parts = [&](std::size_t first, std::size_t end) {
    return transfer_range(first * kSharedPart, std::min(end * kSharedPart, last));
  };
  return per_process<Reactor>().helper().share(parts, std::cref(transfer_parts)) &&
         transfer_range(last, last + kTail);
}

bool DirectAccess::is_still_granted(const Batch& batch) const {
  return peer_->exposure == batch.exposure_ &&
         std::all_of(batch.grants_.begin(), batch.grants_.begin() + batch.count_,
                     [](const auto& grant) { return grant.still_holds(); });
}

bool DirectAccess::is_writing() const { return own_keys_ && peer_->direct_writes % 2 != 0; }

void DirectAccess::wait_for_write() const {
  const std::uint64_t write = peer_->direct_writes;
  if (!own_keys_ || write % 2 == 0) return;
  wait_until([&] { return peer_->direct_writes != write || has_peer_gone(); });
}

bool DirectAccess::has_peer_gone() const {
  pollfd socket{.fd = socket_.get(), .events = POLLRDHUP};
  return poll(&socket, 1, 0) > 0;
}

}  // namespace verbena::device
