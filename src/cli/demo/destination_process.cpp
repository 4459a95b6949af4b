#include "cli/demo/destination_process.hpp"

#include <poll.h>
#include <spawn.h>
#include <sys/socket.h>
#include <sys/wait.h>

#include <array>
#include <csignal>
#include <cstring>

#include <fmt/format.h>

#include "base/system_error.hpp"
#include "cli/process.hpp"

namespace verbena::cli::demo {
namespace {

constexpr std::string_view kNoKey = "none";

// Returns an errno value. In a group of its own the child does not get the terminal's Ctrl-C, so
// the source alone decides what follows from it.
int spawn_self(pid_t& id, const std::vector<std::string>& words, int input) {
  posix_spawn_file_actions_t actions;
  posix_spawn_file_actions_init(&actions);
  posix_spawn_file_actions_adddup2(&actions, input, STDIN_FILENO);
  posix_spawnattr_t attributes;
  posix_spawnattr_init(&attributes);
  posix_spawnattr_setflags(&attributes, POSIX_SPAWN_SETPGROUP);
  const int error = posix_spawn(&id, "/proc/self/exe", &actions, &attributes,
                                argument_vector(words).data(), environ);
  posix_spawnattr_destroy(&attributes);
  posix_spawn_file_actions_destroy(&actions);
  return error;
}

}  // namespace

bool tell_source(News news, std::string_view text) {
  const std::string message = fmt::format("{}{}", static_cast<char>(news), text);
  return ::send(STDIN_FILENO, message.data(), message.size(), MSG_NOSIGNAL) > 0;
}

Result<std::optional<Key>> key_from_source() {
  std::array<char, 256> message{};
  recv(STDIN_FILENO, message.data(), message.size() - 1, MSG_DONTWAIT);
  if (message.data() == kNoKey) return std::nullopt;
  return Key::parse(message.data());
}

DestinationProcess::~DestinationProcess() {
  if (id_ == 0) return;
  kill(id_, SIGKILL);
  waitpid(id_, nullptr, 0);
}

Result<> DestinationProcess::start(std::vector<std::string> words, const std::optional<Key>& key) {
  const auto cannot = [](int error) {
    return fail(ErrorCode::kSystem, "cannot start the destination process: " + error_text(error));
  };
  std::array<int, 2> ends{};
  if (socketpair(AF_UNIX, SOCK_SEQPACKET | SOCK_CLOEXEC, 0, ends.data()) != 0) return cannot(errno);
  socket_.reset(ends[0]);
  const UniqueFd other_end(ends[1]);
  const std::string key_text = key ? key->text() : std::string(kNoKey);
  if (::send(socket_.get(), key_text.data(), key_text.size(), 0) < 0) return cannot(errno);

  std::signal(SIGCHLD, SIG_DFL);  // If it were ignored, the child's id could pass to a stranger.
  words.insert(words.begin() + 2, kDestinationOption);
  if (const int error = spawn_self(id_, words, other_end.get()); error != 0) {
    return cannot_start_process(error);
  }
  return {};
}

Result<std::string> DestinationProcess::await(News expected, const std::stop_token& cancel) {
  return wait_for_input(socket_.get(), cancel).and_then([&]() -> Result<std::string> {
    std::array<char, 16384> message{};
    const ssize_t size = recv(socket_.get(), message.data(), message.size(), 0);
    if (size <= 0) return tl::unexpected(reap());
    std::string text(message.begin() + 1, message.begin() + size);
    if (message.front() == static_cast<char>(expected)) return text;
    return fail(ErrorCode::kPeerFailed, "at the destination: " + text);
  });
}

std::optional<Error> DestinationProcess::death(std::chrono::milliseconds patience) {
  char letter = 0;
  if (!wait_for_input(socket_.get(), patience)) return std::nullopt;
  if (recv(socket_.get(), &letter, 1, MSG_PEEK) > 0) return std::nullopt;
  return reap();
}

Error DestinationProcess::reap() {
  int status = 0;
  waitpid(std::exchange(id_, 0), &status, 0);
  return {ErrorCode::kPeerFailed,
          WIFSIGNALED(status)
              ? fmt::format("the destination process died: {}", strsignal(WTERMSIG(status)))
              : fmt::format("the destination process ended with status {}", WEXITSTATUS(status))};
}

bool wait_for_input(int fd, std::chrono::milliseconds patience) {
  pollfd input{fd, POLLIN};
  return poll(&input, 1, static_cast<int>(patience.count())) > 0;
}

Result<> wait_for_input(int fd, const std::stop_token& cancel) {
  while (!wait_for_input(fd, std::chrono::milliseconds(50))) {
    if (cancel.stop_requested()) return fail(ErrorCode::kCancelled, "cancelled");
  }
  return {};
}

}  // namespace verbena::cli::demo
