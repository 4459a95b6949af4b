#pragma once

// A requester and a responder on a lossy wire. An address is an offset into the responder's memory.

#include "device/roce/lossy_wire.hpp"
#include "device/roce/protocol/requester.hpp"
#include "device/roce/protocol/responder.hpp"

namespace verbena::device::roce::test {

struct Terms {
  Service service = Service::kRc;
  std::uint32_t mtu = 256;
  std::uint32_t first_psn = 0;
  std::uint32_t read_depth = 4;
  std::uint32_t responder_depth = read_depth;
  std::uint8_t retry_count = 7;
  std::uint8_t rnr_retry_count = 7;
  std::uint32_t largest_window = 64;
};

class SimulatedPair final : public Requester::Owner, public Responder::Owner {
 public:
  using Verdict = Responder::Verdict;
  static constexpr Duration kTimeout = 10ms;
  static constexpr std::uint8_t kRnrTimer = 14;  // 1.28 ms
  static constexpr std::uint32_t kRkey = 0x1234;

  struct Posted {
    SendRequest request;
    Data bytes;
    std::optional<ibv_wc_status> status;
  };
  struct Received {
    Data bytes;
    std::optional<std::uint32_t> immediate;
    friend bool operator==(const Received&, const Received&) = default;
  };

  explicit SimulatedPair(const Terms& its_terms = {}, unsigned seed = 1)
      : terms(its_terms),
        wire(seed),
        requester(*this,
                  {terms.service, terms.mtu, terms.read_depth, kTimeout, terms.retry_count,
                   terms.rnr_retry_count},
                  terms.first_psn),
        responder(*this, {terms.service, terms.mtu, terms.responder_depth, kRnrTimer},
                  terms.first_psn) {}

  Posted& post(ibv_wr_opcode opcode, Data bytes, std::uint64_t address = 0) {
    const SendRequest request{
        .opcode = opcode, .length = bytes.size(), .remote_address = address, .rkey = kRkey};
    return posted.emplace_back(Posted{request, std::move(bytes)});
  }

  // Until nothing is left to happen, or for so long.
  void run(Duration longest = 1h) {
    const Time end = wire.now + longest;
    do {
      responder.advance(wire.now);
      requester.advance(wire.now, terms.largest_window);
    } while (wire.now < end && wire.step(std::min(requester.alarm(), responder.alarm())));
  }

  [[nodiscard]] std::vector<std::pair<Time, Packet>> sent(bool are_requests) const {
    auto some = wire.log;
    std::erase_if(some, [=](const auto& it) { return it.second.is_request() != are_requests; });
    return some;
  }

  SendGate admit(std::uint32_t index) override {
    return {oldest_ + index < posted.size() ? SendGate::kGo : SendGate::kWait};
  }
  const SendRequest& request(std::uint32_t index) override {
    return posted.at(oldest_ + index).request;
  }
  bool send(const Packet& packet, const SendRequest& from, std::uint64_t offset) override {
    wire.send(encoded(packet, bytes_of(from).subspan(offset, packet.payload_size)),
              [this](const Packet& it) { responder.on_request(it); });
    return true;
  }
  bool place(const SendRequest& to, std::uint64_t offset, Bytes bytes) override {
    std::ranges::copy(bytes, bytes_of(to).subspan(offset, bytes.size()).begin());
    return true;
  }
  void complete(ibv_wc_status status) override {
    posted.at(oldest_++).status = status;
    while (status != IBV_WC_SUCCESS && oldest_ < posted.size()) {
      posted[oldest_++].status = IBV_WC_WR_FLUSH_ERR;
    }
  }
  void on_retransmission(std::uint32_t, const char*) override { ++retransmissions; }
  void on_rnr_wait(bool, Duration, Duration) override {}

  Verdict admit(const Packet& first) override {
    const std::uint64_t length = first.is_atomic() ? 8 : first.length;
    const bool is_inside =
        first.rkey == kRkey && length <= memory.size() && first.address <= memory.size() - length;
    return first.operation == Operation::kSend || is_inside ? Verdict::kDone
                                                            : Verdict::kAccessError;
  }
  Verdict find_receive(std::uint64_t) override {
    arriving_.clear();
    return has_receive() ? Verdict::kDone : Verdict::kNoReceive;
  }
  Verdict place(const Packet& first, std::uint64_t offset, Bytes bytes) override {
    if (first.operation == Operation::kWrite) {
      if (first.address + offset + bytes.size() > memory.size()) std::abort();
      std::ranges::copy(bytes, std::span(memory).subspan(first.address + offset).begin());
    } else {
      if (offset != arriving_.size()) std::abort();
      arriving_.insert(arriving_.end(), bytes.begin(), bytes.end());
    }
    return placing;
  }
  Verdict finish(const Packet& last, std::uint64_t) override {
    const bool has_immediate = last.extra == Extra::kImmediate;
    if (last.operation == Operation::kSend || has_immediate) {
      received.push_back({arriving_, has_immediate ? std::optional(last.immediate) : std::nullopt});
    }
    return Verdict::kDone;
  }
  Verdict apply(const Packet& atomic, std::uint64_t& original) override {
    original = word;
    if (atomic.operation == Operation::kFetchAdd) word += atomic.swap_or_add;
    if (atomic.operation == Operation::kCompareSwap && word == atomic.compare)
      word = atomic.swap_or_add;
    return Verdict::kDone;
  }
  void send(const Packet& packet) override { answer(encoded(packet)); }
  bool send(std::span<const Packet> packets, const Packet& read, std::uint64_t offset) override {
    for (const Packet& packet : packets) {
      if (read.address + offset + packet.payload_size > memory.size()) std::abort();
      answer(
          encoded(packet, std::span(memory).subspan(read.address + offset, packet.payload_size)));
      offset += packet.payload_size;
    }
    return true;
  }
  void fail(Verdict verdict) override { failure = verdict; }

  const Terms terms;
  LossyWire wire;
  Requester requester;
  Responder responder;

  std::deque<Posted> posted;
  int retransmissions = 0;
  Data memory = Data(64 << 10);
  std::uint64_t word = 0;  // What every atomic works on.
  std::vector<Received> received;
  std::function<bool()> has_receive = [] { return true; };
  Verdict placing = Verdict::kDone;
  std::optional<Verdict> failure;

 private:
  std::span<std::byte> bytes_of(const SendRequest& request) {
    const auto is_it = [&](const Posted& it) { return &it.request == &request; };
    return std::find_if(posted.begin() + static_cast<long>(oldest_), posted.end(), is_it)->bytes;
  }
  void answer(const Data& bytes) {
    wire.send(bytes, [this](const Packet& it) { requester.on_response(it, wire.now); });
  }

  std::size_t oldest_ = 0;
  Data arriving_;
};

}  // namespace verbena::device::roce::test
