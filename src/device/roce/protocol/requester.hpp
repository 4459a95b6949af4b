#pragma once

// The sending half of a connected queue pair. It does no I/O.
//
// Every packet of a SEND or WRITE takes one PSN. A READ request takes one for each packet of its
// response. The responder carries packets out strictly in order, so any answer acknowledges all the
// packets before it, and after a loss the requester sends everything again from there (go-back-N).
//
//            acknowledged_       next_           highest_
//   ... done |  in flight        | to send again | never sent ...

#include <deque>

#include "device/roce/protocol/congestion.hpp"
#include "device/roce/protocol/wire.hpp"
#include "device/verbs/hooks.hpp"

namespace verbena::device::roce {

class Requester {
 public:
  struct Settings {
    Service service;
    std::uint32_t mtu;
    std::uint32_t read_depth;  // READs and atomics that may be unanswered.
    std::optional<Duration> timeout;
    std::uint8_t retry_count;
    std::uint8_t rnr_retry_count;  // 7 is no limit.
  };

  // The send queue and the wire. An index counts from the oldest request that has not completed.
  class Owner {
   public:
    virtual ~Owner() = default;
    // Whether that request exists and may begin. Only the oldest can be completed unsent.
    virtual SendGate admit(std::uint32_t index) = 0;
    virtual const SendRequest& request(std::uint32_t index) = 0;
    // These two give false if the request's memory is not there.
    virtual bool send(const Packet& packet, const SendRequest& request, std::uint64_t offset) = 0;
    virtual bool place(const SendRequest& request, std::uint64_t offset, Bytes bytes) = 0;
    // Ends the oldest request. Any status but success ends them all.
    virtual void complete(ibv_wc_status status) = 0;
    virtual void on_retransmission(std::uint32_t psn, const char* cause) = 0;
    virtual void on_rnr_wait(bool is_first, Duration waited, Duration timer) = 0;
  };

  Requester(Owner& owner, const Settings& settings, std::uint32_t first_psn);
  void change(const Settings& settings) { settings_ = settings; }

  // Acts on the timers, and sends what it may. It follows each of the other calls, and `alarm`.
  void advance(Time now, std::uint32_t largest_window);
  [[nodiscard]] Time alarm() const;

  Drop on_response(const Packet& packet, Time now);
  void on_congestion();
  // This end has had to drop packets, which may have been responses.
  void on_overflow(Time now);

  [[nodiscard]] bool is_sending() const { return !begun_.empty(); }
  void fail(ibv_wc_status status);
  // The queue pair has flushed its requests.
  void forget();

 private:
  // A request that has got its PSNs.
  struct Begun {
    std::uint64_t first;
    std::uint64_t end;
    // A long READ is asked for in parts of so many packets, so that its response fits the window.
    // A request that is sent again must lie within its original, so this never changes.
    std::uint32_t part;
  };

  [[nodiscard]] bool is_reliable() const { return settings_.service != Service::kUc; }
  bool begin_next();
  bool send_next(Time now);
  bool has_room_for(const SendRequest& request, std::uint32_t packets, Time now);
  [[nodiscard]] Packet packet_of(const SendRequest& request, std::uint32_t packets) const;

  bool acknowledge_before(std::uint64_t psn, Time now);
  void acknowledge(std::uint64_t end, Time now);
  Drop on_fetched(const Packet& packet, Time now);
  Drop on_nak(const Packet& packet, std::uint64_t psn, Time now);
  void on_receiver_not_ready(std::uint8_t timer, Time now);
  void on_loss(const char* cause, Time now);
  void on_timers(Time now);
  void start_timers(Time now);
  void retry(const char* cause);
  void go_back(const char* cause);

  Owner& owner_;
  Settings settings_;

  std::deque<Begun> begun_;
  std::uint32_t sending_ = 0;  // The one that has `next_`.
  std::uint32_t fetches_ = 0;  // The READs and atomics among them.
  std::uint64_t acknowledged_;
  std::uint64_t next_;
  std::uint64_t highest_;
  std::deque<std::uint64_t> unanswered_;  // The end of each READ part and atomic in flight.
  std::uint32_t unasked_ = 0;             // Packets since the last that will be answered.

  CongestionWindow window_;
  std::uint64_t halved_until_ = 0;  // One window's congestion halves it only once.
  Pacer pacer_;

  // These are about the oldest packet, and start again when it is acknowledged.
  std::uint8_t retries_ = 0;
  std::uint32_t rnr_retries_ = 0;
  Time first_rnr_;
  bool has_gone_back_ = false;

  std::optional<Time> resume_at_;  // After an RNR NAK, or for the pacer.
  std::optional<Time> timeout_at_;

  // A lost packet that no other follows draws no NAK, and the time-out is often a second. So while
  // the path is known to lose packets, the requester also probes sooner, and uses up no retry.
  Time lossy_until_;
  Time probe_at_ = Time::max();
  Duration probe_delay_{};
  Duration round_trip_{};
  std::optional<std::pair<std::uint64_t, Time>> timed_packet_;
};

}  // namespace verbena::device::roce
