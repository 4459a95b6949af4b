#pragma once

#include <atomic>
#include <list>
#include <thread>

#include "session/acceptor.hpp"

namespace verbena::session {

// Serves several senders side by side on one address.
//
// Each gets a thread, and a branch of the acceptor. The server forwards to that branch the requests
// that name the sender's session, so the thread works as if it had the address to itself.
class Server {
 public:
  // What a sender's thread works with.
  struct Seat {
    std::unique_ptr<Acceptor> acceptor;
    std::unique_ptr<rdma::Waiter> waiter;
    // A sender of another protocol has no session. Until its thread clears this, it gets every
    // request of that protocol from its host.
    std::atomic<bool> expects_requests = true;
  };
  using Serve = std::function<void(Seat& seat, Sender sender)>;

  // It refuses senders beyond `most_senders`.
  Server(Acceptor& acceptor, std::size_t most_senders, Serve serve)
      : acceptor_(acceptor), most_senders_(most_senders), serve_(std::move(serve)) {}

  // Returns when the acceptor's options are cancelled, and the threads have ended.
  Expected<> run(const Introduction& introduction, const rdma::RequestFilter& is_foreign);

 private:
  struct Client {
    std::optional<SessionId> session;
    std::string host;  // If it has no session.
    Seat seat;
    std::atomic<bool> has_left = false;
    std::jthread thread;
  };

  Client* find_owner_of(const rdma::Request& request);
  Expected<> take(Sender sender);
  Expected<> seat(Sender& sender);
  void clear_seats();

  Acceptor& acceptor_;
  const std::size_t most_senders_;
  const Serve serve_;
  std::list<Client> clients_;  // Only the thread in `run` changes the list.
};

}  // namespace verbena::session
