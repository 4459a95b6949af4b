#pragma once

#include <map>
#include <memory>

#include "device/stream/responder.hpp"

namespace verbena::device {

// Passes an XRC receive queue pair's requests on to the process that has their receive queue, and
// the answers back. The requester addresses one queue at a time, so the answers stay in order.
// Neither way buffers much: the link that is being read pauses while the other is full.
class XrcRelay {
 public:
  XrcRelay(QueuePair& owner, const Responder& responder) : owner_(owner), responder_(responder) {}

  // False if no process of the domain can have that queue.
  bool forward_request(const std::shared_ptr<Link>& from, const wire::Request& request, Bytes body);
  void forward_payload(wire::Kind kind, Bytes bytes);

  [[nodiscard]] bool owns(const Link& link) const;
  bool forward_response(const Link& from, wire::Kind kind, Bytes bytes);
  void on_idle();
  // True if requests were left unanswered.
  bool on_closed(const Link& link);
  bool release_links();

 private:
  static void pass(Link& from, Link& to, wire::Kind kind, Bytes bytes);

  QueuePair& owner_;
  const Responder& responder_;
  std::map<std::uint32_t, std::shared_ptr<QpLink>> siblings_;  // By receive queue.
  std::shared_ptr<Link> requester_;
  std::shared_ptr<Link> sibling_;  // The one in use.
  std::uint32_t unanswered_ = 0;
};

}  // namespace verbena::device
