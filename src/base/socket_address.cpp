#include "base/socket_address.hpp"

#include <arpa/inet.h>
#include <net/if.h>

#include <array>
#include <cerrno>
#include <cstring>

namespace verbena {
namespace {

constexpr std::size_t kMappedIpv4Offset = 12;

std::optional<SocketAddress> end_of(int socket, decltype(getsockname) ask) {
  sockaddr_storage storage{};
  socklen_t size = sizeof storage;
  auto* address = reinterpret_cast<sockaddr*>(&storage);
  if (ask(socket, address, &size) != 0) return std::nullopt;
  return SocketAddress::from(address);
}

}  // namespace

std::optional<SocketAddress> SocketAddress::from(const sockaddr* address) {
  if (address == nullptr) return std::nullopt;
  if (address->sa_family != AF_INET && address->sa_family != AF_INET6) return std::nullopt;
  SocketAddress result = any(address->sa_family);
  std::memcpy(&result.storage_, address, result.size());
  return result;
}

std::optional<SocketAddress> SocketAddress::parse(const std::string& ip, std::uint16_t port) {
  SocketAddress v4 = any(AF_INET);
  if (inet_pton(AF_INET, ip.c_str(), &v4.storage_.v4.sin_addr) == 1) return v4.with_port(port);
  in6_addr v6{};
  if (inet_pton(AF_INET6, ip.c_str(), &v6) == 1) return from_ipv6(v6, port);
  return std::nullopt;
}

SocketAddress SocketAddress::from_ipv6(const in6_addr& ip, std::uint16_t port) {
  SocketAddress result = any(IN6_IS_ADDR_V4MAPPED(&ip) ? AF_INET : AF_INET6);
  if (result.family() == AF_INET) {
    std::memcpy(&result.storage_.v4.sin_addr, &ip.s6_addr[kMappedIpv4Offset], sizeof(in_addr));
  } else {
    result.storage_.v6.sin6_addr = ip;
  }
  return result.with_port(port);
}

SocketAddress SocketAddress::any(int family) {
  SocketAddress result;
  result.storage_.any.sa_family = static_cast<sa_family_t>(family);
  return result;
}

SocketAddress SocketAddress::loopback(int family) {
  if (family == AF_INET6) return from_ipv6(in6addr_loopback);
  SocketAddress result = any(AF_INET);
  result.storage_.v4.sin_addr.s_addr = htonl(INADDR_LOOPBACK);
  return result;
}

std::optional<SocketAddress> SocketAddress::local_end_of(int socket) {
  return end_of(socket, getsockname);
}

std::optional<SocketAddress> SocketAddress::remote_end_of(int socket) {
  return end_of(socket, getpeername);
}

socklen_t SocketAddress::size() const {
  return family() == AF_INET ? sizeof(sockaddr_in) : sizeof(sockaddr_in6);
}

// Both families keep the port in the same place.
std::uint16_t SocketAddress::port() const { return ntohs(storage_.v4.sin_port); }

SocketAddress SocketAddress::with_port(std::uint16_t port) const {
  SocketAddress result = *this;
  result.storage_.v4.sin_port = htons(port);
  return result;
}

in6_addr SocketAddress::as_ipv6() const {
  if (family() != AF_INET) return storage_.v6.sin6_addr;
  in6_addr mapped{};
  mapped.s6_addr[kMappedIpv4Offset - 2] = mapped.s6_addr[kMappedIpv4Offset - 1] = 0xff;
  std::memcpy(&mapped.s6_addr[kMappedIpv4Offset], &storage_.v4.sin_addr, sizeof(in_addr));
  return mapped;
}

bool SocketAddress::is_any() const { return has_same_ip(any(family())); }

bool SocketAddress::is_loopback() const {
  const in6_addr ip = as_ipv6();
  if (IN6_IS_ADDR_V4MAPPED(&ip)) return ip.s6_addr[kMappedIpv4Offset] == IN_LOOPBACKNET;
  return IN6_IS_ADDR_LOOPBACK(&ip);
}

bool SocketAddress::is_multicast() const {
  if (family() == AF_INET) return IN_MULTICAST(ntohl(storage_.v4.sin_addr.s_addr));
  return IN6_IS_ADDR_MULTICAST(&storage_.v6.sin6_addr);
}

bool SocketAddress::has_same_ip(const SocketAddress& other) const {
  const in6_addr ours = as_ipv6();
  const in6_addr theirs = other.as_ipv6();
  return IN6_ARE_ADDR_EQUAL(&ours, &theirs);
}

std::string SocketAddress::numeric_ip_text() const {
  std::array<char, INET6_ADDRSTRLEN> text{};
  if (family() == AF_INET) {
    inet_ntop(AF_INET, &storage_.v4.sin_addr, text.data(), text.size());
    return text.data();
  }
  const sockaddr_in6& v6 = storage_.v6;
  inet_ntop(AF_INET6, &v6.sin6_addr, text.data(), text.size());
  // The kernel ignores the scope of any other address.
  const bool is_scoped = v6.sin6_scope_id != 0 && (IN6_IS_ADDR_LINKLOCAL(&v6.sin6_addr) ||
                                                   IN6_IS_ADDR_MC_LINKLOCAL(&v6.sin6_addr));
  return text.data() + (is_scoped ? "%" + std::to_string(v6.sin6_scope_id) : "");
}

std::string SocketAddress::ip_text() const {
  std::string text = numeric_ip_text();
  const std::size_t scope = text.find('%');
  std::array<char, IF_NAMESIZE> name{};
  const int error = errno;  // A message may be about to report it.
  if (scope != std::string::npos && if_indextoname(storage_.v6.sin6_scope_id, name.data())) {
    text = text.substr(0, scope + 1) + name.data();
  }
  errno = error;
  return text;
}

std::string SocketAddress::with_port_text(const std::string& ip) const {
  return (family() == AF_INET ? ip : "[" + ip + "]") + ":" + std::to_string(port());
}

std::string SocketAddress::text() const { return with_port_text(ip_text()); }

std::string SocketAddress::numeric_text() const { return with_port_text(numeric_ip_text()); }

}  // namespace verbena
