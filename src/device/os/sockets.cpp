#include "device/os/sockets.hpp"

#include <sys/socket.h>
#include <sys/un.h>
#include <unistd.h>

#include <cstddef>
#include <cstdio>
#include <memory>

#include "device/os/errors.hpp"

namespace verbena::device {
namespace {

constexpr int kBacklog = 4096;

PrivateFd local_socket(const std::string& name, int type, decltype(connect) bind_or_connect,
                       Reserve reserve) {
  sockaddr_un address{.sun_family = AF_UNIX};
  const std::size_t length =
      ("verbena/" + name).copy(address.sun_path + 1, sizeof address.sun_path - 1);
  const auto size = static_cast<socklen_t>(offsetof(sockaddr_un, sun_path) + 1 + length);
  PrivateFd socket = try_socket(AF_UNIX, type, reserve);
  if (!socket && is_descriptor_shortage(errno)) refuse(errno, "cannot make a socket");
  if (bind_or_connect(socket.get(), reinterpret_cast<sockaddr*>(&address), size) != 0) return {};
  return socket;
}

// The last of the numbers that a file starts with.
unsigned last_number_in(const char* path, unsigned otherwise) {
  const std::unique_ptr<std::FILE, int (*)(std::FILE*)> file(std::fopen(path, "re"), std::fclose);
  unsigned number = otherwise;
  while (file && std::fscanf(file.get(), "%u", &number) == 1) continue;
  return number;
}

// In a user namespace, all the users that it does not map have the same number.
bool names_one_user(uid_t user) {
  static const uid_t overflow = last_number_in("/proc/sys/kernel/overflowuid", 65534);
  return user != overflow || last_number_in("/proc/self/uid_map", 0) == UINT32_MAX;
}

}  // namespace

PrivateFd try_socket(int family, int type, Reserve reserve) {
  const auto open = [=] { return socket(family, type | SOCK_NONBLOCK | SOCK_CLOEXEC, 0); };
  return reserve == Reserve::kUse ? PrivateFd::using_reserve(open) : PrivateFd(open);
}

PrivateFd open_socket(int family, int type, Reserve reserve) {
  PrivateFd socket = try_socket(family, type, reserve);
  checked(socket.get(), "cannot make a socket");
  return socket;
}

void set_option(int socket, int level, int name, int value) {
  setsockopt(socket, level, name, &value, sizeof value);
}

PrivateFd bind_tcp(const SocketAddress& address, bool ipv6_only) {
  PrivateFd socket = open_socket(address.family(), SOCK_STREAM);
  if (address.family() == AF_INET6) set_option(socket.get(), IPPROTO_IPV6, IPV6_V6ONLY, ipv6_only);
  set_option(socket.get(), SOL_SOCKET, SO_REUSEADDR, address.port() != 0);
  checked(bind(socket.get(), address.get(), address.size()), "cannot bind the TCP port");
  set_option(socket.get(), SOL_SOCKET, SO_REUSEADDR, 0);
  return socket;
}

void listen_tcp(int socket) {
  set_option(socket, SOL_SOCKET, SO_REUSEADDR, 1);
  checked(listen(socket, kBacklog), "cannot listen on the TCP port");
}

PrivateFd hold_local_name(const std::string& name, int type) {
  return local_socket(name, type, bind, Reserve::kKeep);
}

PrivateFd connect_to_local_name(const std::string& name, int type) {
  return local_socket(name, type, connect, Reserve::kUse);
}

PrivateFd listen_locally(const std::string& name) {
  PrivateFd socket = hold_local_name(name);
  if (listen(socket.get(), kBacklog) != 0) return {};
  return socket;
}

PrivateFd connect_locally(const std::string& name) {
  PrivateFd socket = connect_to_local_name(name, SOCK_STREAM);
  if (!peer_of_user(socket.get(), geteuid())) return {};
  return socket;
}

std::optional<pid_t> peer_of_user(int socket, uid_t user) {
  ucred peer{};
  socklen_t size = sizeof peer;
  if (getsockopt(socket, SOL_SOCKET, SO_PEERCRED, &peer, &size) != 0) return std::nullopt;
  const bool is_ours = peer.uid == user && (peer.pid == getpid() || names_one_user(peer.uid));
  return is_ours ? std::optional(peer.pid) : std::nullopt;
}

}  // namespace verbena::device
