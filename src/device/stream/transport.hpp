#pragma once

#include "device/stream/link/direct_access.hpp"
#include "device/stream/link/link.hpp"
#include "device/verbs/queue_pair.hpp"

namespace verbena::device {

class QpnTable;

// The bits of SendRequest::transport_state.
inline constexpr std::uint32_t kAvoidsDirectCopy = 1;
inline constexpr std::uint32_t kIsUnreadable = 2;

// The queue pair at the other end of a link.
struct Peer {
  std::uint32_t number = 0;
  Gid gid{};
  Gid own_gid{};  // As the peer knows us.
};

// A link in the service of a queue pair. It hands the link's events to the transport, under the
// queue pair's mutex, which also guards its own members.
class QpLink final : public LinkHandler, public std::enable_shared_from_this<QpLink> {
 public:
  // Both give null if the link has closed. The second also starts a link that we dialled.
  static std::shared_ptr<QpLink> on(QueuePair& owner, std::shared_ptr<Link> link, const Peer& peer);
  static std::shared_ptr<QpLink> start(QueuePair& owner, const std::shared_ptr<Link>& link,
                                       const Peer& peer);

  QpLink(std::shared_ptr<QueuePair> owner, std::shared_ptr<Link> its_link, const Peer& its_peer);

  // Ends the peer's direct access and, unless the connection manager owns it, the link.
  void release();
  // Lets a program that polls the queue pair's completion queues read this link.
  void offer_for_polling() const;
  // A peer's WRITE, READ or atomic gives the program no cause to poll.
  void note_request(bool is_one_sided);
  // Unless the program answers each, and then polls for that answer's completion. That comes only
  // with the peer's next request, if the peer does the same.
  void set_in_dialogue(bool is_in_dialogue) {
    if (is_in_dialogue_.load(std::memory_order_relaxed) == is_in_dialogue) return;
    is_in_dialogue_ = is_in_dialogue;
    if (!is_in_dialogue) link->review_soon();
  }
  // The peer's requests wait while we copy directly, so it must hear now and then that we live.
  void note_direct_copy(std::uint64_t bytes);

  bool on_frame(Link& from, wire::Kind kind, Bytes body) override;
  bool on_data(wire::Kind kind, Input& input) override;
  void on_idle() override;
  void on_closed(Link& closed, int error) override;
  [[nodiscard]] bool needs_wake_ups() const override;
  [[nodiscard]] bool is_passive() const override {
    return passive_credit_.load(std::memory_order_relaxed) != 0;
  }

  const std::shared_ptr<Link> link;
  const Peer peer;
  std::shared_ptr<DirectAccess> direct;  // Null on TCP, and once released.
  bool is_managed = false;
  bool is_welcome = true;  // False until the end that we dialled has answered.

 private:
  const std::shared_ptr<QueuePair> owner_;
  std::atomic<int> passive_credit_ = 0;
  std::atomic<bool> is_in_dialogue_ = false;
  std::uint64_t copied_in_silence_ = 0;
};

// A transport on links. Like the rest of it, these are called with the queue pair's mutex held.
class StreamTransport : public Transport {
 public:
  // A link from a peer that dialled our number, and one from the connection manager. Both say
  // whether they took it.
  virtual bool accept_link(const std::shared_ptr<Link>& link, const Peer& peer) = 0;
  virtual bool attach(const std::shared_ptr<Link>& link, const Peer& peer) = 0;

  // The connection manager leaves an attached link to the queue pair. False if it is not wanted.
  virtual bool adopt(const Link& /*link*/) { return false; }

  virtual bool on_frame(QpLink& qp_link, wire::Kind kind, Bytes body) = 0;
  virtual bool on_data(QpLink& /*qp_link*/, wire::Kind /*kind*/, Input& /*input*/) { return false; }
  virtual void on_idle() = 0;
  virtual void on_closed(const Link& link) = 0;
};

std::unique_ptr<Transport> make_connected_transport(QueuePair& owner, QpnTable& numbers);
std::unique_ptr<Transport> make_datagram_transport(QueuePair& owner);

// Runs `action` on the queue pair's transport, under its mutex.
auto with_stream(QueuePair& queue_pair, auto action) {
  return queue_pair.with_transport(
      [&action](Transport& its) { return action(static_cast<StreamTransport&>(its)); });
}

// Whether a link that nothing was reserved for may keep its descriptor. Explains if not.
bool has_descriptor_for(const QueuePair& owner, std::uint32_t peer);

Datagram from_wire(const wire::Datagram& header);
wire::Hello hello_to(const Peer& peer, const QueuePair& from);
inline wire::DomainId to_wire(const XrcDomainId& domain) { return {domain.device, domain.inode}; }

// Those of a wire::Request.
inline std::uint8_t wire_flags(const SendRequest& request) {
  return (request.has(IBV_SEND_SOLICITED) ? wire::Request::kSolicited : 0) |
         (request.has_immediate() ? wire::Request::kImmediate : 0) |
         (request.opcode == IBV_WR_SEND_WITH_INV ? wire::Request::kInvalidate : 0);
}

}  // namespace verbena::device
