#pragma once

#include <memory>

#include "device/stream/link/direct_access.hpp"
#include "device/stream/link/link.hpp"

namespace verbena::device {

class QueuePair;

// The queue pair at the other end of a link.
struct Peer {
  std::uint32_t number = 0;
  wire::Gid gid{};
  wire::Gid own_gid{};  // As the peer knows us.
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
  // The peer's requests wait while we copy directly, so it must hear now and then that we live.
  void note_direct_copy(std::uint64_t bytes);

  bool on_frame(Link& from, wire::Kind kind, Bytes body) override;
  bool on_data(wire::Kind kind, Input& input) override;
  void on_idle() override;
  void on_closed(Link& closed, int error) override;
  [[nodiscard]] bool needs_wake_ups() const override;

  const std::shared_ptr<Link> link;
  const Peer peer;
  std::shared_ptr<DirectAccess> direct;  // Null on TCP, and once released.
  bool is_managed = false;
  bool is_welcome = true;  // False until the end that we dialled has answered.

 private:
  const std::shared_ptr<QueuePair> owner_;
  std::atomic<int> passive_credit_ = 0;
  std::uint64_t copied_in_silence_ = 0;
};

// How one type of queue pair moves messages. Called with the queue pair's mutex held.
class Transport {
 public:
  virtual ~Transport() = default;

  // Sends what can be sent.
  virtual void advance() = 0;
  virtual void on_timer() = 0;
  // Reserves descriptors for the links that the queue pair will need in this state, or refuses.
  virtual void prepare_for(const ibv_qp_attr& next) = 0;
  virtual void on_modified() {}
  // The queue pair has stopped, in ERR or RESET, and is about to empty its queues.
  virtual void halt() = 0;
  virtual void release_links() = 0;
  // For faults.
  virtual void cut_links() {}
  virtual void on_silence_changed() {}
  // Whether requests that were begun are still under way.
  [[nodiscard]] virtual bool is_sending() const { return false; }

  // A link from a peer that dialled our number, and one from the connection manager. Both say
  // whether they took it.
  virtual bool accept_link(const std::shared_ptr<Link>& link, const Peer& peer) = 0;
  virtual bool attach(const std::shared_ptr<Link>& link, const Peer& peer) = 0;

  virtual bool on_frame(QpLink& qp_link, wire::Kind kind, Bytes body) = 0;
  virtual bool on_data(QpLink& /*qp_link*/, wire::Kind /*kind*/, Input& /*input*/) { return false; }
  virtual void on_datagram(const wire::Datagram& /*header*/, Bytes /*payload*/) {}
  virtual void on_idle() = 0;
  virtual void on_closed(const Link& link) = 0;
};

// Whether a link that nothing was reserved for may keep its descriptor. Explains if not.
bool has_descriptor_for(const QueuePair& owner, std::uint32_t peer);

std::unique_ptr<Transport> make_connected_transport(QueuePair& owner);
std::unique_ptr<Transport> make_datagram_transport(QueuePair& owner);

}  // namespace verbena::device
