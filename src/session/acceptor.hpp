#pragma once

#include <deque>
#include <functional>
#include <memory>
#include <optional>
#include <string_view>
#include <variant>
#include <vector>

#include "session/connection_group.hpp"
#include "session/credentials.hpp"
#include "verbena/options.hpp"

namespace verbena::session {

// Takes a sender's first messages, one at a time, and returns true once they are complete. Each
// pending connection has a copy of its own. The sender is shown an error of ErrorCode::kRefused.
using Introduction = std::function<Expected<bool>(std::span<const std::byte> message)>;
// Answers a question about a session, or a request to resume it, in place of a connection.
using Responder = std::function<std::optional<Answer>(const Greeting& greeting)>;

// A connection that is saying who it is. It becomes the sender once it has introduced itself.
struct PendingConnection {
  SessionId session{};
  Terms terms;
  Time since;
  std::unique_ptr<rdma::MessageChannel> control;
  std::unique_ptr<Handshake> handshake;  // Until it has given `credentials`.
  Credentials credentials;
  Introduction introduction;
};

// Tells it why it is not let in, if it is past its handshake.
void refuse(const PendingConnection& newcomer, std::string_view why);

// One of our own protocol, or a request of another.
using Sender = std::variant<PendingConnection, rdma::Request>;

// The listening address. It lets one sender in at a time, turns everyone else away, and answers
// questions about recent sessions. Nothing that a stranger does makes it fail or wait.
class Acceptor {
 public:
  // A further connection of the session in hand, which has proved that it is one.
  struct Addition {
    Greeting greeting;
    std::unique_ptr<rdma::Connection> connection;
  };

  explicit Acceptor(Options options, Support support = kSupport)
      : options_(std::move(options)), support_(support) {}
  // It may be opened again elsewhere, while it has no connection. A failure changes nothing.
  Expected<> open(std::string_view address);

  // Between sessions, to change the hooks and the token. Returns the options as they were.
  Options exchange_options(Options options) { return std::exchange(options_, std::move(options)); }

  [[nodiscard]] const Options& options() const { return options_; }
  [[nodiscard]] const SocketAddress& address() const { return address_; }
  [[nodiscard]] rdma::ConnectionManager& manager() const { return *manager_; }

  // A device that has no descriptor or memory for a sender's connection cannot tell us of it, so
  // this looks.
  static Expected<> check_room();
  // A request that `is_wanted` recognises is handed over as it came. Fails only when cancelled, or
  // at once for lack of those.
  Expected<Sender> await_sender(const rdma::Waiter& waiter, const Introduction& introduction,
                                const rdma::RequestFilter& is_wanted);

  // These three are for a Server. The first is as `await_sender`, but keeps the others waiting.
  struct Lobby {
    std::size_t capacity;  // Past it, the one that has had the longest to speak is dropped.
    std::deque<PendingConnection> pending;
  };
  Expected<Sender> await_next(Lobby& lobby, const rdma::Waiter& waiter,
                              const Introduction& introduction,
                              const rdma::RequestFilter& is_wanted);
  // An acceptor for another thread, which hears only the requests forwarded to its manager.
  [[nodiscard]] Expected<std::unique_ptr<Acceptor>> branch() const;
  // Answers from now on for the sessions that a branch has had.
  void take_records(Acceptor& branch);
  // From now on `responder` answers for this session, also after its end, until many more have
  // come.
  void remember(const SessionId& id, const Credentials& credentials, Responder responder);
  // While `current` is in hand: deals with the requests that the manager has queued, and returns
  // the next that wants to join it.
  std::optional<Addition> serve(const SessionId& current);
  Expected<> accept(rdma::Connection& connection, const Greeting& greeting);

 private:
  struct Record {
    SessionId session;
    Credentials credentials;
    Responder responder;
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
  Record* find_record(const SessionId& id);
  void admit(ConnectRequest request, const Introduction& introduction, Lobby& lobby);
  std::optional<PendingConnection> listen_to(std::deque<PendingConnection>& pending);
  const Credentials& credentials_for(const Greeting& greeting);
  Bytes reply_to(const Greeting& greeting, Answer answer);
  void reject(ConnectRequest request, Answer answer);
  void turn_away(ConnectRequest request, Answer answer);
  void notice(const SocketAddress& peer, std::string_view why);

  Options options_;
  const Support support_;
  const Credentials shared_{End::kReceiver, options_};
  std::unique_ptr<rdma::ConnectionManager> manager_;
  SocketAddress address_;
  std::deque<Record> records_;
  Time notices_paid_until_;
  std::uint64_t notices_left_out_ = 0;
};

}  // namespace verbena::session
