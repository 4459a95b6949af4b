#include "device/roce/protocol/responder.hpp"

#include "device/verbs/limits.hpp"

namespace verbena::device::roce {
namespace {

using Verdict = Responder::Verdict;

// A shorter response is not paced. A requester that asks for so little is holding itself back.
constexpr std::uint64_t kLongestUnpaced = 32;

bool is_fatal(Verdict verdict) { return verdict >= Verdict::kInvalidRequest; }

}  // namespace

// ---- Requests ----

Drop Responder::on_request(const Packet& packet) {
  if (!is_reliable()) return on_unreliable(packet);
  if (has_failed_) return "the queue pair has refused an earlier request";
  const std::uint64_t psn = unwrap(packet.psn, expected_);
  if (psn < expected_) return on_duplicate(packet, psn);
  if (psn > expected_) {
    if (!std::exchange(has_refused_, true)) nak_ = {Verdict::kDone, expected_};
    return "it is out of sequence: a packet before it was lost or refused";
  }

  const Drop invalid = why_invalid(packet);
  const Verdict verdict = invalid != nullptr ? Verdict::kInvalidRequest
                          : packet.fetches() ? take_fetch(packet)
                                             : take_payload(packet);
  has_refused_ = verdict != Verdict::kDone;
  has_failed_ = is_fatal(verdict);
  nak_ = has_refused_ ? std::optional(Nak{verdict, psn}) : std::nullopt;
  return invalid;
}

Drop Responder::on_unreliable(const Packet& packet) {
  if (packet.is_first() || packet.psn != wrap(expected_)) incoming_.reset();
  expected_ = kPsnSpace + packet.psn;
  if (!packet.is_first() && !incoming_)
    return "an earlier packet of its message was lost or refused";
  Drop drop = why_invalid(packet);
  if (const Verdict verdict = drop != nullptr ? Verdict::kDone : take_payload(packet);
      verdict != Verdict::kDone) {
    drop = verdict == Verdict::kNoReceive ? "no receive is posted" : "its message is refused";
  }
  if (drop != nullptr) incoming_.reset();
  return drop;
}

Drop Responder::why_invalid(const Packet& packet) const {
  if (packet.is_first() == incoming_.has_value() ||
      (incoming_ && incoming_->first.operation != packet.operation)) {
    return "its opcode cannot follow that of the packet before it";
  }
  if (packet.payload_size > settings_.mtu ||
      (!packet.is_last() && packet.payload_size != settings_.mtu)) {
    return "its length does not suit the path MTU; do both ends have the same?";
  }
  const std::uint64_t size = (incoming_ ? incoming_->placed : 0) + packet.payload_size;
  const std::uint32_t length = incoming_ ? incoming_->first.length : packet.length;
  if (std::max<std::uint64_t>(size, length) > limits::kMessage) return "its message is over 2 GiB";
  if (packet.operation == Operation::kWrite &&
      (packet.is_last() ? size != length : size >= length)) {
    return "its WRITE is not as long as the first packet said";
  }
  const auto is_new = [](const Response& response) { return !response.is_duplicate; };
  if (packet.fetches() &&
      std::cmp_greater_equal(std::ranges::count_if(responses_, is_new), settings_.read_depth)) {
    return "it is one READ or atomic more than max_dest_rd_atomic allows at once";
  }
  return nullptr;
}

Verdict Responder::take_payload(const Packet& packet) {
  const std::uint64_t offset = incoming_ ? incoming_->placed : 0;
  const std::uint64_t length = offset + packet.payload_size;
  // A WRITE shows only in its last packet that it needs a receive.
  const bool needs_receive =
      packet.operation == Operation::kSend ? packet.is_first() : packet.extra == Extra::kImmediate;

  Verdict verdict = packet.is_first() ? owner_.admit(packet) : Verdict::kDone;
  if (verdict == Verdict::kDone && needs_receive) verdict = owner_.find_receive(length);
  if (verdict == Verdict::kDone) {
    verdict = owner_.place(incoming_ ? incoming_->first : packet, offset, packet.bytes());
  }
  if (verdict == Verdict::kDone && packet.is_last()) verdict = owner_.finish(packet, length);
  if (verdict != Verdict::kDone) return verdict;

  if (packet.is_last()) {
    incoming_.reset();
    ++msn_;
  } else {
    if (!incoming_) incoming_ = {packet};
    incoming_->placed = length;
  }
  last_placed_ = expected_++;
  owes_ack_ = is_reliable() && (owes_ack_ || packet.asks_for_ack);
  return verdict;
}

Verdict Responder::take_fetch(const Packet& packet) {
  const std::uint32_t packets = packet.is_atomic() ? 1 : packets_for(packet.length, settings_.mtu);
  Fetch fetch{packet, expected_, expected_ + packets, msn_ + 1};
  Verdict verdict = owner_.admit(packet);
  if (verdict == Verdict::kDone && packet.is_atomic())
    verdict = owner_.apply(packet, fetch.original);
  if (verdict != Verdict::kDone) return verdict;

  ++msn_;
  expected_ = fetch.end;
  owes_ack_ = false;  // The response will say as much.
  responses_.push_back({fetch, fetch.first, fetch.first, false});
  remembered_.push_back(fetch);
  if (remembered_.size() > settings_.read_depth) remembered_.pop_front();
  return verdict;
}

Drop Responder::on_duplicate(const Packet& packet, std::uint64_t psn) {
  if (!packet.fetches()) {
    owes_ack_ = last_placed_ && (owes_ack_ || packet.asks_for_ack);
    return "it is a duplicate";
  }
  const auto fetch = std::ranges::find_if(remembered_, [&](const Fetch& it) {
    return it.first <= psn && psn < it.end && it.request.operation == packet.operation &&
           it.request.rkey == packet.rkey &&
           it.request.address + (psn - it.first) * settings_.mtu == packet.address;
  });
  if (fetch == remembered_.end()) return "it repeats a READ or atomic that is no longer remembered";

  const auto place = std::ranges::find_if(
      responses_, [&](const Response& it) { return it.fetch.first >= fetch->first; });
  if (place != responses_.end() && place->fetch.first == fetch->first) {
    if (psn >= place->next) return "it is a duplicate";
    place->start = place->next = psn;
  } else if (responses_.size() < 2 * limits::kReadDepth) {
    responses_.insert(place, {*fetch, psn, psn, true});
  }
  if (fetch->end - fetch->first > kLongestUnpaced) pacer_.halve();
  return nullptr;
}

void Responder::on_overflow() {
  if (!is_reliable() || nak_ || has_failed_ || !last_placed_) return;
  nak_ = {Verdict::kDone, expected_};
  has_refused_ = true;
}

// ---- Answers ----

Packet Responder::answer(Operation operation, std::uint64_t psn, std::uint32_t msn) const {
  Packet packet{{operation}, settings_.service};
  packet.psn = wrap(psn);
  packet.detail = kNoCreditCount;
  packet.msn = wrap(msn);
  return packet;
}

void Responder::advance(Time now) {
  while (!responses_.empty()) {
    Response& response = responses_.front();
    if (response.next == response.fetch.end) {
      responses_.pop_front();
    } else if (!send_response(response, now)) {
      return;
    }
  }
  if (std::exchange(owes_ack_, false) && !nak_) {
    owner_.send(answer(Operation::kAcknowledge, *last_placed_, msn_));
  }
  if (const auto nak = std::exchange(nak_, std::nullopt)) send_nak(*nak);
}

// False if it must wait.
bool Responder::send_response(Response& response, Time now) {
  const Fetch& fetch = response.fetch;
  if (fetch.request.is_atomic()) {
    Packet packet = answer(Operation::kAtomicAcknowledge, response.next++, fetch.msn);
    packet.original = fetch.original;
    owner_.send(packet);
    return true;
  }

  const auto count = static_cast<std::uint32_t>(std::min(kLongestRun, fetch.end - response.next));
  if (fetch.end - fetch.first > kLongestUnpaced && !pacer_.take(count, now)) return false;
  const std::uint64_t offset = (response.next - fetch.first) * settings_.mtu;
  std::array<Packet, kLongestRun> packets;
  for (std::uint64_t i = 0; i < count; ++i) {
    packets[i] = answer(Operation::kReadResponse, response.next + i, fetch.msn);
    packets[i].position =
        position_of(response.next + i - response.start, fetch.end - response.start);
    packets[i].payload_size = static_cast<std::uint32_t>(
        std::min<std::uint64_t>(settings_.mtu, fetch.request.length - offset - i * settings_.mtu));
  }
  if (owner_.send(std::span(packets).first(count), fetch.request, offset)) {
    response.next += count;
  } else if (response.is_duplicate) {
    // The network may have held it back while the program rightly took the memory away.
    response.next = fetch.end;
  } else {
    nak_ = {Verdict::kAccessError, response.next};
    has_failed_ = true;
    responses_.clear();
  }
  return true;
}

void Responder::send_nak(const Nak& nak) {
  const NakCode code = nak.verdict == Verdict::kInvalidRequest   ? NakCode::kInvalidRequest
                       : nak.verdict == Verdict::kAccessError    ? NakCode::kAccessError
                       : nak.verdict == Verdict::kOperationError ? NakCode::kOperationError
                                                                 : NakCode::kSequenceError;
  const bool is_rnr = nak.verdict == Verdict::kNoReceive;
  Packet packet = answer(Operation::kAcknowledge, nak.psn, msn_);
  packet.syndrome = is_rnr ? Syndrome::kReceiverNotReady : Syndrome::kNak;
  packet.detail = is_rnr ? settings_.rnr_timer : static_cast<std::uint8_t>(code);
  owner_.send(packet);
  if (is_fatal(nak.verdict)) owner_.fail(nak.verdict);
}

}  // namespace verbena::device::roce
