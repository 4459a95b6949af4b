#pragma once

// The two ends of a stream, from the connection to the outcome.

#include "session/acceptor.hpp"
#include "tunnel/stream.hpp"

namespace verbena::tunnel {

struct Call {
  std::string address;
  Hello hello;
  Time keep_trying_until;  // While no receiver answers.
  Stream::Open open;       // Called when the far end has opened its own.
};

Outcome send_stream(const Call& call, const Options& options, Traffic& traffic);

// Nothing if the sender went away before `open` was called.
std::optional<Outcome> receive_stream(session::Acceptor& acceptor, const rdma::Waiter& waiter,
                                      session::PendingConnection sender, const Hello& hello,
                                      const Stream::Open& open, Traffic& traffic);

}  // namespace verbena::tunnel
