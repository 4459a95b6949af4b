#include "qemu/restore/socket_transport.hpp"

#include <sys/socket.h>
#include <sys/un.h>

#include <array>

#include <fmt/format.h>

#include "base/system_error.hpp"
#include "base/try.hpp"
#include "qemu/rdma/peer.hpp"

namespace verbena::qemu {
namespace {

// Beyond this, replies wait in the socket until these are taken.
constexpr std::size_t kMostReplyBytes = 16 << 10;

tl::unexpected<Error> socket_closed() {
  return fail(ErrorCode::kPeerFailed, "QEMU closed the socket");
}

}  // namespace

Expected<> SocketTransport::connect(const std::string& path) {
  sockaddr_un address{.sun_family = AF_UNIX};
  if (path.empty() || path.size() >= sizeof address.sun_path) {
    return fail(
        ErrorCode::kInvalidArgument,
        fmt::format("the PATH of unix:PATH must have 1 to {} bytes", sizeof address.sun_path - 1));
  }
  path.copy(address.sun_path, path.size());
  const Time start = Clock::now();
  socket_.reset(socket(AF_UNIX, SOCK_STREAM | SOCK_NONBLOCK | SOCK_CLOEXEC, 0));
  if (!socket_) return fail(ErrorCode::kSystem, "cannot make a socket: " + error_text());
  if (::connect(socket_.get(), reinterpret_cast<sockaddr*>(&address), sizeof address) != 0) {
    const int error = errno;
    const bool is_absent = error == ENOENT || error == ECONNREFUSED;
    return fail(ErrorCode::kUnreachable,
                fmt::format("cannot connect to unix:{}: {}{}", path, error_text(error),
                            is_absent ? "; start QEMU with `-incoming unix:" + path + "`" : ""));
  }
  stats_.connected("unix", start);
  return {};
}

Expected<> SocketTransport::send(View bytes) {
  while (!bytes.empty()) {
    VERBENA_TRY(await([&] { return is_ready(); }));
    const ssize_t sent = ::send(socket_.get(), bytes.data(), bytes.size(), MSG_NOSIGNAL);
    if (sent < 0 && (errno == EPIPE || errno == ECONNRESET)) return socket_closed();
    if (sent < 0 && errno != EAGAIN && errno != EINTR) {
      return fail(ErrorCode::kSystem, "cannot write to QEMU's socket: " + error_text());
    }
    bytes = bytes.subspan(std::max<ssize_t>(sent, 0));
    bytes_carried_ += std::max<ssize_t>(sent, 0);
    // The kernel calls a socket writable only when it is nearly empty. Waiting for that keeps a
    // page that the guest asks for from queuing behind many others.
    is_full_ = true;
  }
  return {};
}

pollfd SocketTransport::events() const {
  const int wanted = (replies_.size() < kMostReplyBytes ? POLLIN : 0) | (is_full_ ? POLLOUT : 0);
  return {.fd = socket_.get(), .events = static_cast<short>(wanted)};
}

void SocketTransport::poll_socket() {
  pollfd state = events();
  if (poll(&state, 1, 0) <= 0) return;
  if ((state.revents & POLLOUT) != 0) is_full_ = false;
  if ((state.revents & ~POLLOUT) == 0) return;
  std::array<std::byte, kMostReplyBytes> buffer;
  const ssize_t size = recv(socket_.get(), buffer.data(), buffer.size(), 0);
  if (size > 0) {
    replies_.insert(replies_.end(), buffer.begin(), buffer.begin() + size);
    bytes_carried_ += size;
  } else if (size == 0 || (errno != EAGAIN && errno != EINTR)) {
    is_closed_ = true;
  }
}

Expected<> SocketTransport::await(const Condition& is_done, Clock::duration patience) {
  for (const Time deadline = Clock::now() + patience;;) {
    if (heeds_cancel_) VERBENA_TRY(waiter_.check_cancelled());
    const Time next_progress = stats_.show_progress();
    poll_socket();
    if (is_done()) return {};
    if (is_closed_) return socket_closed();
    if (Clock::now() >= deadline) return silence(patience);
    waiter_.wait({}, std::min(deadline, next_progress), std::array{events()});
  }
}

}  // namespace verbena::qemu
