#include "migration/dialer.hpp"

#include <unistd.h>

#include <fmt/format.h>

#include "base/try.hpp"
#include "rdma/address.hpp"

namespace verbena::migration {

using Purpose = Greeting::Purpose;
using rdma::Connection;

Dialer::Dialer(const rdma::Waiter& waiter, std::chrono::milliseconds timeout)
    : waiter_(waiter), timeout_(timeout) {}

Result<std::unique_ptr<Session>> Dialer::open(std::string_view address, Device device) {
  if (getentropy(&migration_, sizeof migration_) != 0) return rdma::cannot("get random bytes");
  const std::vector<SocketAddress> peers = VERBENA_TRY(rdma::resolve(address));
  if (peers.front().port() == 0) {
    return fail(ErrorCode::kInvalidArgument, "the address needs the receiver's port, not 0");
  }
  std::optional<Error> first_error;
  for (const SocketAddress& peer : peers) {
    auto control = open_control(peer, device);
    if (control) {
      return std::make_unique<Session>(*manager_, waiter_, std::move(*control), "receiver",
                                       timeout_);
    }
    const ErrorCode code = control.error().code;
    if (code == ErrorCode::kCancelled || code == ErrorCode::kRefused) {
      return tl::unexpected(control.error());
    }
    if (!first_error) first_error = control.error();
  }
  return tl::unexpected(*first_error);
}

Result<> Dialer::aim_at(const SocketAddress& peer, Device device) {
  const rdma::Library* library = VERBENA_TRY(rdma::choose_library(device, peer));
  manager_ = VERBENA_TRY(rdma::Manager::open(*library));
  peer_ = peer;
  return {};
}

Result<> Dialer::turn_to(std::string_view address, Device device) {
  return aim_at(VERBENA_TRY(rdma::resolve(address)).front(), device);
}

Result<std::unique_ptr<rdma::MessageChannel>> Dialer::open_control(const SocketAddress& peer,
                                                                   Device device) {
  VERBENA_TRY(aim_at(peer, device));
  opened_ = Clock::now();
  return open_channel(Purpose::kControl, nullptr);
}

Result<> Dialer::widen(Session& session, std::size_t lanes) {
  session.add_return_path(VERBENA_TRY(open_channel(Purpose::kReturnPath, &session.control())));
  while (session.lanes().size() < lanes) {
    const Time deadline = Clock::now() + timeout_;
    auto lane = VERBENA_TRY(Connection::towards(*manager_, peer_, waiter_, deadline));
    VERBENA_TRY(lane->create_queues(session.domain(), 1, 1));
    VERBENA_TRY(connect(*lane, Purpose::kLane, &session.control(), deadline));
    session.add_lane(std::move(lane));
  }
  return {};
}

Result<std::unique_ptr<rdma::MessageChannel>> Dialer::open_channel(Purpose purpose,
                                                                   const Connection* control) {
  const Time deadline = Clock::now() + timeout_;
  auto connection = VERBENA_TRY(Connection::towards(*manager_, peer_, waiter_, deadline));
  auto channel = VERBENA_TRY(rdma::MessageChannel::create(
      std::move(connection), control != nullptr ? control->domain() : nullptr));
  VERBENA_TRY(connect(channel->connection(), purpose, control, deadline));
  return channel;
}

Result<> Dialer::connect(Connection& connection, Purpose purpose, const Connection* control,
                         Time deadline) {
  Result<> connected = connection.connect(encode(Greeting{purpose, migration_, link_number_}),
                                          waiter_, deadline, control);
  if (!connected && connected.error().code != ErrorCode::kRefused) return connected;

  const Result<Answer> answer = decode_answer(connection.answer());
  if (connected && answer == Answer::kAccepted) return {};
  const std::string reason = !answer                   ? answer.error().message
                             : answer == Answer::kBusy ? "it is busy with another migration"
                                                       : "it refused the connection";
  // A further connection is refused when the receiver has just given the migration up.
  return fail(control == nullptr ? ErrorCode::kRefused : ErrorCode::kPeerFailed,
              fmt::format("cannot migrate to {}: {}", peer_.text(), reason));
}

std::optional<Answer> Dialer::ask(std::uint32_t attempt, const rdma::Waiter& waiter,
                                  Time deadline) {
  const auto connection = Connection::towards(*manager_, peer_, waiter, deadline);
  if (!connection || !(*connection)->create_queues(nullptr, 1, 1)) return std::nullopt;
  // The answer comes as a rejection.
  std::ignore =
      (*connection)
          ->connect(encode(Greeting{Purpose::kQuestion, migration_, attempt}), waiter, deadline);
  const Result<Answer> answer = decode_answer((*connection)->answer());
  return answer ? std::optional(*answer) : std::nullopt;
}

std::optional<Answer> Dialer::reopen(std::unique_ptr<Session>& session, const rdma::Waiter& waiter,
                                     Time deadline) {
  auto control = Connection::towards(*manager_, peer_, waiter, deadline).and_then([](auto made) {
    return rdma::MessageChannel::create(std::move(made), nullptr);
  });
  if (!control) return std::nullopt;
  Connection& connection = (*control)->connection();
  const Result<> connected = connection.connect(
      encode(Greeting{Purpose::kResume, migration_, ++link_number_}), waiter, deadline);
  const Result<Answer> answer = decode_answer(connection.answer());
  if (!answer || connected.has_value() != (answer == Answer::kAccepted)) return std::nullopt;
  if (connected) {
    session =
        std::make_unique<Session>(*manager_, waiter_, std::move(*control), "receiver", timeout_);
  }
  return *answer;
}

}  // namespace verbena::migration
