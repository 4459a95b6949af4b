#include "tunnel/tunnel.hpp"

#include <future>
#include <list>

#include <fmt/format.h>

#include "base/thread.hpp"
#include "base/try.hpp"
#include "errors/guarded.hpp"
#include "rdma/address.hpp"
#include "rdma/exposure.hpp"
#include "session/server.hpp"
#include "tunnel/roles.hpp"
#include "tunnel/sockets.hpp"

namespace verbena::tunnel {
namespace {

// A key protects only the stretch between the two tunnels.
Expected<LocalAddress> private_address(std::string_view text, const Options& options) {
  LocalAddress address = VERBENA_TRY(LocalAddress::parse(text));
  if (options.insecure || std::ranges::all_of(address.hosts, &SocketAddress::is_loopback)) {
    return address;
  }
  return fail(ErrorCode::kInvalidArgument,
              fmt::format("{} is beyond loopback, where no key protects its connections; use a "
                          "unix socket or loopback, or give `insecure`",
                          text));
}

Options numbered(Options options, std::uint64_t number) {
  options.on_log = [log = std::move(options.on_log), number](const std::string& line) {
    if (log) log(fmt::format("connection {}: {}", number, line));
  };
  return options;
}

class NearEnd {
 public:
  NearEnd(const Settings& settings, Traffic& traffic) : settings_(settings), traffic_(traffic) {}

  Expected<> serve() {
    const LocalAddress from = VERBENA_TRY(private_address(settings_.from, options_));
    const SocketAddress to = VERBENA_TRY(rdma::resolve(settings_.to)).front();
    VERBENA_TRY(rdma::check_exposure(to, options_, Protocol::kVerbena));
    if (to.port() == 0)
      return fail(ErrorCode::kInvalidArgument, "TO needs the far end's port, not 0");
    const auto waiter = VERBENA_TRY(rdma::Waiter::create(options_.cancel));
    const auto listener = VERBENA_TRY(SocketListener::open(from, settings_.socket_mode));
    settings_.on_listening(listener->address());

    while (waiter->check_cancelled()) {
      waiter->wait(std::array{listener->fd()}, Time::max());
      connections_.remove_if([](const Connection& it) { return it.has_ended.load(); });
      const Expected<> taken = guarded([&] { return take(*listener); });
      if (taken) continue;
      if (options_.on_log) options_.on_log(taken.error().message);
      if (taken.error().code != ErrorCode::kSystem) continue;
      waiter->wait({}, Clock::now() + session::Reconnection::kRestAfterShortage);
    }
    return {};
  }

 private:
  struct Connection {
    UniqueFd socket;
    std::atomic<bool> has_ended = false;
    std::jthread thread;
  };

  Expected<> take(const SocketListener& listener) {
    std::list<Connection> made(1);
    Connection& connection = made.front();
    connection.socket = VERBENA_TRY(listener.accept());
    if (!connection.socket) return {};
    LocalEnd end = local_end_for(connection.socket.get(), "the program on " + listener.address());
    if (connections_.size() == kMaxConnections) {
      return fail(
          ErrorCode::kRefused,
          fmt::format("closed a new connection: at most {} are open at once", kMaxConnections));
    }

    std::promise<void> opened;
    std::shared_future<void> its_turn = opened.get_future();
    // NOLINTNEXTLINE(clang-analyzer-cplusplus.NewDeleteLeaks): the thread owns the promise.
    connection.thread = start_thread(
        "verbena-tunnel", [this, &connection, end = std::move(end), number = ++count_,
                           before = last_opened_, opened = std::move(opened)]() mutable {
          std::ignore = guarded([&] {
            return carry(connection, end, number, before, std::move(opened)), Expected<>();
          });
          connection.socket.reset();
          connection.has_ended = true;
        });
    last_opened_ = std::move(its_turn);
    connections_.splice(connections_.end(), made);
    return {};
  }

  // Programs tell their connections apart by their order. So each waits until the one before has
  // been made at the far end, or has failed.
  void carry(Connection& connection, const LocalEnd& end, std::uint64_t number,
             const std::shared_future<void>& before, std::promise<void> opened) {
    const auto open = [&]() -> Expected<LocalEnd> { return opened.set_value(), end; };
    const Call call{settings_.to, {Hello::Kind::kTunnel}, Clock::now() + options_.timeout, open};
    settings_.on_begin();
    if (before.valid()) before.wait();
    const Outcome outcome = send_stream(call, numbered(options_, number), traffic_);
    connection.socket.reset();
    settings_.on_end(number, outcome);
  }

  const Settings& settings_;
  const Options& options_ = settings_.options;
  Traffic& traffic_;
  std::uint64_t count_ = 0;
  std::shared_future<void> last_opened_;
  std::list<Connection> connections_;  // Only the thread in `serve` changes the list.
};

Expected<> serve_far_end(const Settings& settings, Traffic& traffic) {
  const Options& options = settings.options;
  const LocalAddress to = VERBENA_TRY(private_address(settings.to, options));
  if (!to.hosts.empty() && to.hosts.front().port() == 0) {
    return fail(ErrorCode::kInvalidArgument, "TO needs the program's port, not 0");
  }
  session::Acceptor acceptor(options);
  VERBENA_TRY(acceptor.open(settings.from));
  settings.on_listening("rdma:" + acceptor.address().text());

  std::atomic<std::uint64_t> count = 0;
  const auto carry = [&](session::Server::Seat& seat, session::Sender sender) {
    const std::uint64_t number = ++count;
    seat.acceptor->exchange_options(numbered(options, number));
    UniqueFd socket;
    const auto open = [&]() -> Expected<LocalEnd> {
      settings.on_begin();
      socket = VERBENA_TRY(connect_to(to, *seat.waiter, Clock::now() + options.timeout));
      return local_end_for(socket.get(), "the program on " + to.text);
    };
    auto& caller = std::get<session::PendingConnection>(sender);
    const Hello hello = caller.introduction.target<Introduction>()->hello;
    const std::optional<Outcome> outcome =
        receive_stream(*seat.acceptor, *seat.waiter, std::move(caller), hello, open, traffic);
    socket.reset();
    if (outcome) settings.on_end(number, *outcome);
  };
  return session::Server(acceptor, kMaxConnections, carry)
      .run(Introduction{{Hello::Kind::kTunnel}}, [](const rdma::Request&) { return false; });
}

}  // namespace

Expected<> serve(const Settings& settings, Traffic& traffic) {
  const bool is_far_end = settings.from.starts_with("rdma:");
  if (is_far_end == settings.to.starts_with("rdma:")) {
    return fail(
        ErrorCode::kInvalidArgument,
        "one of FROM and TO must be rdma:HOST:PORT, and the other unix:PATH or tcp:HOST:PORT");
  }
  return guarded([&] {
    return is_far_end ? serve_far_end(settings, traffic) : NearEnd(settings, traffic).serve();
  });
}

}  // namespace verbena::tunnel
