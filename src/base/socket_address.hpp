#pragma once

#include <netinet/in.h>
#include <sys/socket.h>

#include <cstdint>
#include <optional>
#include <string>

namespace verbena {

// An IPv4 or IPv6 address with a port. Default-constructed, it has neither family.
class SocketAddress {
 public:
  SocketAddress() = default;

  // Nothing, if `address` is null or of another family.
  static std::optional<SocketAddress> from(const sockaddr* address);
  // Takes a numeric address only; no name is looked up.
  static std::optional<SocketAddress> parse(const std::string& ip, std::uint16_t port = 0);
  // An IPv4-mapped address becomes plain IPv4.
  static SocketAddress from_ipv6(const in6_addr& ip, std::uint16_t port = 0);
  static SocketAddress any(int family);
  static SocketAddress loopback(int family);
  static std::optional<SocketAddress> local_end_of(int socket);
  static std::optional<SocketAddress> remote_end_of(int socket);

  [[nodiscard]] const sockaddr* get() const { return &storage_.any; }
  [[nodiscard]] socklen_t size() const;
  [[nodiscard]] int family() const { return storage_.any.sa_family; }
  [[nodiscard]] std::uint16_t port() const;
  [[nodiscard]] SocketAddress with_port(std::uint16_t port) const;
  // IPv4 is returned in its mapped form.
  [[nodiscard]] in6_addr as_ipv6() const;

  [[nodiscard]] bool is_any() const;
  [[nodiscard]] bool is_loopback() const;
  [[nodiscard]] bool is_multicast() const;
  [[nodiscard]] bool has_same_ip(const SocketAddress& other) const;

  // A link-local IPv6 address ends with its interface: "fe80::1%eth0".
  [[nodiscard]] std::string ip_text() const;
  // "192.0.2.1:80", "[::1]:80" or "[fe80::1%eth0]:80".
  [[nodiscard]] std::string text() const;
  // The same with the interface's number, which cannot change or fail to be found: fit for a key.
  [[nodiscard]] std::string numeric_text() const;

 private:
  [[nodiscard]] std::string numeric_ip_text() const;
  [[nodiscard]] std::string with_port_text(const std::string& ip) const;

  union Storage {
    sockaddr_in6 v6;  // The largest comes first, so that `{}` clears all of it.
    sockaddr_in v4;
    sockaddr any;
  };
  Storage storage_{};
};

}  // namespace verbena
