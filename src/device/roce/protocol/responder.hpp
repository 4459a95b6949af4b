#pragma once

// The answering half of a connected queue pair. It does no I/O.
//
// It carries out the packet that has the PSN that it expects, and no other. A later one shows that
// some were lost, and draws one NAK. An earlier one is a duplicate, and is answered again without
// being done again. UC answers nothing, and gives up a message of which a packet is missing.

#include <deque>

#include "device/roce/protocol/congestion.hpp"
#include "device/roce/protocol/wire.hpp"

namespace verbena::device::roce {

class Responder {
 public:
  struct Settings {
    Service service;
    std::uint32_t mtu;
    std::uint32_t read_depth;  // READs and atomics that it remembers.
    std::uint8_t rnr_timer;
  };

  enum class Verdict { kDone, kNoReceive, kInvalidRequest, kAccessError, kOperationError };

  // The queue pair's memory and receives, and the wire. `first` is a message's first packet.
  class Owner {
   public:
    virtual ~Owner() = default;
    // Checks the message's rights and rkey.
    virtual Verdict admit(const Packet& first) = 0;
    // Holds on to a receive until a message has used it up.
    virtual Verdict find_receive(std::uint64_t bytes) = 0;
    virtual Verdict place(const Packet& first, std::uint64_t offset, Bytes bytes) = 0;
    virtual Verdict finish(const Packet& last, std::uint64_t length) = 0;
    virtual Verdict apply(const Packet& atomic, std::uint64_t& original) = 0;

    virtual void send(const Packet& packet) = 0;
    // Sends consecutive packets with the READ's bytes from `offset` on, or gives false.
    virtual bool send(std::span<const Packet> packets, const Packet& read,
                      std::uint64_t offset) = 0;
    // The NAK has been sent, and the queue pair must stop.
    virtual void fail(Verdict verdict) = 0;
  };

  static constexpr std::size_t kLongestRun = 15;  // Of the packets in one call of `send`.

  Responder(Owner& owner, const Settings& settings, std::uint32_t first_psn)
      : owner_(owner), settings_(settings), expected_(kPsnSpace + first_psn) {}
  void change(const Settings& settings) { settings_ = settings; }

  // It sends nothing, so that one ACK can cover all the packets that arrived together.
  Drop on_request(const Packet& packet);
  void on_congestion() { pacer_.halve(); }
  // This end has had to drop packets. If they were the peer's last, no gap would ever show that.
  void on_overflow();

  // Sends the answers that are due. It follows each of the other calls, and `alarm`.
  void advance(Time now);
  [[nodiscard]] Time alarm() const { return responses_.empty() ? Time::max() : pacer_.next(); }

 private:
  // A READ or an atomic.
  struct Fetch {
    Packet request;
    std::uint64_t first;
    std::uint64_t end;
    std::uint32_t msn;
    std::uint64_t original;  // An atomic's result.
  };

  struct Response {
    Fetch fetch;
    std::uint64_t start;  // A duplicate may ask for only the end of a READ.
    std::uint64_t next;
    bool is_duplicate;
  };

  // A SEND or a WRITE whose last packet is still to come.
  struct Incoming {
    Packet first;
    std::uint64_t placed = 0;
  };

  struct Nak {
    Verdict verdict;  // kDone stands for a sequence error.
    std::uint64_t psn;
  };

  [[nodiscard]] bool is_reliable() const { return settings_.service != Service::kUc; }
  [[nodiscard]] Drop why_invalid(const Packet& packet) const;
  Drop on_unreliable(const Packet& packet);
  Drop on_duplicate(const Packet& packet, std::uint64_t psn);
  Verdict take_payload(const Packet& packet);
  Verdict take_fetch(const Packet& packet);
  bool send_response(Response& response, Time now);
  void send_nak(const Nak& nak);
  [[nodiscard]] Packet answer(Operation operation, std::uint64_t psn, std::uint32_t msn) const;

  Owner& owner_;
  Settings settings_;
  std::uint64_t expected_;
  std::uint32_t msn_ = 0;
  std::optional<Incoming> incoming_;
  std::deque<Fetch> remembered_;

  // Answers leave in the order of their PSNs: the responses, and then an ACK or a NAK.
  std::deque<Response> responses_;
  // An ACK names the last packet of a SEND or WRITE. Soft-RoCE would take one that names a READ's
  // packet for its response.
  std::optional<std::uint64_t> last_placed_;
  bool owes_ack_ = false;
  std::optional<Nak> nak_;
  bool has_refused_ = false;  // The expected packet, or its absence. One NAK is enough.
  bool has_failed_ = false;
  Pacer pacer_;
};

}  // namespace verbena::device::roce
