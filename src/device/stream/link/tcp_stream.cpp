#include <netinet/tcp.h>
#include <sys/epoll.h>
#include <sys/socket.h>

#include <algorithm>
#include <atomic>
#include <string_view>

#include "device/os/sockets.hpp"
#include "device/stream/link/byte_stream.hpp"

namespace verbena::device {
namespace {

// Data that waits in a large buffer has left the cache by the time it is read, and a congestion
// control that paces, such as BBR, only adds timers. Every kernel has Reno, and lets anyone use it.
void tune_for_loopback(int socket) {
  constexpr std::string_view kUnpaced = "reno";
  set_option(socket, SOL_SOCKET, SO_SNDBUF, 512 << 10);
  setsockopt(socket, IPPROTO_TCP, TCP_CONGESTION, kUnpaced.data(), kUnpaced.size());
}

class TcpStream final : public ByteStream {
 public:
  TcpStream(PrivateFd socket, const std::optional<SocketAddress>& destination)
      : socket_(std::move(socket)) {
    set_option(fd(), IPPROTO_TCP, TCP_NODELAY, 1);
    const auto peer = destination ? destination : SocketAddress::remote_end_of(fd());
    if (peer && peer->is_loopback()) tune_for_loopback(fd());
    if (destination && connect(fd(), destination->get(), destination->size()) != 0 &&
        errno != EINPROGRESS) {
      first_error_ = errno;
    }
  }

  // Closing with unread input resets the connection, which would discard our last frames.
  ~TcpStream() override { recv(fd(), nullptr, 1 << 30, MSG_TRUNC); }

  Transfer read(Pieces into, Memory /*memory*/) override {
    msghdr message = message_of(into);
    const ssize_t bytes = into.size() == 1 ? recv(fd(), into[0].iov_base, into[0].iov_len, 0)
                                           : recvmsg(fd(), &message, 0);
    return bytes == 0 ? failure(ECONNRESET) : outcome(bytes);
  }

  Transfer write(Pieces from, Memory /*memory*/) override { return transmit(from, MSG_NOSIGNAL); }
  Transfer write_held(Pieces from) override { return transmit(from, MSG_NOSIGNAL | MSG_MORE); }

  // Setting the option again sends what waits.
  void push() override { set_option(fd(), IPPROTO_TCP, TCP_NODELAY, 1); }

  [[nodiscard]] int fd() const override { return socket_.get(); }

  [[nodiscard]] std::uint32_t events(bool is_polled) const override {
    return is_polled ? 0U : EPOLLIN | EPOLLOUT | EPOLLRDHUP;
  }

  void keep_alive(Clock::duration patience) override {
    using std::chrono::milliseconds;
    // Probes are timed in whole seconds, and one must have the time to go unanswered.
    const auto limit = static_cast<int>(std::clamp<milliseconds::rep>(
        std::chrono::duration_cast<milliseconds>(patience).count(), 2'000, 3'600'000));
    set_option(fd(), IPPROTO_TCP, TCP_KEEPIDLE, limit / 2'000);
    set_option(fd(), IPPROTO_TCP, TCP_KEEPINTVL, 1);
    set_option(fd(), IPPROTO_TCP, TCP_USER_TIMEOUT, limit / 1'000 * 1'000);
    set_option(fd(), SOL_SOCKET, SO_KEEPALIVE, 1);
  }

 private:
  // Here as in `read`, the plain call is the cheaper.
  Transfer transmit(Pieces from, int flags) {
    const msghdr message = message_of(from);
    return outcome(from.size() == 1 ? send(fd(), from[0].iov_base, from[0].iov_len, flags)
                                    : sendmsg(fd(), &message, flags));
  }

  static msghdr message_of(Pieces pieces) {
    return {.msg_iov = const_cast<iovec*>(pieces.data()), .msg_iovlen = pieces.size()};
  }

  Transfer outcome(ssize_t bytes) {
    if (bytes >= 0) return {static_cast<std::size_t>(bytes)};
    if (errno == EAGAIN || errno == EINTR) return {};
    return errno == EFAULT ? Transfer{0, EFAULT} : failure(errno);
  }

  // The kernel tells the cause only once, and perhaps to the writer.
  Transfer failure(int error) {
    int none = 0;
    first_error_.compare_exchange_strong(none, error);
    return {0, first_error_};
  }

  PrivateFd socket_;
  std::atomic<int> first_error_ = 0;
};

}  // namespace

std::unique_ptr<ByteStream> make_tcp_stream(PrivateFd socket,
                                            const std::optional<SocketAddress>& destination) {
  return std::make_unique<TcpStream>(std::move(socket), destination);
}

}  // namespace verbena::device
