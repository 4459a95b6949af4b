#pragma once

// How the processes that share an address talk to each other: on datagram sockets in the abstract
// namespace. A name there is free again as soon as its holder has died.

#include <functional>
#include <string>

#include "device/memory/pieces.hpp"
#include "device/os/reactor.hpp"

namespace verbena::device::roce {

// Sends one byte with the descriptor. If false, errno says why.
bool send_descriptor(int socket, int descriptor);
// Empty if none is there. `flags` are recvmsg's.
PrivateFd receive_descriptor(int socket, int flags = 0);

// Takes messages from this user's processes, and hands each to a function on a worker thread.
class Mailbox final : public Watcher {
 public:
  using Handler = std::function<void(Bytes message)>;

  // Null if the name is taken.
  static std::shared_ptr<Mailbox> open(const std::string& name, Handler handler);
  // False if nobody has the name. A full mailbox loses the message.
  static bool send(const std::string& name, Pieces message);
  Mailbox(PrivateFd socket, Handler handler)
      : handler_(std::move(handler)), socket_(std::move(socket)) {}

  // Frees the name at once. A message that has been read may still be handled.
  void close();
  void on_wake() override;

 private:
  const Handler handler_;
  std::mutex mutex_;  // Guards the socket.
  PrivateFd socket_;
};

}  // namespace verbena::device::roce
