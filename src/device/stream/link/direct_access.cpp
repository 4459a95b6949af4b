#include "device/stream/link/direct_access.hpp"

#include <fcntl.h>
#include <poll.h>
#include <sys/mman.h>
#include <sys/syscall.h>
#include <sys/uio.h>

#include <map>
#include <string>

#include "device/os/sockets.hpp"
#include "device/os/threads.hpp"
#include "device/verbs/device.hpp"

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
      peer_pid_(Device::instance().settings().allows_direct_copy
                    ? peer_of_user(socket_.get(), geteuid()).value_or(0)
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
  own_writes_ = &area.writes[own_end];
  peer_writes_ = &area.writes[1 - own_end];
  if (Device::instance().settings().allows_direct_copy) {
    own_writes_->system_call = SYS_process_vm_writev;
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
  // Having found its keys, we know that /proc shows us its threads, under the ids that it uses.
  can_cancel_writes_ = is_usable_ && peer_writes_->system_call == SYS_process_vm_writev;
}

void DirectAccess::expose(Access access) {
  if (!can_cancel_writes_) access.rights &= ~std::uint32_t{IBV_ACCESS_REMOTE_WRITE};
  const Access before = unpack(own_->exposure.exchange(pack(access)));
  if ((before.rights & ~access.rights & IBV_ACCESS_REMOTE_WRITE) != 0) cancel_writes({});
}

bool DirectAccess::add(Batch& batch, SgeList sges, std::uint32_t rights, std::uint64_t offset,
                       std::uint64_t size) const {
  if (!is_usable_) return false;
  if (batch.count_ == 0) batch.exposure_ = peer_->exposure;
  Access access = unpack(batch.exposure_);
  if ((rights & ~access.rights) != 0) return false;
  access.rights = rights;

  const std::size_t before = batch.count_;
  const bool granted =
      for_each_part(sges, offset, size, [&](const ibv_sge& sge, auto skipped, auto taken) {
        const auto found = peer_keys_->as<SharedGrantTable>()->find(sge.lkey);
        if (!found) return false;
        const auto address = found->slot->read().locate(sge.addr, sge.length, access);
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
               ? transfer_shared(direction, local, remote, batch)
               : transfer(direction, local, remote, batch, own_writes_->of_caller);
  };

  // A reader checks afterwards, so that it never holds up the owner.
  if (direction == Direction::kRead) {
    return is_still_granted(batch) && call() && is_still_granted(batch);
  }
  // The count is odd before the first check, which is in `transfer`.
  const std::uint64_t count = own_->direct_writes.load(std::memory_order_relaxed);
  own_->direct_writes.store(count + 1, std::memory_order_relaxed);
  const bool written = call();
  own_->direct_writes.store(count + 2, std::memory_order_release);
  return written;
}

bool DirectAccess::transfer(Direction direction, Pieces local, Pieces remote, const Batch& batch,
                            WriteSlot& slot) {
  ssize_t copied = 0;
  if (direction == Direction::kRead) {
    copied =
        process_vm_readv(peer_pid_, local.data(), local.size(), remote.data(), remote.size(), 0);
  } else {
    // A writer announces its call and then checks; the owner revokes and then looks for calls.
    const WriteSlot::Call announced(slot, remote);
    if (!is_still_granted(batch)) return false;
    copied = announced.write(peer_pid_, local);
  }
  if (copied < 0 && (errno == EPERM || errno == ENOSYS || errno == EACCES)) {
    is_usable_ = false;
    own_->reads_directly = 0;
  }
  return copied == static_cast<ssize_t>(size_of(local));
}

bool DirectAccess::transfer_shared(Direction direction, Pieces local, Pieces remote,
                                   const Batch& batch) {
  const pid_t caller = this_thread_id();
  const auto transfer_range = [&](std::size_t begin, std::size_t end) {
    std::array<iovec, KeyRefs::kCapacity> here;
    std::array<iovec, KeyRefs::kCapacity> there;
    return transfer(direction, slice(local, begin, end, here), slice(remote, begin, end, there),
                    batch,
                    this_thread_id() == caller ? own_writes_->of_caller : own_writes_->of_helper);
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

bool DirectAccess::is_writing() const {
  return can_cancel_writes_ &&
         (peer_writes_->of_caller.is_in_use() || peer_writes_->of_helper.is_in_use());
}

void DirectAccess::cancel_writes(const AddressRange& range) const {
  if (!can_cancel_writes_) return;
  for (WriteSlot* slot : {&peer_writes_->of_caller, &peer_writes_->of_helper}) {
    slot->cancel(range, peer_pid_, [this] { return has_peer_gone(); });
  }
}

bool DirectAccess::has_peer_gone() const {
  pollfd socket{.fd = socket_.get(), .events = POLLRDHUP};
  return poll(&socket, 1, 0) > 0;
}

}  // namespace verbena::device
