#include "session/incoming_session.hpp"

#include "base/try.hpp"
#include "errors/guarded.hpp"
#include "rdma/reader.hpp"

namespace verbena::migration {

using Channel = Credentials::Channel;
using Purpose = Greeting::Purpose;

IncomingSession::IncomingSession(Acceptor& acceptor, const rdma::Waiter& waiter, Stats& stats,
                                 PendingConnection& sender)
    : acceptor_(acceptor),
      waiter_(waiter),
      stats_(stats),
      migration_(sender.migration),
      credentials_(sender.credentials),
      handover_(acceptor.open_record(migration_, credentials_)) {
  stats_.report().security = credentials_.security();
  open_session(std::move(sender.control));
}

void IncomingSession::open_session(std::unique_ptr<rdma::MessageChannel> control) {
  connections_.emplace(acceptor_.manager(), waiter_, std::move(control), "sender", options_.timeout,
                       credentials_.page_key(link_number_));
}

Result<> IncomingSession::accept(rdma::Connection& connection, const Greeting& greeting) const {
  return connection.accept(encode(credentials_.reply_to(greeting, Answer::kAccepted)));
}

Result<> IncomingSession::welcome(const Welcome& welcome) {
  lanes_wanted_ = welcome.lanes;
  VERBENA_TRY(await_connections(0));
  connections_->send(welcome);
  return await_connections(1 + lanes_wanted_);
}

// The source may be sending before this end has seen its last connection complete.
Result<> IncomingSession::await_connections(std::size_t besides_control) {
  const Time deadline = Clock::now() + options_.timeout;
  while (connections_->lanes().size() + (connections_->has_return_path() ? 1 : 0) <
             besides_control ||
         !connections_->is_established()) {
    if (Clock::now() >= deadline)
      return connections_->lost("it did not open its connections in time");
    if (!handover_.is_committed()) VERBENA_TRY(waiter_.check_cancelled());
    VERBENA_TRY(connections_->await_event(deadline));
    VERBENA_TRY(serve_acceptor());
  }
  return {};
}

// A connection of an earlier link, or one that this link has no place for, is dropped.
Result<> IncomingSession::serve_acceptor() {
  while (std::optional<Acceptor::Addition> addition = acceptor_.serve(migration_)) {
    const Greeting& greeting = addition->greeting;
    if (greeting.purpose == Purpose::kResume && greeting.number > link_number_) {
      link_number_ = greeting.number;
      returning_ = std::move(addition);
    } else if (greeting.number == link_number_ && connections_ && !returning_) {
      VERBENA_TRY(add_connection(std::move(*addition)));
    }
  }
  if (connections_ && returning_) return connections_->lost("it has left this link");
  return {};
}

Result<> IncomingSession::add_connection(Acceptor::Addition addition) {
  rdma::Connection& connection = *addition.connection;
  if (addition.greeting.purpose == Purpose::kReturnPath && !connections_->has_return_path()) {
    auto return_path = VERBENA_TRY(
        rdma::MessageChannel::create(std::move(addition.connection), connections_->domain()));
    credentials_.protect(*return_path, Channel::kReturnPath, link_number_);
    connections_->add_return_path(std::move(return_path));
  } else if (addition.greeting.purpose == Purpose::kLane &&
             connections_->lanes().size() < lanes_wanted_) {
    VERBENA_TRY(connection.create_queues(connections_->domain(), rdma::Reader::kDepth, 1));
    connections_->add_lane(std::move(addition.connection));
  } else {
    return {};
  }
  const Result<> accepted = accept(connection, addition.greeting);
  return accepted ? accepted : connections_->lost(accepted.error().message);
}

Result<std::optional<Message>> IncomingSession::next_message(Time until) {
  until = std::min(until, stats_.show_progress());
  VERBENA_TRY(serve_acceptor());
  if (!handover_.is_committed()) VERBENA_TRY(waiter_.check_cancelled());
  return connections_->receive(until);
}

void IncomingSession::close_session() {
  stats_.report().bytes.control += connections_->bytes_carried();
  connections_.reset();
}

Result<> IncomingSession::rejoin(Error error, const std::function<std::uint64_t()>& leave) {
  const Error cause = returning_ ? std::move(error) : connections_->cause_of(std::move(error));
  std::optional<Reconnection::Break> broken = connections_->find_break(cause);
  // Giving up now would lose the workload, so a shortage is waited out as a broken link is.
  const bool is_short = handover_.is_committed() && cause.code == ErrorCode::kSystem;
  if (is_short) broken = Reconnection::Break{Clock::now()};
  if (!broken) return tl::unexpected(cause);
  handover_.give_up();
  reconnection_.handle_break(*broken, stats_.take_advance(), Clock::now());
  stats_.report().bytes.resent += leave();
  close_session();
  stats_.link_broke(cause);
  if (is_short) std::this_thread::sleep_for(Reconnection::kRestAfterShortage);
  VERBENA_TRY(await_return(cause));
  stats_.link_restored();
  return {};
}

Result<> IncomingSession::await_return(Error cause) {
  while (true) {
    Result<> tried = guarded([this] { return take_return(); });
    if (connections_) return {};
    if (!tried && tried.error().code != ErrorCode::kSystem) return tried;
    if (!tried) reconnection_.handle_doubt_of_death();
    if (!tried && cause.code != ErrorCode::kSystem) stats_.link_broke(cause = tried.error());
    if (!waiter_.check_cancelled()) {
      return handover_.is_committed() ? tl::unexpected(cause) : waiter_.check_cancelled();
    }
    if (Clock::now() >= reconnection_.deadline() && !hold_on(cause)) return tl::unexpected(cause);
    waiter_.wait(
        std::array{acceptor_.manager().fd()},
        std::min(reconnection_.deadline(), Clock::now() + Reconnection::kRestAfterShortage));
  }
}

// Opens the session if the sender is back. Fails if a shortage here would keep it out.
Result<> IncomingSession::take_return() {
  acceptor_.manager().poll();
  VERBENA_TRY(serve_acceptor());
  if (!returning_) return Acceptor::check_room();
  Acceptor::Addition addition = *std::exchange(returning_, std::nullopt);
  auto control = rdma::MessageChannel::create(std::move(addition.connection), nullptr);
  // It may have given this try up already.
  if (!control || !accept((*control)->connection(), addition.greeting))
    return Acceptor::check_room();
  credentials_.protect(**control, Channel::kControl, link_number_);
  open_session(std::move(*control));
  return {};
}

// Only the application can tell whether a workload that runs here should go on waiting.
bool IncomingSession::hold_on(const Error& cause) {
  const auto address = handover_.is_committed() ? stats_.report_outage(cause) : std::nullopt;
  if (!address) return false;
  if (!address->empty()) {
    if (const Result<> moved = acceptor_.open(*address); !moved)
      stats_.notice(moved.error().message);
  }
  reconnection_.handle_extension(Clock::now());
  return true;
}

Error IncomingSession::fail_with(Error error, Abort::Reason reason) {
  handover_.give_up();
  // An Abort drops what is queued. In place of Confirm, it would have the source resume too.
  if (connections_ && handover_.is_committed() && connections_->backlog() != 0) return error;
  return connections_ ? connections_->fail_with(std::move(error), reason) : error;
}

// A source that has sent its commit and heard nothing will come back to ask. Whatever it says on
// the old link, other than what was already under way, shows that it knows the outcome.
void IncomingSession::linger() {
  if (!connections_) return;
  reconnection_.handle_extension(Clock::now());
  bool is_linked = true;
  std::ignore = guarded([&]() -> Result<> {
    while (handover_.may_be_asked() && !connections_->has_peer_aborted() &&
           Clock::now() < reconnection_.deadline()) {
      if (!is_linked || !handover_.is_committed()) VERBENA_TRY(waiter_.check_cancelled());
      if (is_linked) {
        const Result<std::optional<Message>> message =
            connections_->receive(reconnection_.deadline());
        if (message && *message && std::holds_alternative<Close>(**message)) break;
        if (message && *message && std::holds_alternative<Abort>(**message)) break;
        is_linked = message.has_value();
        if (const auto broken =
                is_linked ? std::nullopt : connections_->find_break(message.error())) {
          reconnection_.handle_break(*broken, true, Clock::now());
        }
      } else {
        waiter_.wait(std::array{acceptor_.manager().fd()}, reconnection_.deadline());
        acceptor_.manager().poll();
      }
      while (acceptor_.serve(migration_)) {
      }
    }
    return {};
  });
  close_session();
}

}  // namespace verbena::migration
