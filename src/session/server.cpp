#include "session/server.hpp"

#include <fmt/format.h>

#include "base/thread.hpp"
#include "base/try.hpp"
#include "errors/guarded.hpp"

namespace verbena::session {
namespace {

constexpr std::size_t kLobbySize = 64;

}  // namespace

Expected<> Server::run(const Introduction& introduction, const rdma::RequestFilter& is_foreign) {
  const auto waiter = VERBENA_TRY(rdma::Waiter::create(acceptor_.options().cancel));
  const auto is_for_a_thread = [&](const rdma::Request& request) {
    return is_foreign(request) || find_owner_of(request) != nullptr;
  };
  Acceptor::Lobby lobby{kLobbySize};
  std::string complaint;
  while (waiter->check_cancelled()) {
    const Expected<> taken = guarded([&] {
      return acceptor_.await_next(lobby, *waiter, introduction, is_for_a_thread)
          .and_then(std::bind_front(&Server::take, this));
    });
    if (taken) complaint.clear();
    if (taken || !waiter->check_cancelled()) continue;

    const auto& log = acceptor_.options().on_log;
    if (std::exchange(complaint, taken.error().message) != taken.error().message && log) {
      log(complaint);
    }
    if (taken.error().code == ErrorCode::kRefused) continue;
    // A shortage may pass when a sender leaves.
    waiter->wait({}, Clock::now() + Reconnection::kRestAfterShortage);
    clear_seats();
  }
  clients_.clear();
  return {};
}

Server::Client* Server::find_owner_of(const rdma::Request& request) {
  const std::optional<Greeting> greeting = decode_greeting(request.private_data);
  const auto owner = std::ranges::find_if(clients_, [&](const Client& client) {
    if (greeting) return client.session == greeting->session;
    return client.host == request.peer.ip_text() && client.seat.expects_requests &&
           !client.has_left;
  });
  return owner != clients_.end() ? &*owner : nullptr;
}

Expected<> Server::take(Sender sender) {
  clear_seats();
  if (auto* request = std::get_if<rdma::Request>(&sender)) {
    if (const Client* owner = find_owner_of(*request)) {
      owner->seat.acceptor->manager().forward(std::move(*request));
      owner->seat.waiter->wake();
      return {};
    }
    // Its session has just ended, and the acceptor has the record now.
    if (decode_greeting(request->private_data)) {
      acceptor_.manager().forward(std::move(*request));
      return {};
    }
  }
  return seat(sender).map_error([&](Failure failure) {
    if (const auto* newcomer = std::get_if<PendingConnection>(&sender)) {
      refuse(*newcomer, failure.message);
    }
    failure.message = "turned away a sender: " + failure.message;
    return failure;
  });
}

Expected<> Server::seat(Sender& sender) {
  if (clients_.size() == most_senders_) {
    return fail(ErrorCode::kRefused,
                fmt::format("the receiver serves at most {} at once", most_senders_));
  }
  std::list<Client> made(1);
  Client& client = made.front();
  client.seat.acceptor = VERBENA_TRY(acceptor_.branch());
  client.seat.waiter = VERBENA_TRY(rdma::Waiter::create(acceptor_.options().cancel));
  const rdma::ConnectionManager& manager = client.seat.acceptor->manager();
  if (const auto* newcomer = std::get_if<PendingConnection>(&sender)) {
    client.session = newcomer->session;
    VERBENA_TRY(newcomer->control->connection().move_to(manager));
  } else {
    const auto& request = std::get<rdma::Request>(sender);
    client.host = request.peer.ip_text();
    VERBENA_TRY(manager.take_over(*request.id));
  }
  client.thread = start_thread("verbena-serve", [this, &client, own = std::move(sender)]() mutable {
    // Without memory even for its report, the sender just sees its connection close.
    std::ignore = guarded([&] { return serve_(client.seat, std::move(own)), Expected<>(); });
    client.has_left = true;
  });
  clients_.splice(clients_.end(), made);
  return {};
}

void Server::clear_seats() {
  clients_.remove_if([this](Client& client) {
    if (!client.has_left) return false;
    client.thread.join();
    acceptor_.take_records(*client.seat.acceptor);
    return true;
  });
}

}  // namespace verbena::session
