#include "tunnel/stream.hpp"

#include "base/try.hpp"
#include "errors/guarded.hpp"

namespace verbena::tunnel {
namespace {

using session::End;

// Connections that last this long are sound, even if a stalled reader lets nothing move.
constexpr std::chrono::seconds kSoundLife(1);

End other_than(End end) { return end == End::kSender ? End::kReceiver : End::kSender; }

}  // namespace

Stream::Directions::Directions(LocalEnd local, const Setting& setting, Traffic& traffic)
    : end(std::move(local)),
      sender(end, traffic, {setting.key, setting.end}, setting.compresses),
      receiver(end, traffic, {setting.key, other_than(setting.end)}) {}

std::uint64_t Stream::bytes_sent() const { return open_ ? open_->sender.bytes_acknowledged() : 0; }
std::uint64_t Stream::bytes_received() const { return open_ ? open_->receiver.bytes_written() : 0; }

std::uint64_t Stream::bytes_saved() const {
  return open_ ? open_->sender.bytes_saved() + open_->receiver.bytes_saved() : 0;
}

bool Stream::is_complete() const {
  if (!open_) return false;
  const bool has_sent_all = open_->sender.has_read_all() && open_->sender.is_idle();
  return open_->receiver.has_written_all() && (has_sent_all || open_->end.input < 0);
}

Expected<> Stream::run(session::ConnectionGroup& connections, const Receive& receive) {
  const Time began = Clock::now();
  const std::uint64_t moved_before = bytes_sent() + bytes_received();
  phase_ = Phase::kAwaitingAck;
  Expected<> outcome = guarded([&] { return carry(connections, receive); });

  connections.watch({});
  has_advanced_ =
      phase_ != Phase::kAwaitingAck && (bytes_sent() + bytes_received() != moved_before ||
                                        (open_->sender.is_idle() && open_->receiver.is_idle()) ||
                                        Clock::now() - began >= kSoundLife);
  return outcome;
}

void Stream::detach() {
  if (!open_) return;
  bytes_resent_ += open_->sender.detach();
  open_->receiver.detach();
}

Expected<> Stream::carry(session::ConnectionGroup& connections, const Receive& receive) {
  if (is_near()) connections.send(encode(open_ ? open_->receiver.ack() : Ack()));
  while (phase_ != Phase::kClosed) {
    Wait wait;
    if (phase_ == Phase::kCarrying) VERBENA_TRY(advance(connections, wait));
    if (phase_ == Phase::kClosed) break;
    connections.watch(std::move(wait.descriptors));
    do {
      const std::optional<Bytes> message = VERBENA_TRY(receive(wait.until));
      if (message) VERBENA_TRY(take(connections, *message));
    } while (phase_ != Phase::kClosed && connections.has_message());
  }
  return {};
}

Expected<> Stream::advance(session::ConnectionGroup& connections, Wait& wait) {
  VERBENA_TRY(open_->receiver.advance(connections, wait));
  if (open_->receiver.has_seen_reset()) open_->sender.note_reset();
  VERBENA_TRY(open_->sender.advance(connections, wait));
  // An honest peer leaves at most one of our messages unread for each chunk in either direction.
  if (connections.backlog() > 4 * kMaxChunksInFlight) return violation("bytes, but took none");
  if (is_near() && is_complete()) {
    connections.send(session::encode(session::Close()));
    // The far end of a tunnel cannot tell that its bytes have arrived until it has heard so.
    phase_ = setting_.kind == Hello::Kind::kTunnel ? Phase::kClosing : Phase::kClosed;
  }
  return check_local_end(wait);
}

// A program may answer and hang up without reading all that it was sent. Its answer still travels.
// That has a deadline only if the other program may be stuck in a write, and so would never read
// it.
Expected<> Stream::check_local_end(Wait& wait) {
  const Expected<>& output = open_->receiver.output_health();
  const Expected<>& health = output ? open_->sender.input_health() : output;
  if (health) return {};
  if (!stuck_since_ && open_->receiver.may_hold_up_writer()) stuck_since_ = Clock::now();
  const bool is_draining = open_->end.input >= 0 && open_->end.output >= 0 &&
                           !open_->sender.is_idle() &&
                           (!stuck_since_ || wait.is_before(*stuck_since_ + setting_.timeout));
  return is_draining ? Expected<>() : health;
}

Expected<> Stream::take(session::ConnectionGroup& connections, const Bytes& bytes) {
  if (bytes == session::encode(session::Close())) return take_close(connections);
  Message message = VERBENA_TRY(decode(bytes));
  if (auto* some = std::get_if<Chunks>(&message); some != nullptr && phase_ == Phase::kCarrying) {
    for (Chunk& chunk : some->chunks) VERBENA_TRY(open_->receiver.take(std::move(chunk)));
    return {};
  }
  const auto* ack = std::get_if<Ack>(&message);
  if (ack == nullptr) return violation("a message out of turn");
  if (phase_ == Phase::kAwaitingAck) {
    if (!open_) open_.emplace(VERBENA_TRY(setting_.open()), setting_, traffic_);
    if (!is_near()) connections.send(encode(open_->receiver.ack()));
    phase_ = Phase::kCarrying;
  }
  return open_->sender.take(*ack, !connections.control().is_local());
}

Expected<> Stream::take_close(session::ConnectionGroup& connections) {
  if (phase_ != (is_near() ? Phase::kClosing : Phase::kCarrying) || !is_complete()) {
    return violation("Close before the end of the stream");
  }
  if (!is_near()) connections.send_last(session::encode(session::Close()));
  phase_ = Phase::kClosed;
  return {};
}

void count(const session::Session& session, const Stream& stream, Outcome& outcome) {
  outcome.sent = stream.bytes_sent();
  outcome.received = stream.bytes_received();
  outcome.report.security = session.security();
  outcome.report.reconnections = session.reconnections();
  outcome.report.bytes = {.payload = outcome.sent + outcome.received,
                          .resent = stream.bytes_resent(),
                          .saved = stream.bytes_saved()};
}

}  // namespace verbena::tunnel
