#pragma once

#include "session/session.hpp"
#include "tunnel/stream_receiver.hpp"
#include "tunnel/stream_sender.hpp"

namespace verbena::tunnel {

// What both ends of a stream do once the far end has said Welcome. One thread uses it.
class Stream {
 public:
  using Open = std::function<Expected<LocalEnd>()>;
  using Receive = std::function<Expected<std::optional<Bytes>>(Time until)>;

  struct Setting {
    session::End end;  // The sender is the near end.
    Hello::Kind kind;
    std::chrono::milliseconds timeout;
    std::optional<session::DataKey> key;
    bool compresses;
    Open open;  // Called once, when the peer's first Ack comes.
  };

  Stream(Setting setting, Traffic& traffic) : setting_(std::move(setting)), traffic_(traffic) {}

  // Carries bytes until the stream is closed or something fails. After a break and `detach`, it
  // can be called again with new connections.
  Expected<> run(session::ConnectionGroup& connections, const Receive& receive);
  // Only once the connections are closed: a READ that lost its memory would break them, and the
  // Abort that explains a failure could not travel.
  void detach();
  // Whether the last connections were good for anything, and so earn a new time-out.
  [[nodiscard]] bool has_advanced() const { return has_advanced_; }

  // Whether all bytes have arrived in both directions. The far end of a pipe sends none.
  [[nodiscard]] bool is_complete() const;
  // Whether the peer may have all that there was to send.
  [[nodiscard]] bool has_read_all() const { return open_ && open_->sender.has_read_all(); }
  [[nodiscard]] std::uint64_t bytes_sent() const;
  [[nodiscard]] std::uint64_t bytes_received() const;
  [[nodiscard]] std::uint64_t bytes_saved() const;
  [[nodiscard]] std::uint64_t bytes_resent() const { return bytes_resent_; }

 private:
  struct Directions {
    Directions(LocalEnd local, const Setting& setting, Traffic& traffic);

    const LocalEnd end;
    StreamSender sender;
    StreamReceiver receiver;
  };

  // How far the present connections have come.
  enum class Phase { kAwaitingAck, kCarrying, kClosing, kClosed };

  [[nodiscard]] bool is_near() const { return setting_.end == session::End::kSender; }
  Expected<> carry(session::ConnectionGroup& connections, const Receive& receive);
  Expected<> advance(session::ConnectionGroup& connections, Wait& wait);
  Expected<> check_local_end(Wait& wait);
  Expected<> take(session::ConnectionGroup& connections, const Bytes& bytes);
  Expected<> take_close(session::ConnectionGroup& connections);

  const Setting setting_;
  Traffic& traffic_;
  std::optional<Directions> open_;
  Phase phase_ = Phase::kAwaitingAck;
  std::optional<Time> stuck_since_;
  bool has_advanced_ = false;
  std::uint64_t bytes_resent_ = 0;
};

// How a stream ended. The report's payload is the sum of the two directions.
struct Outcome {
  Report report;
  std::string peer;  // Empty if none was reached.
  std::uint64_t sent = 0;
  std::uint64_t received = 0;
};

// Fills in all but the status and the times.
void count(const session::Session& session, const Stream& stream, Outcome& outcome);

}  // namespace verbena::tunnel
