#pragma once

// Waiting for descriptors, and peers in other processes.

#include <poll.h>
#include <sys/prctl.h>
#include <sys/socket.h>
#include <sys/wait.h>

#include <csignal>
#include <filesystem>
#include <functional>

#include "device/node.hpp"

namespace conformance {

inline bool is_readable(int fd, std::chrono::milliseconds time = kDeadline) {
  pollfd watched{fd, POLLIN};
  return TEMP_FAILURE_RETRY(poll(&watched, 1, static_cast<int>(time.count()))) == 1;
}

// Takes the next asynchronous event, and acknowledges it.
inline ibv_async_event next_event(ibv_context* context) {
  must(!is_readable(context->async_fd), "waiting for an asynchronous event");
  ibv_async_event event{};
  must(ibv_get_async_event(context, &event));
  ibv_ack_async_event(&event);
  return event;
}

inline std::size_t entries_in(const char* folder) {
  return std::distance(std::filesystem::directory_iterator(folder), {});
}

// One end of a conversation between a test and its child.
struct Line {
  template <class T>
  void say(const T& value) const {
    must(send(fd, &value, sizeof value, MSG_NOSIGNAL) != sizeof value, "telling the other process");
  }
  template <class T = bool>
  T hear() const {
    T value{};
    must(!is_readable(fd, 3 * kDeadline) || recv(fd, &value, sizeof value, 0) != sizeof value,
         "hearing the other process");
    return value;
  }

  int fd = -1;
};

// Runs `body` in a forked child, whose failed expectations fail `succeeds`.
class Child : public Line {
 public:
  explicit Child(const std::function<void(const Line&)>& body) {
    std::array<int, 2> ends{};
    must(socketpair(AF_UNIX, SOCK_SEQPACKET | SOCK_CLOEXEC, 0, ends.data()));
    std::fflush(nullptr);
    pid_ = fork();
    must(pid_ < 0, "fork");
    close(ends[pid_ == 0 ? 0 : 1]);
    fd = ends[pid_ == 0 ? 1 : 0];
    if (pid_ != 0) return;
    prctl(PR_SET_PDEATHSIG, SIGKILL);
    EXPECT_NO_THROW(body(*this));
    std::fflush(nullptr);
    _exit(testing::Test::HasFailure() ? 1 : 0);
  }
  Child(const Child&) = delete;
  Child& operator=(const Child&) = delete;
  ~Child() {
    kill();
    close(fd);
  }

  void kill() {
    if (pid_ != 0) ::kill(pid_, SIGKILL);
    if (pid_ != 0) succeeds();
  }
  void stop() const {
    ::kill(pid_, SIGSTOP);
    waitpid(pid_, nullptr, WUNTRACED);
  }
  bool succeeds() {
    int status = -1;
    waitpid(std::exchange(pid_, 0), &status, 0);
    return status == 0;
  }

 private:
  pid_t pid_ = 0;
};

// Connects by hand to the node at the other end of the line.
inline Card meet(const Node& node, const Line& line, const Tuning& tuning = {}) {
  line.say(node.card());
  const auto peer = line.hear<Card>();
  connect(node.qp.get(), peer, tuning);
  line.say(true);
  line.hear();
  return peer;
}

}  // namespace conformance
