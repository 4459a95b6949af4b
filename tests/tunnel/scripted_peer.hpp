#pragma once

#include <sys/mman.h>
#include <unistd.h>

#include <future>

#include "base/unique_fd.hpp"
#include "session/outgoing_session.hpp"
#include "tunnel/roles.hpp"

namespace verbena::tunnel::test {

// A real far end that writes to a file, and a near end that says what it is told to.
class ScriptedPeer {
 public:
  ScriptedPeer() {
    require(acceptor_.open("127.0.0.1:0"));
    outcome_ = std::async(std::launch::async, [this] { return receive(); });
    require(session_.open(acceptor_.address().text()));
    say(encode(Hello{Hello::Kind::kPipe}));
    while (!session_.connections().receive(Time::max()).value()) continue;
    say(encode(Ack()));
  }
  ScriptedPeer(const ScriptedPeer&) = delete;
  ScriptedPeer& operator=(const ScriptedPeer&) = delete;
  ~ScriptedPeer() { cancel_.request_stop(); }

  void say(Bytes message) { session_.connections().send(std::move(message)); }

  // Returns when the far end has acknowledged that much, or has stopped.
  void await_ack(std::uint64_t position, Clock::duration patience = std::chrono::minutes(1)) {
    for (const Time deadline = Clock::now() + patience; Clock::now() < deadline;) {
      const auto message = session_.connections().receive(deadline);
      if (!message || *message == encode(Ack{position})) return;
    }
  }

  // Says Close, and waits for the far end to finish.
  Report finish() {
    say(session::encode(session::Close()));
    while (session_.connections().receive(Clock::now() + std::chrono::milliseconds(1)) &&
           outcome_.wait_for(std::chrono::seconds(0)) != std::future_status::ready) {
    }
    // After a break, it would wait for us to come back.
    session_.disconnect({}, false);
    cancel_.request_stop();
    const std::optional<Outcome> outcome = outcome_.get();
    return outcome ? outcome->report : Report();
  }

  [[nodiscard]] std::string written() const {
    std::string text(lseek(file_.get(), 0, SEEK_END), '\0');
    text.resize(pread(file_.get(), text.data(), text.size(), 0));
    return text;
  }

 private:
  static void require(const Expected<>& done) {
    if (!done) throw std::runtime_error(done.error().message);
  }

  std::optional<Outcome> receive() {
    const auto waiter = rdma::Waiter::create(options_.cancel).value();
    auto sender = acceptor_.await_sender(*waiter, Introduction{{Hello::Kind::kPipe}},
                                         [](const rdma::Request&) { return false; });
    Traffic traffic(0, {});
    return receive_stream(
        acceptor_, *waiter, std::get<session::PendingConnection>(std::move(sender.value())),
        Hello{Hello::Kind::kPipe},
        [this]() -> Expected<LocalEnd> { return LocalEnd{.output = file_.get()}; }, traffic);
  }

  std::stop_source cancel_;
  const Options options_{.device = Device::kSoft, .cancel = cancel_.get_token()};
  const UniqueFd file_{memfd_create("output", MFD_CLOEXEC)};
  session::Acceptor acceptor_{options_};
  const std::unique_ptr<rdma::Waiter> waiter_ = rdma::Waiter::create({}).value();
  session::OutgoingSession session_{*waiter_, options_};
  std::future<std::optional<Outcome>> outcome_;
};

inline Bytes chunk(std::uint64_t position, std::string_view text) {
  const std::span bytes = std::as_bytes(std::span(text));
  return encode(Chunks{{Chunk{.position = position, .bytes = {bytes.begin(), bytes.end()}}}});
}

}  // namespace verbena::tunnel::test
