#pragma once

#include <netinet/tcp.h>
#include <sys/socket.h>

#include <functional>
#include <list>
#include <mutex>
#include <thread>

#include <gtest/gtest.h>

#include "base/socket_address.hpp"
#include "base/unique_fd.hpp"
#include "migration/trip.hpp"
#include "rdma/address.hpp"

namespace verbena::test {

// Stands between the two ends on the software device's TCP link, so that a test can break it.
class Relay {
 public:
  struct Passage {
    std::size_t wire = 0;  // Connections count from 0.
    bool is_from_caller = false;
    std::string bytes;
  };
  // Sees all that passes, one call at a time, and may change it.
  using Tap = std::function<void(Passage&)>;

  explicit Relay(const std::string& target, Tap tap = {})
      : target_(rdma::resolve(target).value().front()), tap_(std::move(tap)) {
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

    std::array<UniqueFd, 2> ends;
    std::array<std::jthread, 2> carriers;
  };

  void carry(const Wire& wire, std::size_t number, std::size_t from) {
    std::vector<char> bytes(256 << 10);
    const int to = wire.ends[1 - from].get();
    ssize_t size = 0;
    while ((size = recv(wire.ends[from].get(), bytes.data(), bytes.size(), 0)) > 0) {
      Passage passage{number, from == 0, std::string(bytes.data(), size)};
      if (const std::scoped_lock lock(tapping_); tap_) tap_(passage);
      send(to, passage.bytes.data(), passage.bytes.size(), MSG_NOSIGNAL);
    }
    shutdown(to, SHUT_WR);
  }

  void join(UniqueFd caller) {
    UniqueFd callee(socket(AF_INET, SOCK_STREAM | SOCK_CLOEXEC, 0));
    const std::scoped_lock lock(mutex_);
    if (is_cut_ || connect(callee.get(), target_.get(), target_.size()) != 0) return;
    Wire& wire = wires_.emplace_back(Wire{{std::move(caller), std::move(callee)}});
    for (const std::size_t from : {0, 1}) {
      const int yes = 1;
      setsockopt(wire.ends[from].get(), IPPROTO_TCP, TCP_NODELAY, &yes, sizeof yes);
      wire.carriers[from] =
          std::jthread([this, &wire, number = joined_, from] { carry(wire, number, from); });
    }
    ++joined_;
  }

  const SocketAddress target_;
  const UniqueFd listener_{socket(AF_INET, SOCK_STREAM | SOCK_CLOEXEC, 0)};
  const Tap tap_;
  std::mutex tapping_;
  std::mutex mutex_;  // Guards the next three.
  std::size_t joined_ = 0;
  bool is_cut_ = false;
  std::list<Wire> wires_;
  std::jthread acceptor_;
};

struct RelayedTrip : Trip {
  explicit RelayedTrip(Mode mode, std::chrono::milliseconds timeout = 20s) : Trip(mode) {
    send_options.device = receive_options.device = Device::kSoft;
    send_options.timeout = receive_options.timeout = timeout;
    listen_at = "127.0.0.1:0";
    detour = [this](const std::string& address) { return relay.emplace(address, tap).address(); };
  }

  // Breaks the link the first time that it is called.
  void cut_once() {
    if (!has_cut.exchange(true)) relay->cut(false);
  }

  Relay::Tap tap;
  std::optional<Relay> relay;
  std::atomic<bool> has_cut = false;
};

}  // namespace verbena::test
