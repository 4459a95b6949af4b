// The far end of a stream.

#include "base/try.hpp"
#include "errors/guarded.hpp"
#include "session/incoming_session.hpp"
#include "stats/stats.hpp"
#include "tunnel/roles.hpp"

namespace verbena::tunnel {
namespace {

Expected<> carry(session::IncomingSession& session, Stream& stream, bool compresses) {
  session.connections().send(encode(Welcome{compresses}));
  while (true) {
    const Expected<> outcome =
        stream.run(session.connections(), [&](Time until) { return session.receive(until); });
    if (outcome) return {};
    const Failure cause = session.diagnose(outcome.error());
    if (!cause.is_break()) return tl::unexpected(cause);
    session.disconnect(cause, stream.has_advanced());
    stream.detach();
    VERBENA_TRY(session.reconnect());
  }
}

}  // namespace

std::optional<Outcome> receive_stream(session::Acceptor& acceptor, const rdma::Waiter& waiter,
                                      session::PendingConnection sender, const Hello& hello,
                                      const Stream::Open& open, Traffic& traffic) {
  Stats stats(acceptor.options());
  stats.connected(sender.control->connection(), sender.since);
  const std::string peer = sender.control->connection().peer().text();
  const Hello::Kind kind = hello.kind;
  const bool compresses = hello.compress || acceptor.options().compress;
  bool was_called = false;
  Stream stream(
      {session::End::kReceiver, kind, acceptor.options().timeout, sender.credentials.data_key(0),
       compresses, [&] { return was_called = true, open(); }},
      traffic);

  // The acceptor keeps it after the end, for a sender that comes back late.
  const auto answer = std::make_shared<std::optional<session::Answer>>();
  std::optional<session::IncomingSession> session;
  const Expected<> outcome = guarded([&] {
    session.emplace(acceptor, waiter, sender, [answer](const auto&) { return *answer; });
    return carry(*session, stream, compresses);
  });
  stats.stop();
  *answer = stream.is_complete() ? session::Answer::kCompleted : session::Answer::kNotCommitted;
  if (session && session->is_connected()) {
    // A pipe's sender does not wait for the answer to its Close.
    if (outcome && kind == Hello::Kind::kTunnel) session->connections().flush();
    if (!stream.is_complete()) session->connections().abort(outcome.error());
  }
  if (!was_called) {
    stats.notice("a sender left before it began: " + printable(outcome.error().problem()));
    return std::nullopt;
  }
  Outcome result{
      stats.conclude(stream.is_complete() ? Status::kCompleted : Status::kFailed, outcome), peer};
  count(*session, stream, result);
  return result;
}

}  // namespace verbena::tunnel
