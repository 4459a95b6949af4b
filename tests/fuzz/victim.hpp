#pragma once

// A program on the device, and a peer that makes up the frames of its link.

#include "device/ids.hpp"
#include "device/stream/link/wire.hpp"
#include "fuzz/guarded_memory.hpp"

namespace verbena::fuzz {

namespace wire = device::wire;

// The peer's end of a link.
class RawLink {
 public:
  virtual ~RawLink() = default;
  virtual void send(View bytes) = 0;
  // Hangs up, waits until the device has too, and returns all that the peer could see.
  virtual Bytes finish() = 0;

  void send_frame(wire::Kind kind, View body = {}, View more = {});
  void send_connect();
};

int dial_loopback(std::uint16_t port);
// It owns the socket.
std::unique_ptr<RawLink> raw_tcp_link(int socket);

inline constexpr std::uint32_t kPeerNumber = 77;
wire::ConnParams peer_params(ibv_qp_type type);

// It grants one area for everything and one for reading, receives into a third, and sends from a
// fourth. The peer also knows two keys that cover the guards but are not for it.
class Victim {
 public:
  explicit Victim(ibv_pd* domain, ibv_srq* shared_queue = nullptr);
  Victim(const Victim&) = delete;
  Victim& operator=(const Victim&) = delete;
  ~Victim();

  // One frame of the peer's, or one call of the program's.
  void step(Choices& choices, RawLink& link, ibv_qp* qp);
  // Ends the link. True if the peer has written where it may.
  bool judge(RawLink& link, ibv_qp* qp);

  // Steps that write to the granted area, and use the other common operations.
  static Bytes honest_steps();
  // Each is `start` and then a step that just misses what its key allows.
  static std::vector<Bytes> trespasses(const Bytes& start);

 private:
  enum Area : std::size_t { kGranted, kReadOnly, kInbox, kOutbox };

  std::shared_ptr<ibv_mr> share(ibv_pd* domain, std::span<std::byte> bytes, int rights);
  ibv_sge end_of(Area area, std::uint32_t length);
  void send_request(Choices& choices, RawLink& link);
  void post_request(Choices& choices, ibv_qp* qp);

  ibv_srq* shared_queue_;
  std::uint32_t shared_queue_number_ = 0;  // For XRC.
  GuardedMemory memory_;
  std::shared_ptr<ibv_pd> other_domain_;
  std::vector<std::uint32_t> keys_;
  std::shared_ptr<ibv_mr> granted_, read_only_, local_, foreign_;
};

}  // namespace verbena::fuzz
