#pragma once

#include "device/roce/transport.hpp"

namespace verbena::device::roce {

// A multicast GID is an IP group, which is joined on the interface that has the port's GID.
class MulticastGroups {
 public:
  // Attaching twice is attaching once.
  void attach(const Gid& group, const std::shared_ptr<QueuePair>& member);
  void detach(const Gid& group, const QueuePair& member);

 private:
  class Members;
  struct Group {
    std::shared_ptr<Members> members;
    std::shared_ptr<Receiver> receiver;
  };

  std::mutex mutex_;  // Comes before that of a group's members, which comes before a queue pair's.
  std::map<Gid, Group> groups_;
};

}  // namespace verbena::device::roce
