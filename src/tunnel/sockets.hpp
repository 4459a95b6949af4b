#pragma once

// The ordinary sockets at the two ends of a tunnel.

#include <sys/stat.h>

#include <memory>
#include <string>
#include <vector>

#include "base/socket_address.hpp"
#include "base/unique_fd.hpp"
#include "rdma/waiter.hpp"
#include "tunnel/local_end.hpp"

namespace verbena::tunnel {

// unix:PATH or tcp:HOST:PORT
struct LocalAddress {
  // Looks a host's name up.
  static Expected<LocalAddress> parse(std::string_view text);

  std::string text;
  std::string path;  // One of these two is empty.
  std::vector<SocketAddress> hosts;
};

class SocketListener {
 public:
  // A unix socket gets these permissions. It replaces a socket that nobody listens on, but no other
  // file, and is removed at the end.
  static Expected<std::unique_ptr<SocketListener>> open(const LocalAddress& address, mode_t mode);

  SocketListener() = default;
  SocketListener(const SocketListener&) = delete;
  SocketListener& operator=(const SocketListener&) = delete;
  ~SocketListener();

  // With the port that was taken.
  [[nodiscard]] const std::string& address() const { return address_; }
  [[nodiscard]] int fd() const { return socket_.get(); }
  // Empty if none is waiting.
  [[nodiscard]] Expected<UniqueFd> accept() const;

 private:
  UniqueFd socket_;
  std::string address_;
  std::string path_;
  ino_t inode_ = 0;
};

// Waits while the listener's backlog is full.
Expected<UniqueFd> connect_to(const LocalAddress& address, const rdma::Waiter& waiter,
                              Time deadline);

// Passes a half-close on. Until then, closing a TCP socket resets it, even if we are killed, so
// that its program cannot take a broken stream for a whole one.
LocalEnd local_end_for(int socket, std::string name);

}  // namespace verbena::tunnel
