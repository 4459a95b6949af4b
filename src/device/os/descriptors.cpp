#include "device/os/descriptors.hpp"

#include <fcntl.h>
#include <sys/eventfd.h>
#include <unistd.h>

#include <map>
#include <set>
#include <utility>

#include "device/os/errors.hpp"

namespace verbena::device {
namespace {

int mark_as_ours(int fd) {
  return fcntl(fd, F_SETSIG, kOwnershipMark) == 0 ? kOwnershipMark : fcntl(fd, F_GETSIG);
}

// Keeps the number, which the program knows, and its blocking mode. Closing first makes room.
void renew_counter(int fd) {
  const int mode = (fcntl(fd, F_GETFL) & O_NONBLOCK) != 0 ? EFD_NONBLOCK : 0;
  close(fd);
  const int fresh = eventfd(0, EFD_CLOEXEC | EFD_SEMAPHORE | mode);
  if (fresh != fd) {
    dup3(fresh, fd, O_CLOEXEC);
    close(fresh);
  }
  mark_as_ours(fd);
}

// Guarded by ForkLock::kDescriptors.
class DescriptorTable {
 public:
  static DescriptorTable& instance() {
    static DescriptorTable& table = *[] {
      static auto* const made = new DescriptorTable;
      call_in_child([] { made->separate_child(); });
      return made;
    }();
    return table;
  }

  std::uint64_t add(int fd, PrivateFd::InChild in_child = PrivateFd::InChild::kClose) {
    spares_.erase(fd);  // The program has closed it.
    entries_[fd] = {++last_serial_, mark_as_ours(fd), in_child};
    return last_serial_;
  }

  [[nodiscard]] bool knows(int fd, std::uint64_t serial) const {
    const auto entry = entries_.find(fd);
    return entry != entries_.end() && entry->second.serial == serial;
  }

  [[nodiscard]] bool is_ours(int fd) const { return fcntl(fd, F_GETSIG) == entries_.at(fd).mark; }

  void remove(int fd) {
    if (is_ours(fd)) close(fd);
    entries_.erase(fd);
  }

  void reserve(std::size_t count) { reserved_ += count; }

  void release(std::size_t count) {
    reserved_ -= count;
    while (spares_.size() > reserved_) remove(spares_.extract(std::prev(spares_.end())).value());
  }

  // The lowest goes first, since the program may have lowered its limit below the others.
  bool close_spare(std::size_t most_missing) {
    if (spares_.empty() || reserved_ - spares_.size() >= most_missing) return false;
    remove(spares_.extract(spares_.begin()).value());
    return true;
  }

  // Returns the error that stopped it, and leaves errno alone.
  int refill() {
    const int errno_before = errno;
    while (spares_.size() < reserved_) {
      const int fd = eventfd(0, EFD_CLOEXEC);
      if (fd < 0) return std::exchange(errno, errno_before);
      add(fd);
      spares_.insert(fd);
    }
    return 0;
  }

 private:
  struct Entry {
    std::uint64_t serial;
    int mark;
    PrivateFd::InChild in_child;
  };

  void separate_child() {
    spares_.clear();
    reserved_ = 0;
    std::erase_if(entries_, [this](const auto& entry) {
      if (!is_ours(entry.first)) return true;
      const bool closes = entry.second.in_child == PrivateFd::InChild::kClose;
      if (closes) close(entry.first);
      return closes;
    });
    for (const auto& entry : entries_) renew_counter(entry.first);
  }

  std::map<int, Entry> entries_;
  std::uint64_t last_serial_ = 0;
  std::set<int> spares_;      // The reserve.
  std::size_t reserved_ = 0;  // The size that it should have.
};

auto with_descriptors(auto action) {
  DescriptorTable& table = DescriptorTable::instance();
  const std::scoped_lock lock(fork_lock(ForkLock::kDescriptors));
  return action(table);
}

}  // namespace

PrivateFd::PrivateFd(const std::function<int()>& open, InChild in_child) {
  with_descriptors([&](DescriptorTable& table) {
    table.refill();
    fd_ = open();
    if (fd_ >= 0) serial_ = table.add(fd_, in_child);
  });
}

PrivateFd PrivateFd::using_reserve(const std::function<int()>& open, std::size_t most_missing) {
  PrivateFd made;
  with_descriptors([&](DescriptorTable& table) {
    table.refill();
    made.fd_ = open();
    if (!made && is_descriptor_shortage(errno) && table.close_spare(most_missing)) {
      made.fd_ = open();
    }
    if (made) made.serial_ = table.add(made.fd_);
    table.refill();
  });
  return made;
}

PrivateFd& PrivateFd::operator=(PrivateFd&& other) noexcept {
  reset();
  fd_ = std::exchange(other.fd_, -1);
  serial_ = other.serial_;
  return *this;
}

bool PrivateFd::is_still_ours() const {
  return with_descriptors([this](const DescriptorTable& table) {
    return table.knows(fd_, serial_) && table.is_ours(fd_);
  });
}

void PrivateFd::reset() {
  const int fd = std::exchange(fd_, -1);
  if (fd < 0) return;
  const int error = errno;
  with_descriptors([&](DescriptorTable& table) {
    if (table.knows(fd, serial_)) table.remove(fd);
    table.refill();
  });
  errno = error;
}

DescriptorReservation::DescriptorReservation(std::size_t count) : count_(count) {
  with_descriptors([count](DescriptorTable& table) {
    table.reserve(count);
    if (const int error = table.refill(); error != 0) {
      table.release(count);
      refuse(error, "cannot set descriptors aside for the links to come");
    }
  });
}

DescriptorReservation DescriptorReservation::replacing_one() {
  DescriptorReservation made;
  made.count_ = 1;
  with_descriptors([](DescriptorTable& table) {
    table.reserve(1);
    table.refill();
  });
  return made;
}

DescriptorReservation& DescriptorReservation::operator=(DescriptorReservation&& other) noexcept {
  reset();
  count_ = std::exchange(other.count_, 0);
  origin_ = other.origin_;
  return *this;
}

void DescriptorReservation::reset() {
  const std::size_t count = std::exchange(count_, 0);
  if (count == 0 || origin_.is_inherited()) return;
  with_descriptors([count](DescriptorTable& table) { table.release(count); });
}

int reserve_shortage() {
  return with_descriptors([](DescriptorTable& table) { return table.refill(); });
}

}  // namespace verbena::device
