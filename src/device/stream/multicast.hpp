#pragma once

// Multicast within one host. Each group is a UDP group on the loopback interface, so the kernel
// keeps the list of member processes.

#include <map>
#include <memory>
#include <mutex>

#include "device/os/descriptors.hpp"
#include "device/stream/link/wire.hpp"

namespace verbena::device {

class QueuePair;

class MulticastSender {
 public:
  // As on a fabric, it may be lost.
  void send(const wire::Datagram& header, Pieces payload);

 private:
  PrivateFd socket_;
};

class MulticastGroups {
 public:
  // Attaching twice is attaching once.
  void attach(const Gid& group, const std::shared_ptr<QueuePair>& member);
  void detach(const Gid& group, const QueuePair& member);

 private:
  class Group;
  std::mutex mutex_;  // Comes before a group's, which comes before a queue pair's.
  std::map<Gid, std::shared_ptr<Group>> groups_;
};

}  // namespace verbena::device
