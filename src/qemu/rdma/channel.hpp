#pragma once

#include <deque>
#include <memory>

#include "qemu/rdma/control.hpp"
#include "rdma/connection.hpp"
#include "rdma/reader.hpp"

namespace verbena::qemu {

// It is ErrorCode::kRefused, so that kPeerFailed can stand for a QEMU that has left, which never
// says why.
tl::unexpected<Error> violation(std::string_view what);

// One connection to a QEMU: control messages and WRITEs. QEMU allows no RNR retry, so receives are
// always posted. No call blocks, and one thread uses it.
class Channel {
 public:
  // Creates the connection's queues and posts its receives. The caller then connects or accepts.
  static Expected<std::unique_ptr<Channel>> create(std::unique_ptr<rdma::Connection> connection,
                                                   std::shared_ptr<rdma::ProtectionDomain> domain);
  Channel(std::unique_ptr<rdma::Connection> connection, rdma::Buffer buffers);

  [[nodiscard]] rdma::Connection& connection() const { return *connection_; }

  // Work requests end in order; these count them.
  [[nodiscard]] std::uint64_t posted() const { return posted_; }
  [[nodiscard]] std::uint64_t completed() const { return completed_; }
  [[nodiscard]] bool has_room() const { return posted_ - completed_ < connection_->send_depth(); }
  // There is one buffer to send from.
  [[nodiscard]] bool can_send() const { return has_room() && completed_ >= last_send_; }

  void send(Type type, View payload = {}, std::uint32_t repeat = 1);
  // A SEND of no bytes. It completes only if the peer has a receive posted, and else ends the
  // queue pair.
  void probe();
  void write(View bytes, std::uint32_t lkey, rdma::RemoteAddress target);

  // Whether a READY has come since the last `spend_ready`.
  [[nodiscard]] bool is_peer_ready() const { return is_peer_ready_; }
  void spend_ready() { is_peer_ready_ = false; }
  [[nodiscard]] bool has_message() const { return !inbox_.empty(); }
  Message take_message();

  void poll();
  // Polls so that whatever happens next turns the connection's `completion_fd` readable.
  void poll_and_arm();
  // The first failure. Messages that arrived before it can still be taken.
  [[nodiscard]] const Expected<>& health() const { return health_; }
  [[nodiscard]] bool has_reported_error() const { return has_reported_error_; }
  // In messages of both directions, headers included.
  [[nodiscard]] std::uint64_t bytes_carried() const { return bytes_carried_; }

 private:
  [[nodiscard]] std::span<std::byte> buffer(std::uint64_t slot) const;
  void note(const Expected<>& outcome);
  void post(ibv_send_wr request, View bytes, std::uint32_t lkey);
  Expected<> post_receive(std::uint64_t slot);
  Expected<> take(const ibv_wc& completion);
  Expected<> take_completions(rdma::Queue queue);

  std::shared_ptr<rdma::ProtectionDomain> domain_;  // Outlives the registration of `buffers_`.
  rdma::Buffer buffers_;                            // For receives, and the last for sending.
  std::unique_ptr<rdma::Connection> connection_;
  Expected<> health_;
  std::deque<Message> inbox_;
  bool is_peer_ready_ = false;
  bool has_reported_error_ = false;
  std::uint64_t posted_ = 0;
  std::uint64_t completed_ = 0;
  std::uint64_t last_send_ = 0;
  std::uint64_t bytes_carried_ = 0;
};

}  // namespace verbena::qemu
