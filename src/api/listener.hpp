#pragma once

#include <mutex>

#include "session/acceptor.hpp"
#include "verbena/destination.hpp"

namespace verbena {

// The acceptor of a Receiver, and whose turn it is to use it.
class Receiver::Listener {
 public:
  explicit Listener(Options options) : acceptor_(std::move(options)) {}
  Result<> open(std::string_view address);
  [[nodiscard]] std::string address() const;

  // Takes the turn, and returns the receiver's options.
  Result<Options> claim();
  void release();
  // In the turn: lets a sender in, and gives it to the protocol that it speaks. `options` differ
  // from the receiver's in their hooks and token at most.
  Report receive(const Destination& destination, Options options);

 private:
  Result<Report> await_and_take(const Destination& destination);

  session::Acceptor acceptor_;  // It belongs to whoever has the turn.
  mutable std::mutex mutex_;    // Guards the rest.
  bool is_claimed_ = false;
  std::string address_;
};

}  // namespace verbena
