// The near end of a stream.

#include "base/try.hpp"
#include "errors/guarded.hpp"
#include "session/outgoing_session.hpp"
#include "stats/stats.hpp"
#include "tunnel/roles.hpp"

namespace verbena::tunnel {
namespace {

class OutgoingStream {
 public:
  OutgoingStream(const Call& call, const Options& options, Traffic& traffic)
      : call_(call), options_(options), traffic_(traffic) {}

  Outcome run() {
    Expected<> outcome = guarded([this] { return connect().and_then([this] { return carry(); }); });
    Status status = stream_ && stream_->is_complete() ? Status::kCompleted : Status::kFailed;
    if (session_ && session_->is_connected()) {
      outcome ? session_->connections().flush() : session_->connections().abort(outcome.error());
    }
    // The receiver keeps a pipe's data as soon as it has the end.
    if (status == Status::kFailed && call_.hello.kind == Hello::Kind::kPipe && stream_ &&
        stream_->has_read_all() && !outcome.error().has_peer_stopped()) {
      status = Status::kInDoubt;
    }
    Outcome result{stats_.conclude(status, outcome), peer_};
    if (stream_) count(*session_, *stream_, result);
    return result;
  }

 private:
  Expected<> connect() {
    waiter_ = VERBENA_TRY(rdma::Waiter::create(options_.cancel));
    session::Reconnection pauses(options_.timeout);
    for (bool is_first = true;; is_first = false) {
      const Expected<> met = meet();
      if (met) break;
      const ErrorCode code = met.error().code;
      const bool may_pass = !met.error().has_peer_stopped() &&
                            (code == ErrorCode::kUnreachable || code == ErrorCode::kTimedOut ||
                             code == ErrorCode::kPeerFailed);
      if (!may_pass || Clock::now() >= call_.keep_trying_until) return met;
      if (is_first) stats_.notice(printable(met.error().problem()) + "; trying again");
      session_.reset();
      waiter_->wait({}, std::min(pauses.handle_failed_try(Clock::now()), call_.keep_trying_until));
    }

    const session::ConnectionGroup& connections = session_->connections();
    stats_.connected(connections.control(), session_->opened());
    peer_ = connections.control().peer().text();
    stream_.emplace(Stream::Setting{session::End::kSender, call_.hello.kind, options_.timeout,
                                    connections.data_key(), compresses_, call_.open},
                    traffic_);
    return {};
  }

  Expected<> meet() {
    VERBENA_TRY(waiter_->check_cancelled());
    VERBENA_TRY(session_.emplace(*waiter_, options_).open(call_.address));
    if ((session_->terms().capabilities & session::kKnowsStreams) == 0) {
      return fail(ErrorCode::kRefused,
                  "the receiver is too old to take a pipe or a tunnel; upgrade Verbena there");
    }
    Hello hello = call_.hello;
    hello.compress = options_.compress;
    session_->connections().send(encode(hello));
    std::optional<Bytes> answer;
    while (!answer) {
      Expected<std::optional<Bytes>> received = receive(Time::max());
      if (!received) return tl::unexpected(session_->connections().diagnose(received.error()));
      answer = std::move(*received);
    }
    const Message message = VERBENA_TRY(decode(*answer));
    if (!std::holds_alternative<Welcome>(message)) return violation("a message out of turn");
    compresses_ = std::get<Welcome>(message).compress;
    return {};
  }

  Expected<std::optional<Bytes>> receive(Time until) {
    VERBENA_TRY(waiter_->check_cancelled());
    return session_->connections().receive(until);
  }

  Expected<> carry() {
    while (true) {
      const Expected<> outcome =
          stream_->run(session_->connections(), std::bind_front(&OutgoingStream::receive, this));
      if (outcome) return {};
      const Failure cause = session_->connections().diagnose(outcome.error());
      if (!cause.is_break()) return tl::unexpected(cause);
      session_->disconnect(cause, stream_->has_advanced());
      stream_->detach();
      if (VERBENA_TRY(session_->reconnect()) != session::Answer::kAccepted) {
        return fail(ErrorCode::kPeerFailed,
                    "the receiver gave up while the link was broken; see what it says");
      }
    }
  }

  const Call& call_;
  const Options& options_;
  Traffic& traffic_;
  Stats stats_{options_};
  std::string peer_;
  bool compresses_ = false;
  std::unique_ptr<rdma::Waiter> waiter_;
  // The session goes first, so that no READ is under way when the stream's memory does.
  std::optional<Stream> stream_;
  std::optional<session::OutgoingSession> session_;
};

}  // namespace

Outcome send_stream(const Call& call, const Options& options, Traffic& traffic) {
  return OutgoingStream(call, options, traffic).run();
}

}  // namespace verbena::tunnel
