#pragma once

#include "device/stream/responder.hpp"

namespace verbena::device {

// Carries out a connected queue pair's send queue, in order. A WRITE or READ that the direct copy
// can do is done on the spot; the rest travels as frames, and completes when it is acknowledged.
//
// An unreliable connection works alike, except that whatever goes wrong beyond this process counts
// as success.
class Requester {
 public:
  Requester(QueuePair& owner, Responder& responder)
      : owner_(owner), responder_(responder), queue_(owner.sends()) {}

  // Without one, the requester dials the peer's number when it has something to send.
  void set_qp_link(std::shared_ptr<QpLink> qp_link);
  [[nodiscard]] const std::shared_ptr<QpLink>& qp_link() const { return qp_link_; }
  // The descriptor to dial with.
  void reserve_link(DescriptorReservation descriptor) { outgoing_link_ = std::move(descriptor); }

  // Once the connection is cut, a lost link fails its requests at once.
  void set_cut(bool is_cut) { is_cut_ = is_cut; }
  [[nodiscard]] bool is_cut() const { return is_cut_; }

  void advance();
  void on_timer();
  void halt();
  void on_link_lost();
  // On another link than the requester's own.
  void on_sign_of_life() { silent_checks_ = 0; }
  // A peer that is busy sending may be slow to answer, which excuses its silence for a while.
  void on_peer_data() { is_peer_busy_ = true; }
  [[nodiscard]] bool is_sending() const { return is_before(queue_.oldest(), begun_); }

  // False if the peer has broken the protocol.
  bool on_response(wire::Kind kind, Bytes body);
  bool on_ack_across(Bytes body);
  bool on_read_data(Input& input);

 private:
  // Whether `advance` may go on to the next request.
  enum class Step { kDone, kWait };

  static bool is_before(std::uint32_t a, std::uint32_t b) {
    return static_cast<std::int32_t>(a - b) < 0;
  }
  [[nodiscard]] bool is_idle() const { return next_ == queue_.oldest(); }
  [[nodiscard]] bool is_reliable() const { return owner_.setup().type != IBV_QPT_UC; }
  [[nodiscard]] bool is_running() const;
  [[nodiscard]] bool may_begin(std::uint32_t position) const;
  [[nodiscard]] bool must_wait_for_responses(const SendRequest& request) const;
  [[nodiscard]] std::optional<Clock::duration> patience() const;

  Step step();
  bool dial();
  void on_shortage(const VerbsError& failure);
  Step copy_directly();
  Step transmit(const SendRequest& request);
  void send_references(wire::Request header, const SendRequest& request);
  Step continue_long_payload(SendRequest& request);
  void mark_begun(std::uint32_t end);
  void mark_sent();

  bool on_ack(std::uint32_t count);
  bool on_nak(const wire::Nak& nak, Bytes cause);
  void on_no_receive(const wire::Nak& nak, Clock::duration waited);
  bool on_atomic_result(std::uint64_t value);
  void fail_for_lost_peer();
  void retry_after(Clock::duration delay);
  Step complete(ibv_wc_status status);
  void rewind();
  void watch_for_silence();

  QueuePair& owner_;
  Responder& responder_;
  SendQueue& queue_;
  std::shared_ptr<QpLink> qp_link_;
  bool may_dial_ = true;  // Not after the connection manager's link has ended.
  bool is_cut_ = false;
  DescriptorReservation outgoing_link_;
  std::optional<Clock::time_point> short_since_;  // While dialling meets a shortage.

  std::uint32_t next_ = 0;                     // The first request that is not wholly sent.
  std::uint32_t begun_ = 0;                    // The first that was never begun.
  std::optional<std::uint64_t> payload_sent_;  // Of `next_`, if it is long and under way.
  std::uint64_t fetched_ = 0;                  // Of the oldest.
  std::uint32_t fetches_under_way_ = 0;
  std::size_t turn_left_ = 0;  // Bytes that `advance` may still send before it lets others in.
  bool restarts_ = false;

  std::uint32_t ack_total_ = 0;   // As in wire::AckTotal, of the requests that have completed.
  std::uint32_t acks_ahead_ = 0;  // Of completed requests, whose kAck is still to come.

  // The oldest request's refusals for one cause. Each cause has retries of its own.
  wire::NakCode nak_code_{};
  std::uint32_t refusals_ = 0;
  Clock::time_point first_refusal_;
  std::optional<Clock::time_point> retry_at_;
  bool fails_at_retry_ = false;

  std::optional<Clock::time_point> next_check_;
  std::uint64_t last_progress_ = 0;
  Clock::time_point silent_since_ = kNever;
  int silent_checks_ = 0;
  bool is_peer_busy_ = false;  // Since the last check.
  bool has_timed_out_ = false;
};

}  // namespace verbena::device
