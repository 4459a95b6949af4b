#include "device/stream/response_queue.hpp"

namespace verbena::device {

void ResponseQueue::send_acks(Link& link, std::uint32_t& count) {
  total_ += count;
  if (count != 0) link.queue(wire::Kind::kAck, wire::bytes_of(wire::Ack{std::exchange(count, 0)}));
}

void ResponseQueue::finish_oldest() {
  waiting_.pop_front();
  ++(waiting_.empty() ? acks_ : waiting_.front().acks_before);
}

std::optional<wire::NakCode> ResponseQueue::send(Link& link) {
  for (std::size_t sent = 0; !waiting_.empty();) {
    if (!link.has_room()) return std::nullopt;
    if (sent >= kBytesPerTurn) {
      link.wake_soon();
      return std::nullopt;
    }
    auto& [acks_before, response] = waiting_.front();
    send_acks(link, acks_before);

    if (auto* read = std::get_if<Read>(&response)) {
      if (read->sent != 0 && link.take_fault(wire::Kind::kReadData)) {
        response = Nak{{wire::NakCode::kAccess},
                       "the memory was deregistered or unmapped during the READ"};
      } else if (read->sent == read->source.length) {
        finish_oldest();
      } else {
        const std::size_t size = std::min(wire::kMaxDataBody, read->source.length - read->sent);
        link.queue_data(wire::Kind::kReadData, {&read->source, 1}, read->access, read->sent, size);
        read->sent += size;
        sent += size;
      }
    } else if (const auto* value = std::get_if<std::uint64_t>(&response)) {
      link.queue(wire::Kind::kAtomicResult, wire::bytes_of(Be64(*value)));
      finish_oldest();
    } else {
      auto [nak, cause] = std::get<Nak>(std::move(response));
      link.queue(wire::Kind::kNak, wire::bytes_of(nak),
                 std::array{iovec{cause.data(), cause.size()}});
      waiting_.pop_front();
      return nak.code;
    }
  }
  // An acknowledgement does not wait behind our own requests, unless the peer has stopped reading.
  if (acks_ != 0 && !link.is_backed_up()) send_acks(link, acks_);
  return std::nullopt;
}

bool ResponseQueue::abandon(Link& link) {
  link.let_go(wire::Kind::kReadData);
  const bool gives_up = !waiting_.empty();
  send_acks(link, gives_up ? waiting_.front().acks_before : acks_);
  waiting_.clear();
  acks_ = 0;
  return gives_up;
}

}  // namespace verbena::device
