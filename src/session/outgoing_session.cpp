#include "session/outgoing_session.hpp"

#include <unistd.h>

#include <fmt/format.h>

#include "base/try.hpp"
#include "rdma/address.hpp"
#include "rdma/device_choice.hpp"
#include "rdma/exposure.hpp"

namespace verbena::migration {
namespace {

using Channel = Credentials::Channel;
using Purpose = Greeting::Purpose;
using rdma::Connection;

std::string_view reason_for(Answer refusal) {
  switch (refusal) {
    case Answer::kBusy:
      return "it is busy with another migration";
    case Answer::kNeedsKey:
      return "it takes only senders that hold its key; give the same --key-file here";
    case Answer::kHasNoKey:
      return "it has no key, and so cannot prove who it is; give the same --key-file there";
    case Answer::kWrongKey:
      return "it holds another key; give both ends the same --key-file";
    case Answer::kOtherEncryption:
      return "only one end encrypts pages; give --no-encryption at both ends, or at neither";
    case Answer::kAccepted:
      return "it did not prove that it holds the key";
    default:
      return "it refused the connection";
  }
}

// A receiver that cannot set a connection up, as for lack of locked memory, drops it unanswered.
std::string reason_for(const Error& unreadable) {
  if (unreadable.code != ErrorCode::kRefused) return unreadable.message;
  return unreadable.message + ", or could not set the connection up; see what it says";
}

}  // namespace

Result<std::unique_ptr<ConnectionGroup>> OutgoingSession::open(std::string_view address) {
  if (getentropy(&migration_, sizeof migration_) != 0) return rdma::cannot("get random bytes");
  const std::vector<SocketAddress> peers = VERBENA_TRY(rdma::resolve(address));
  if (peers.front().port() == 0) {
    return fail(ErrorCode::kInvalidArgument, "the address needs the receiver's port, not 0");
  }
  std::optional<Error> first_error;
  for (const SocketAddress& peer : peers) {
    auto control = open_control(peer);
    if (control) return session_on(std::move(*control));
    const ErrorCode code = control.error().code;
    if (code == ErrorCode::kCancelled || code == ErrorCode::kRefused) {
      return tl::unexpected(control.error());
    }
    if (!first_error) first_error = control.error();
  }
  return tl::unexpected(*first_error);
}

std::unique_ptr<ConnectionGroup> OutgoingSession::session_on(
    std::unique_ptr<rdma::MessageChannel> control) const {
  return std::make_unique<ConnectionGroup>(*manager_, waiter_, std::move(control), "receiver",
                                           options_.timeout, credentials_.page_key(link_number_));
}

Result<> OutgoingSession::aim_at(const SocketAddress& peer) {
  VERBENA_TRY(rdma::check_exposure(peer, options_, Protocol::kVerbena));
  const rdma::Library* library = VERBENA_TRY(rdma::choose_library(options_.device, peer));
  manager_ = VERBENA_TRY(rdma::ConnectionManager::open(*library));
  peer_ = peer;
  return {};
}

Result<> OutgoingSession::turn_to(std::string_view address) {
  return aim_at(VERBENA_TRY(rdma::resolve(address)).front());
}

Result<std::unique_ptr<rdma::MessageChannel>> OutgoingSession::open_control(
    const SocketAddress& peer) {
  VERBENA_TRY(aim_at(peer));
  opened_ = Clock::now();
  auto control = VERBENA_TRY(open_channel(Purpose::kControl, nullptr));
  if (const Result<> shaken = shake_hands(*control); !shaken) {
    return fail(shaken.error().code,
                fmt::format("cannot migrate to {}: {}", peer_.text(), shaken.error().message));
  }
  return control;
}

Result<> OutgoingSession::shake_hands(rdma::MessageChannel& control) {
  Handshake handshake(shared_, migration_);
  for (const Time deadline = Clock::now() + options_.timeout; Clock::now() < deadline;) {
    if (const std::optional<Credentials> own = VERBENA_TRY(handshake.advance(control))) {
      credentials_ = *own;
      return {};
    }
    if (control.connection().is_closed()) return fail(ErrorCode::kPeerFailed, "it hung up");
    VERBENA_TRY(waiter_.check_cancelled());
    waiter_.wait(std::array{manager_->fd(), control.connection().completion_fd()}, deadline);
    manager_->poll();
  }
  return fail(ErrorCode::kTimedOut, "it did not prove in time that it holds the key");
}

Result<> OutgoingSession::widen(ConnectionGroup& connections, std::size_t lanes) {
  auto return_path = VERBENA_TRY(open_channel(Purpose::kReturnPath, &connections.control()));
  credentials_.protect(*return_path, Channel::kReturnPath, link_number_);
  connections.add_return_path(std::move(return_path));
  while (connections.lanes().size() < lanes) {
    const Time deadline = Clock::now() + options_.timeout;
    auto lane = VERBENA_TRY(Connection::towards(*manager_, peer_, waiter_, deadline));
    VERBENA_TRY(lane->create_queues(connections.domain(), 1, 1));
    VERBENA_TRY(connect(*lane, Purpose::kLane, &connections.control(), deadline));
    connections.add_lane(std::move(lane));
  }
  return {};
}

Result<std::unique_ptr<rdma::MessageChannel>> OutgoingSession::open_channel(
    Purpose purpose, const Connection* control) {
  const Time deadline = Clock::now() + options_.timeout;
  auto connection = VERBENA_TRY(Connection::towards(*manager_, peer_, waiter_, deadline));
  auto channel = VERBENA_TRY(rdma::MessageChannel::create(
      std::move(connection), control != nullptr ? control->domain() : nullptr));
  VERBENA_TRY(connect(channel->connection(), purpose, control, deadline));
  return channel;
}

Greeting OutgoingSession::greet(Purpose purpose, std::uint32_t number) {
  return credentials_.signed_greeting(
      {.purpose = purpose, .migration = migration_, .number = number, .serial = ++serial_});
}

// A receiver that does not know the migration cannot prove that it is the right one to say so.
std::optional<Answer> OutgoingSession::proven_answer(const Connection& connection,
                                                     const Greeting& greeting) const {
  const Result<Reply> reply = decode_reply(connection.answer());
  if (!reply || !credentials_.vouches_for(*reply, greeting)) return std::nullopt;
  return reply->answer;
}

Result<> OutgoingSession::connect(Connection& connection, Purpose purpose,
                                  const Connection* control, Time deadline) {
  const Greeting greeting = greet(purpose, link_number_);
  Result<> connected = connection.connect(encode(greeting), waiter_, deadline, control);
  if (!connected && connected.error().code != ErrorCode::kRefused) return connected;
  if (connected && proven_answer(connection, greeting) == Answer::kAccepted) return {};

  const Result<Reply> reply = decode_reply(connection.answer());
  const auto reason = reply ? std::string(reason_for(reply->answer)) : reason_for(reply.error());
  // A further connection is refused when the receiver has just given the migration up.
  return fail(control == nullptr ? ErrorCode::kRefused : ErrorCode::kPeerFailed,
              fmt::format("cannot migrate to {}: {}", peer_.text(), reason));
}

Result<Answer> OutgoingSession::outcome_of(const Result<>& connected, const Connection& connection,
                                           const Greeting& greeting) const {
  const std::optional<Answer> answer = proven_answer(connection, greeting);
  if (answer && connected.has_value() == (answer == Answer::kAccepted)) return *answer;
  VERBENA_TRY(connected);
  return fail(ErrorCode::kRefused, "the receiver's answer is not proven");
}

Result<Answer> OutgoingSession::ask(std::uint32_t attempt, const rdma::Waiter& waiter,
                                    Time deadline) {
  const auto connection = VERBENA_TRY(Connection::towards(*manager_, peer_, waiter, deadline));
  VERBENA_TRY(connection->create_queues(nullptr, 1, 1));
  const Greeting greeting = greet(Purpose::kQuestion, attempt);
  // The answer comes as a rejection.
  return outcome_of(connection->connect(encode(greeting), waiter, deadline), *connection, greeting);
}

Result<Answer> OutgoingSession::reopen(std::unique_ptr<ConnectionGroup>& connections,
                                       const rdma::Waiter& waiter, Time deadline) {
  auto made = VERBENA_TRY(Connection::towards(*manager_, peer_, waiter, deadline));
  auto control = VERBENA_TRY(rdma::MessageChannel::create(std::move(made), nullptr));
  Connection& connection = control->connection();
  const Greeting greeting = greet(Purpose::kResume, ++link_number_);
  const Result<> connected = connection.connect(encode(greeting), waiter, deadline);
  const Answer answer = VERBENA_TRY(outcome_of(connected, connection, greeting));
  if (connected) {
    credentials_.protect(*control, Channel::kControl, link_number_);
    connections = session_on(std::move(control));
  }
  return answer;
}

}  // namespace verbena::migration
