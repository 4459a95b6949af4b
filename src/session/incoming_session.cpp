#include "session/incoming_session.hpp"

#include "base/try.hpp"
#include "errors/guarded.hpp"
#include "rdma/reader.hpp"

namespace verbena::session {

IncomingSession::IncomingSession(Acceptor& acceptor, const rdma::Waiter& waiter,
                                 PendingConnection& sender, Responder responder, Patience patience)
    : Session(waiter, acceptor.options(), std::move(patience)), acceptor_(acceptor) {
  id_ = sender.session;
  terms_ = sender.terms;
  credentials_ = sender.credentials;
  acceptor.remember(id_, credentials_, std::move(responder));
  adopt_control(std::move(sender.control));
}

void IncomingSession::adopt_control(std::unique_ptr<rdma::MessageChannel> control) {
  connections_ =
      std::make_unique<ConnectionGroup>(acceptor_.manager(), waiter_, std::move(control), "sender",
                                        options_.timeout, credentials_.data_key(generation_));
}

Expected<> IncomingSession::check_cancelled() const {
  return patience_.outlasts_cancel() ? Expected<>() : waiter_.check_cancelled();
}

Expected<> IncomingSession::welcome(std::vector<Bytes> messages, std::size_t lanes) {
  lanes_wanted_ = lanes;
  VERBENA_TRY(await_connections(0));
  for (Bytes& message : messages) connections_->send(std::move(message));
  return await_connections(1 + lanes_wanted_);
}

// The sender may be sending before this end has seen its last connection complete.
Expected<> IncomingSession::await_connections(std::size_t besides_control) {
  const Time deadline = Clock::now() + options_.timeout;
  while (connections_->lanes().size() + (connections_->has_return_path() ? 1 : 0) <
             besides_control ||
         !connections_->is_established()) {
    if (Clock::now() >= deadline)
      return connection_failure("it did not open its connections in time");
    VERBENA_TRY(check_cancelled());
    VERBENA_TRY(connections_->await_event(deadline));
    VERBENA_TRY(serve_acceptor());
  }
  return {};
}

// A connection of an earlier generation, or one that this one has no place for, is dropped.
Expected<> IncomingSession::serve_acceptor() {
  while (std::optional<Acceptor::Addition> addition = acceptor_.serve(id_)) {
    const Greeting& greeting = addition->greeting;
    if (greeting.purpose == Purpose::kResume && greeting.number > generation_) {
      generation_ = greeting.number;
      returning_ = std::move(addition);
    } else if (greeting.number == generation_ && connections_ && !returning_) {
      VERBENA_TRY(add_connection(std::move(*addition)));
    }
  }
  if (connections_ && returning_) return connection_failure("it has left this link");
  return {};
}

Expected<> IncomingSession::add_connection(Acceptor::Addition addition) {
  rdma::Connection& connection = *addition.connection;
  if (addition.greeting.purpose == Purpose::kReturnPath && !connections_->has_return_path()) {
    auto return_path = VERBENA_TRY(
        rdma::MessageChannel::create(std::move(addition.connection), connections_->domain()));
    credentials_.protect(*return_path, Credentials::Channel::kReturnPath, generation_);
    connections_->add_return_path(std::move(return_path));
  } else if (addition.greeting.purpose == Purpose::kLane &&
             connections_->lanes().size() < lanes_wanted_) {
    VERBENA_TRY(
        connection.create_queues(connections_->domain(), rdma::Reader::kDepth, kMaxLaneSends));
    connections_->add_lane(std::move(addition.connection));
  } else {
    return {};
  }
  const Expected<> accepted = acceptor_.accept(connection, addition.greeting);
  return accepted ? accepted : connection_failure(accepted.error().message);
}

Expected<std::optional<Bytes>> IncomingSession::receive(Time until) {
  VERBENA_TRY(serve_acceptor());
  VERBENA_TRY(check_cancelled());
  return connections_->receive(until);
}

// A sender that is already coming back has no last words to wait for.
Failure IncomingSession::diagnose(Failure failure) {
  return returning_ ? connections_->name_peer_in(std::move(failure))
                    : connections_->diagnose(std::move(failure));
}

Expected<> IncomingSession::reconnect() {
  const auto move_to = [this](const std::string& address) { return acceptor_.open(address); };
  while (true) {
    Expected<> tried = guarded([this] { return take_return(); });
    if (connections_) return note_reconnected(), Expected<>();
    if (!tried && tried.error().code != ErrorCode::kSystem) return tried;
    if (!tried) note_failed_try(tried.error());
    VERBENA_TRY(check_cancelled());
    if (!waiter_.check_cancelled() ||
        (Clock::now() >= reconnection_.deadline() && !extend_wait(move_to))) {
      return tl::unexpected(outage_);
    }
    waiter_.wait(
        std::array{acceptor_.manager().fd()},
        std::min(reconnection_.deadline(), Clock::now() + Reconnection::kRestAfterShortage));
  }
}

// Connects if the sender is back. Fails if a shortage here would keep it out.
Expected<> IncomingSession::take_return() {
  acceptor_.manager().poll();
  VERBENA_TRY(serve_acceptor());
  if (!returning_) return Acceptor::check_room();
  Acceptor::Addition addition = *std::exchange(returning_, std::nullopt);
  auto control = rdma::MessageChannel::create(std::move(addition.connection), nullptr);
  // It may have given this try up already.
  if (!control || !acceptor_.accept((*control)->connection(), addition.greeting)) {
    return Acceptor::check_room();
  }
  credentials_.protect(**control, Credentials::Channel::kControl, generation_);
  adopt_control(std::move(*control));
  return {};
}

// A sender that has not heard the outcome comes back to ask. Close and Abort show that it knows.
void IncomingSession::linger(const std::function<bool()>& may_ask) {
  if (!connections_) return;
  reconnection_.handle_extension(Clock::now());
  bool is_broken = false;
  std::ignore = guarded([&]() -> Expected<> {
    while (may_ask() && !connections_->has_peer_stopped() &&
           Clock::now() < reconnection_.deadline()) {
      VERBENA_TRY(is_broken ? waiter_.check_cancelled() : check_cancelled());
      if (is_broken) {
        waiter_.wait(std::array{acceptor_.manager().fd()}, reconnection_.deadline());
        acceptor_.manager().poll();
      } else if (const auto message = connections_->receive(reconnection_.deadline())) {
        if (*message == encode(Close{})) break;
      } else {
        is_broken = true;
        reconnection_.handle_break(connections_->describe_break(), true, Clock::now());
      }
      while (acceptor_.serve(id_)) {
      }
    }
    return {};
  });
  close_connections();
}

}  // namespace verbena::session
