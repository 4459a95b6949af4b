#include "tunnel/sockets.hpp"

#include <netinet/tcp.h>
#include <sys/un.h>

#include <fmt/format.h>

#include "base/system_error.hpp"
#include "base/try.hpp"
#include "rdma/address.hpp"

namespace verbena::tunnel {
namespace {

template <class Value>
void set_option(int socket, int level, int name, const Value& value) {
  setsockopt(socket, level, name, &value, sizeof value);
}

struct UnixAddress : sockaddr_un {
  explicit UnixAddress(const std::string& path) : sockaddr_un{AF_UNIX} {
    path.copy(sun_path, sizeof sun_path - 1);
  }
  [[nodiscard]] const sockaddr* get() const { return reinterpret_cast<const sockaddr*>(this); }
  [[nodiscard]] static socklen_t size() { return sizeof(sockaddr_un); }
  [[nodiscard]] static int family() { return AF_UNIX; }
};

// A socket of another type learns this without making a connection, which would be tunnelled.
bool is_abandoned_socket(const UnixAddress& address) {
  struct stat file{};
  const UniqueFd probe(socket(AF_UNIX, SOCK_DGRAM | SOCK_CLOEXEC, 0));
  return probe && lstat(address.sun_path, &file) == 0 && S_ISSOCK(file.st_mode) &&
         connect(probe.get(), address.get(), address.size()) != 0 && errno == ECONNREFUSED;
}

// Leaves the cause in errno if it is empty.
UniqueFd connect_one(const auto& address, const rdma::Waiter& waiter, Time deadline) {
  // Only a blocking connect waits for room in a unix socket's backlog. It does so in short turns.
  UniqueFd made(socket(address.family(), SOCK_STREAM | SOCK_CLOEXEC, 0));
  if (!made) return made;
  set_option(made.get(), SOL_SOCKET, SO_SNDTIMEO, timeval{.tv_usec = 100'000});
  while (connect(made.get(), address.get(), address.size()) != 0 && errno != EISCONN) {
    if (errno != EAGAIN && errno != EINPROGRESS && errno != EALREADY && errno != EINTR) return {};
    if (!waiter.check_cancelled() || Clock::now() >= deadline) return errno = ETIMEDOUT, UniqueFd();
  }
  return made;
}

}  // namespace

Expected<LocalAddress> LocalAddress::parse(std::string_view text) {
  LocalAddress address{std::string(text)};
  if (text.starts_with("tcp:") && text.rfind(':') > 3) {
    address.hosts = VERBENA_TRY(rdma::resolve(text.substr(4)));
    return address;
  }
  if (!text.starts_with("unix:") || text == "unix:") {
    return fail(ErrorCode::kInvalidArgument,
                fmt::format("'{}' is neither unix:PATH nor tcp:HOST:PORT", text));
  }
  address.path = text.substr(5);
  if (constexpr std::size_t kLongest = sizeof sockaddr_un::sun_path - 1;
      address.path.size() > kLongest) {
    return fail(
        ErrorCode::kInvalidArgument,
        fmt::format("a socket's path has at most {} bytes, and {} is longer", kLongest, text));
  }
  return address;
}

Expected<std::unique_ptr<SocketListener>> SocketListener::open(const LocalAddress& address,
                                                               mode_t mode) {
  const auto cannot_listen = [&address] {
    const char* remedy = errno == EADDRINUSE ? "; stop what uses it, or choose another" : "";
    return fail(ErrorCode::kUnreachable,
                fmt::format("cannot listen on {}: {}{}", address.text, error_text(), remedy));
  };
  auto listener = std::make_unique<SocketListener>();
  const int family = address.path.empty() ? address.hosts.front().family() : AF_UNIX;
  listener->socket_.reset(socket(family, SOCK_STREAM | SOCK_NONBLOCK | SOCK_CLOEXEC, 0));
  const int fd = listener->fd();
  if (fd < 0) return cannot_listen();

  if (family == AF_UNIX) {
    const UnixAddress name(address.path);
    if (is_abandoned_socket(name)) unlink(name.sun_path);
    struct stat file{};
    if (lstat(name.sun_path, &file) == 0 && !S_ISSOCK(file.st_mode)) {
      return fail(
          ErrorCode::kUnreachable,
          fmt::format("cannot listen on {}: it exists and is no socket; remove it, or choose "
                      "another path",
                      address.text));
    }
    if (bind(fd, name.get(), name.size()) != 0 || lstat(name.sun_path, &file) != 0) {
      return cannot_listen();
    }
    listener->address_ = address.text;
    listener->path_ = address.path;
    listener->inode_ = file.st_ino;
    // Nobody can connect before it listens.
    if (chmod(name.sun_path, mode) != 0) return cannot_listen();
  } else {
    const SocketAddress& host = address.hosts.front();
    set_option(fd, SOL_SOCKET, SO_REUSEADDR, 1);
    if (bind(fd, host.get(), host.size()) != 0) return cannot_listen();
    listener->address_ = "tcp:" + SocketAddress::local_end_of(fd).value_or(host).text();
  }
  if (listen(fd, SOMAXCONN) != 0) return cannot_listen();
  return listener;
}

SocketListener::~SocketListener() {
  struct stat file{};
  if (lstat(path_.c_str(), &file) == 0 && file.st_ino == inode_) unlink(path_.c_str());
}

Expected<UniqueFd> SocketListener::accept() const {
  UniqueFd accepted(accept4(fd(), nullptr, nullptr, SOCK_CLOEXEC));
  if (accepted || errno == EAGAIN || errno == ECONNABORTED || errno == EINTR) return accepted;
  return fail(ErrorCode::kSystem, "cannot accept a connection: " + error_text());
}

Expected<UniqueFd> connect_to(const LocalAddress& address, const rdma::Waiter& waiter,
                              Time deadline) {
  UniqueFd made;
  if (!address.path.empty()) made = connect_one(UnixAddress(address.path), waiter, deadline);
  for (const SocketAddress& host : address.hosts) {
    if (!made) made = connect_one(host, waiter, deadline);
  }
  if (made) return made;
  const int error = errno;
  VERBENA_TRY(waiter.check_cancelled());
  const bool is_absent = error == ECONNREFUSED || error == ENOENT;
  return fail(ErrorCode::kUnreachable,
              fmt::format("cannot connect to {}: {}{}", address.text, error_text(error),
                          is_absent ? "; start the program that is to listen there" : ""));
}

LocalEnd local_end_for(int socket, std::string name) {
  std::ignore = rdma::make_nonblocking(socket);
  set_option(socket, IPPROTO_TCP, TCP_NODELAY, 1);
  set_option(socket, SOL_SOCKET, SO_LINGER, linger{.l_onoff = 1});
  const auto half_close = [socket] {
    set_option(socket, SOL_SOCKET, SO_LINGER, linger{});
    shutdown(socket, SHUT_WR);
    return Expected<>();
  };
  return {.name = std::move(name), .input = socket, .output = socket, .on_output_end = half_close};
}

}  // namespace verbena::tunnel
