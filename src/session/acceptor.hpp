#pragma once

#include <deque>
#include <memory>
#include <optional>
#include <string_view>
#include <variant>
#include <vector>

#include "migration/protocol/handover.hpp"
#include "session/connection_group.hpp"
#include "session/credentials.hpp"
#include "verbena/options.hpp"

namespace verbena::migration {

// A connection that is saying who it is. It becomes the sender once it has listed its regions.
struct PendingConnection {
  MigrationId migration{};
  Time since;
  std::unique_ptr<rdma::MessageChannel> control;
  std::unique_ptr<Handshake> handshake;  // Until it has given `credentials`.
  Credentials credentials;
  std::optional<Hello> hello;
  std::vector<RegionEntry> regions;
  std::uint64_t total_size = 0;
};

// The listening address. It lets one sender in at a time, turns everyone else away, and answers
// questions about recent handovers. Nothing that a stranger does makes it fail or wait.
class Acceptor {
 public:
  // A further connection of the migration in hand, which has proved that it is one.
  struct Addition {
    Greeting greeting;
    std::unique_ptr<rdma::Connection> connection;
  };

  explicit Acceptor(Options options) : options_(std::move(options)) {}
  // It may be opened again elsewhere, while it has no connection. A failure changes nothing.
  Result<> open(std::string_view address);

  // Between migrations, to change the hooks and the token. Returns the options as they were.
  Options exchange_options(Options options) { return std::exchange(options_, std::move(options)); }

  [[nodiscard]] const Options& options() const { return options_; }
  [[nodiscard]] const SocketAddress& address() const { return address_; }
  [[nodiscard]] rdma::ConnectionManager& manager() const { return *manager_; }

  // A device that has no descriptor or memory for a sender's connection cannot tell us of it, so
  // this looks.
  static Result<> check_room();
  // A request that `is_wanted` recognises is handed over as it came. Fails only when cancelled, or
  // at once for lack of those.
  Result<std::variant<PendingConnection, rdma::Request>> await_sender(
      const rdma::Waiter& waiter, const rdma::RequestFilter& is_wanted);
  // The record from which questions about this migration are answered. The reference holds until
  // the next call.
  DestinationHandover& open_record(const MigrationId& migration,
                                   const Credentials& credentials = {});
  // While `current` is in hand: deals with the requests that the manager has queued, and returns
  // the next that wants to join it.
  std::optional<Addition> serve(const MigrationId& current);

 private:
  struct Record {
    MigrationId migration;
    Credentials credentials;
    DestinationHandover handover;
    std::uint32_t last_serial = 0;
  };
  struct ConnectRequest {
    Greeting greeting;
    rdma::Request request;
  };

  std::optional<ConnectRequest> next_request(const rdma::RequestFilter& is_eligible = {});
  std::optional<Answer> objection_to(const Greeting& greeting);
  bool is_repeated(const Greeting& greeting);
  std::optional<Answer> answer_to(const Greeting& greeting);
  Record* find_record(const MigrationId& migration);
  void admit(ConnectRequest request, std::deque<PendingConnection>& callers);
  std::optional<PendingConnection> listen_to(std::deque<PendingConnection>& callers);
  const Credentials& credentials_for(const Greeting& greeting);
  void reject(ConnectRequest request, Answer answer);
  void turn_away(ConnectRequest request, Answer answer);
  void notice(const SocketAddress& peer, std::string_view why) const;

  Options options_;
  const Credentials shared_{End::kDestination, options_};
  std::unique_ptr<rdma::ConnectionManager> manager_;
  SocketAddress address_;
  std::deque<Record> records_;
};

}  // namespace verbena::migration
