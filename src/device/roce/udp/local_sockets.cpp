#include "device/roce/udp/local_sockets.hpp"

#include <sys/epoll.h>

#include "device/os/errors.hpp"
#include "device/os/sockets.hpp"
#include "device/roce/udp/control_messages.hpp"

namespace verbena::device::roce {
namespace {

constexpr std::size_t kLongestMail = 8 << 10;
constexpr int kMailPerTurn = 64;

}  // namespace

bool send_descriptor(int socket, int descriptor) {
  char byte = 0;
  iovec piece{&byte, 1};
  ControlMessages control;
  control.add(SOL_SOCKET, SCM_RIGHTS, descriptor);
  msghdr message{.msg_iov = &piece, .msg_iovlen = 1};
  control.send_with(message);
  return sendmsg(socket, &message, MSG_NOSIGNAL) == 1;
}

PrivateFd receive_descriptor(int socket, int flags) {
  return PrivateFd([=] {
    char byte = 0;
    iovec piece{&byte, 1};
    ControlMessages control;
    msghdr message{.msg_iov = &piece, .msg_iovlen = 1};
    control.receive_with(message);
    const ssize_t size = recvmsg(socket, &message, flags | MSG_CMSG_CLOEXEC);
    if (size >= 0) errno = size == 0 ? ECONNRESET : EMFILE;
    return size > 0 ? control_value<int>(message, SOL_SOCKET, SCM_RIGHTS).value_or(-1) : -1;
  });
}

std::shared_ptr<Mailbox> Mailbox::open(const std::string& name, Handler handler) {
  PrivateFd socket = hold_local_name(name, SOCK_DGRAM);
  const int fd = socket.get();
  if (!socket) return nullptr;
  set_option(fd, SOL_SOCKET, SO_PASSCRED, 1);
  auto mailbox = std::make_shared<Mailbox>(std::move(socket), std::move(handler));
  mailbox->watch(fd, EPOLLIN);
  return mailbox;
}

bool Mailbox::send(const std::string& name, Pieces message) {
  const PrivateFd socket = connect_to_local_name(name, SOCK_DGRAM);
  if (socket) writev(socket.get(), message.data(), static_cast<int>(message.size()));
  return static_cast<bool>(socket);
}

void Mailbox::close() {
  const std::scoped_lock lock(mutex_);
  socket_.reset();
}

void Mailbox::on_wake() {
  std::array<std::byte, kLongestMail> buffer;
  for (int count = 0; count < kMailPerTurn; ++count) {
    iovec piece{buffer.data(), buffer.size()};
    ControlMessages control;
    msghdr message{.msg_iov = &piece, .msg_iovlen = 1};
    control.receive_with(message);
    // There is room for the credentials alone, so nobody can slip a descriptor in.
    message.msg_controllen = CMSG_SPACE(sizeof(ucred));

    std::unique_lock lock(mutex_);
    // NOLINTNEXTLINE(clang-analyzer-unix.BlockInCriticalSection): the socket does not block.
    const ssize_t size = socket_ ? recvmsg(socket_.get(), &message, 0) : -1;
    lock.unlock();
    if (size < 0) return;
    const auto sender = control_value<ucred>(message, SOL_SOCKET, SCM_CREDENTIALS);
    if (sender && sender->uid == geteuid()) handler_(std::span(buffer).first(size));
  }
  wake_soon();
}

}  // namespace verbena::device::roce
