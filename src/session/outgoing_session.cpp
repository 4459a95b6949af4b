#include "session/outgoing_session.hpp"

#include <unistd.h>

#include <fmt/format.h>

#include "base/try.hpp"
#include "errors/guarded.hpp"
#include "rdma/address.hpp"
#include "rdma/device_choice.hpp"
#include "rdma/exposure.hpp"

namespace verbena::session {
namespace {

using rdma::Connection;

std::string_view reason_for(Answer refusal) {
  switch (refusal) {
    case Answer::kBusy:
      return "it is busy with another migration";
    case Answer::kNeedsKey:
      return "it takes only senders that hold its key; give the same `key` here";
    case Answer::kHasNoKey:
      return "it has no key, and so cannot prove who it is; give the same `key` there";
    case Answer::kWrongKey:
      return "it holds another key; give both ends the same `key`";
    case Answer::kOtherEncryption:
      return "only one end encrypts pages; turn off `encrypt_pages` at both ends, or at neither";
    case Answer::kAccepted:
      return "it did not prove that it holds the key";
    default:
      return "it refused the connection";
  }
}

std::string reason_for(const std::optional<Reply>& reply, const Support& own) {
  // A receiver that cannot set a connection up, as for lack of locked memory, drops it unanswered.
  if (!reply) {
    return "it does not speak Verbena's protocol, or could not set the connection up; see what it "
           "says";
  }
  if (!agree(reply->support, own)) return version_mismatch(reply->support, own);
  return std::string(reason_for(reply->answer));
}

// Any other answer comes from a receiver that is busy, or that has taken the address meanwhile.
bool is_about_the_session(Answer answer) {
  return answer == Answer::kAccepted || answer == Answer::kCommitted ||
         answer == Answer::kNotCommitted || answer == Answer::kCompleted;
}

}  // namespace

OutgoingSession::OutgoingSession(const rdma::Waiter& waiter, const Options& options,
                                 Patience patience, Support support)
    : Session(waiter, options, std::move(patience)), support_(support) {
  credentials_ = Credentials(End::kSender, options);
}

Expected<> OutgoingSession::open(std::string_view address) {
  past_cancel_ = VERBENA_TRY(rdma::Waiter::create({}));
  if (getentropy(&id_, sizeof id_) != 0) return rdma::cannot("get random bytes");
  const std::vector<SocketAddress> peers = VERBENA_TRY(rdma::resolve(address));
  if (peers.front().port() == 0) {
    return fail(ErrorCode::kInvalidArgument, "the address needs the receiver's port, not 0");
  }
  std::optional<Failure> first_failure;
  for (const SocketAddress& peer : peers) {
    Expected<> opened = open_control(peer);
    if (opened || opened.error().code == ErrorCode::kCancelled ||
        opened.error().code == ErrorCode::kRefused) {
      return opened;
    }
    if (!first_failure) first_failure = opened.error();
  }
  return tl::unexpected(*first_failure);
}

Expected<> OutgoingSession::aim_at(const SocketAddress& peer) {
  VERBENA_TRY(rdma::check_exposure(peer, options_, Protocol::kVerbena));
  const rdma::Library* library = VERBENA_TRY(rdma::choose_library(options_, peer));
  manager_ = VERBENA_TRY(rdma::ConnectionManager::open(*library));
  peer_ = peer;
  return {};
}

Expected<> OutgoingSession::open_control(const SocketAddress& peer) {
  VERBENA_TRY(aim_at(peer));
  opened_ = Clock::now();
  auto control = VERBENA_TRY(open_channel(Purpose::kControl));
  if (const Expected<> shaken = shake_hands(*control); !shaken) {
    return fail(shaken.error().code,
                fmt::format("cannot migrate to {}: {}", peer_.text(), shaken.error().message));
  }
  adopt_control(std::move(control));
  return {};
}

Expected<> OutgoingSession::shake_hands(rdma::MessageChannel& control) {
  Handshake handshake(credentials_, id_, terms_);
  for (const Time deadline = Clock::now() + options_.timeout; Clock::now() < deadline;) {
    if (const std::optional<Credentials> own = VERBENA_TRY(handshake.advance(control))) {
      credentials_ = *own;
      return {};
    }
    if (control.connection().is_closed()) return connection_failure("it hung up");
    VERBENA_TRY(waiter_.check_cancelled());
    waiter_.wait(std::array{manager_->fd(), control.connection().completion_fd()}, deadline);
    manager_->poll();
  }
  return fail(ErrorCode::kTimedOut, "it did not prove in time that it holds the key");
}

void OutgoingSession::adopt_control(std::unique_ptr<rdma::MessageChannel> control) {
  connections_ =
      std::make_unique<ConnectionGroup>(*manager_, waiter_, std::move(control), "receiver",
                                        options_.timeout, credentials_.data_key(generation_));
}

Expected<> OutgoingSession::widen(std::size_t lanes) {
  auto return_path = VERBENA_TRY(open_channel(Purpose::kReturnPath));
  credentials_.protect(*return_path, Credentials::Channel::kReturnPath, generation_);
  connections_->add_return_path(std::move(return_path));
  while (connections_->lanes().size() < lanes) {
    const Time deadline = Clock::now() + options_.timeout;
    auto lane = VERBENA_TRY(Connection::towards(*manager_, peer_, waiter_, deadline));
    VERBENA_TRY(lane->create_queues(connections_->domain(), kMaxLaneSends, 1));
    VERBENA_TRY(connect(*lane, Purpose::kLane, deadline));
    connections_->add_lane(std::move(lane));
  }
  return {};
}

void OutgoingSession::close() {
  if (!connections_) return;
  connections_->send_last(encode(Close{}));
  connections_->flush();
}

Expected<std::unique_ptr<rdma::MessageChannel>> OutgoingSession::open_channel(Purpose purpose) {
  const Time deadline = Clock::now() + options_.timeout;
  auto connection = VERBENA_TRY(Connection::towards(*manager_, peer_, waiter_, deadline));
  auto channel = VERBENA_TRY(rdma::MessageChannel::create(
      std::move(connection), connections_ ? connections_->domain() : nullptr));
  VERBENA_TRY(connect(channel->connection(), purpose, deadline));
  return channel;
}

Greeting OutgoingSession::greet(Purpose purpose, std::uint32_t number) {
  return credentials_.signed_greeting({.purpose = purpose,
                                       .session = id_,
                                       .number = number,
                                       .serial = ++serial_,
                                       .oldest_version = support_.oldest});
}

Expected<> OutgoingSession::connect(Connection& connection, Purpose purpose, Time deadline) {
  const bool is_first = purpose == Purpose::kControl;
  const Greeting greeting =
      greet(purpose, is_first ? support_.word() | kReservedCapability : generation_);
  Expected<> connected = connection.connect(encode(greeting), waiter_, deadline,
                                            is_first ? nullptr : &connections_->control());
  if (!connected && connected.error().code != ErrorCode::kRefused) return connected;

  const std::optional<Reply> reply = decode_reply(connection.answer());
  const std::optional<Terms> terms = reply ? agree(support_, reply->support) : std::nullopt;
  if (connected && terms && reply->answer == Answer::kAccepted &&
      credentials_.vouches_for(*reply, greeting)) {
    if (is_first) terms_ = *terms;
    return {};
  }
  std::string text =
      fmt::format("cannot migrate to {}: {}", peer_.text(), reason_for(reply, support_));
  if (is_first) return fail(ErrorCode::kRefused, std::move(text));
  // A further connection is refused when the receiver has just given the session up.
  return connection_failure(std::move(text));
}

// A receiver that does not know the session cannot prove that it is the right one to say so.
Expected<Answer> OutgoingSession::request(Connection& connection, const Greeting& greeting,
                                          const rdma::Waiter& waiter, Time deadline) {
  const Expected<> connected = connection.connect(encode(greeting), waiter, deadline);
  const std::optional<Reply> reply = decode_reply(connection.answer());
  if (reply && credentials_.vouches_for(*reply, greeting) &&
      connected.has_value() == (reply->answer == Answer::kAccepted)) {
    return reply->answer;
  }
  if (reply && reply->answer == Answer::kUnknownSession &&
      !std::exchange(has_told_of_restart_, true)) {
    log("the receiver seems to have restarted, but cannot prove that; waiting out the time-out");
  }
  VERBENA_TRY(connected);
  return fail(ErrorCode::kRefused, "the receiver's answer is not proven");
}

Expected<Answer> OutgoingSession::ask(std::uint32_t question) {
  return retry([&](const rdma::Waiter& waiter, Time deadline) -> Expected<Answer> {
    const auto connection = VERBENA_TRY(Connection::towards(*manager_, peer_, waiter, deadline));
    VERBENA_TRY(connection->create_queues(nullptr, 1, 1));
    return request(*connection, greet(Purpose::kQuestion, question), waiter, deadline);
  });
}

Expected<Answer> OutgoingSession::reconnect() {
  return retry([&](const rdma::Waiter& waiter, Time deadline) -> Expected<Answer> {
    auto connection = VERBENA_TRY(Connection::towards(*manager_, peer_, waiter, deadline));
    auto control = VERBENA_TRY(rdma::MessageChannel::create(std::move(connection), nullptr));
    const Answer answer = VERBENA_TRY(
        request(control->connection(), greet(Purpose::kResume, ++generation_), waiter, deadline));
    if (answer == Answer::kAccepted) {
      credentials_.protect(*control, Credentials::Channel::kControl, generation_);
      adopt_control(std::move(control));
    }
    return answer;
  });
}

Expected<Answer> OutgoingSession::retry(const Try& try_once) {
  const auto move_to = [this](const std::string& address) -> Expected<> {
    return aim_at(VERBENA_TRY(rdma::resolve(address)).front());
  };
  while (true) {
    if (!patience_.outlasts_cancel()) VERBENA_TRY(waiter_.check_cancelled());
    const bool is_cancelled = !waiter_.check_cancelled();
    if (is_cancelled) reconnection_.handle_cancel(Clock::now());
    if (Clock::now() >= reconnection_.deadline() && (is_cancelled || !extend_wait(move_to))) {
      return tl::unexpected(outage_);
    }
    const rdma::Waiter& waiter = is_cancelled ? *past_cancel_ : waiter_;
    Expected<Answer> answer =
        guarded([&] { return try_once(waiter, reconnection_.end_of_try(Clock::now())); });
    // A restarted receiver cannot say what its predecessor did.
    if (answer == Answer::kUnknownSession || answer == Answer::kOtherVersion) {
      return tl::unexpected(outage_);
    }
    if (answer == Answer::kAccepted) note_reconnected();
    if (answer && is_about_the_session(*answer)) return answer;
    if (!answer) note_failed_try(answer.error());
    waiter.wait({}, reconnection_.handle_failed_try(Clock::now()));
  }
}

}  // namespace verbena::session
