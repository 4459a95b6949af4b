#pragma once

#include <netinet/tcp.h>
#include <sys/socket.h>

#include <list>
#include <mutex>
#include <thread>

#include <gtest/gtest.h>

#include "base/socket_address.hpp"
#include "base/unique_fd.hpp"
#include "rdma/address.hpp"

namespace verbena::test {

// Stands between the two ends on the software device's TCP link, so that a test can break it.
class Relay {
 public:
  explicit Relay(const std::string& target) : target_(rdma::resolve(target).value().front()) {
    const SocketAddress any_port = SocketAddress::loopback(AF_INET);
    EXPECT_EQ(bind(listener_.get(), any_port.get(), any_port.size()), 0);
    EXPECT_EQ(listen(listener_.get(), 64), 0);
    acceptor_ = std::jthread([this] {
      while (UniqueFd caller{accept4(listener_.get(), nullptr, nullptr, SOCK_CLOEXEC)}) {
        join(std::move(caller));
      }
    });
  }
  Relay(const Relay&) = delete;
  Relay& operator=(const Relay&) = delete;
  ~Relay() {
    shutdown(listener_.get(), SHUT_RDWR);
    cut();
  }

  [[nodiscard]] std::string address() const {
    return SocketAddress::local_end_of(listener_.get())->text();
  }

  // Ends every connection, and with `for_good` each later one too.
  void cut(bool for_good = true) {
    const std::scoped_lock lock(mutex_);
    is_cut_ = for_good;
    for (const Wire& wire : wires_) wire.cut();
    wires_.clear();
  }

 private:
  struct Wire {
    void cut() const {
      for (const UniqueFd& end : ends) shutdown(end.get(), SHUT_RDWR);
    }
    void carry(std::size_t from) const {
      std::vector<char> bytes(256 << 10);
      const int to = ends[1 - from].get();
      ssize_t size = 0;
      while ((size = recv(ends[from].get(), bytes.data(), bytes.size(), 0)) > 0) {
        send(to, bytes.data(), size, MSG_NOSIGNAL);
      }
      shutdown(to, SHUT_WR);
    }

    std::array<UniqueFd, 2> ends;
    std::array<std::jthread, 2> carriers;
  };

  void join(UniqueFd caller) {
    UniqueFd callee(socket(AF_INET, SOCK_STREAM | SOCK_CLOEXEC, 0));
    const std::scoped_lock lock(mutex_);
    if (is_cut_ || connect(callee.get(), target_.get(), target_.size()) != 0) return;
    Wire& wire = wires_.emplace_back(Wire{{std::move(caller), std::move(callee)}});
    for (const std::size_t from : {0, 1}) {
      const int yes = 1;
      setsockopt(wire.ends[from].get(), IPPROTO_TCP, TCP_NODELAY, &yes, sizeof yes);
      wire.carriers[from] = std::jthread([&wire, from] { wire.carry(from); });
    }
  }

  const SocketAddress target_;
  const UniqueFd listener_{socket(AF_INET, SOCK_STREAM | SOCK_CLOEXEC, 0)};
  std::mutex mutex_;  // Guards the next two.
  bool is_cut_ = false;
  std::list<Wire> wires_;
  std::jthread acceptor_;
};

}  // namespace verbena::test
