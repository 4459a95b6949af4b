#pragma once

#include <unordered_map>

#include "device/os/random.hpp"
#include "device/roce/udp/port.hpp"
#include "device/verbs/queue_pair.hpp"

namespace verbena::device::roce {

// The numbers of this process's queue pairs and XRC receive queues: its slot, and 16 bits more.
class NumberTable {
 public:
  // One of the two.
  struct Member {
    std::weak_ptr<QueuePair> queue_pair;
    std::weak_ptr<SharedReceiveQueue> xrc_queue;
    std::shared_ptr<Slot> slot;
  };

  std::uint32_t add(const Member& member) {
    const std::scoped_lock lock(mutex_);
    require(members_.size() <= UINT16_MAX, ENOMEM, "the process has no queue pair number left");
    const auto number = [&] { return std::uint32_t{member.slot->number()} << 16 | next_; };
    do {
      ++next_;
    } while (!members_.try_emplace(number(), member).second);
    return number();
  }

  void release(std::uint32_t number) {
    decltype(members_)::node_type released;  // Outlives the lock.
    const std::scoped_lock lock(mutex_);
    released = members_.extract(number);
  }

  std::shared_ptr<QueuePair> find_queue_pair(std::uint32_t number) {
    return find(number, &Member::queue_pair);
  }
  std::shared_ptr<SharedReceiveQueue> find_xrc_queue(std::uint32_t number) {
    return find(number, &Member::xrc_queue);
  }

 private:
  template <class T>
  std::shared_ptr<T> find(std::uint32_t number, std::weak_ptr<T> Member::* kind) {
    const std::scoped_lock lock(mutex_);
    const auto found = members_.find(number);
    return found != members_.end() ? (found->second.*kind).lock() : nullptr;
  }

  InlineMutex mutex_;  // Guards the rest, and comes after a queue pair's.
  std::unordered_map<std::uint32_t, Member> members_;
  // It goes round from a random start, so that a late packet seldom finds its number in use again.
  std::uint16_t next_ = random_value<std::uint16_t>();
};

}  // namespace verbena::device::roce
