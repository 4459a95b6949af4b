#pragma once

#include <netinet/in.h>
#include <sys/socket.h>
#include <sys/un.h>
#include <unistd.h>

#include <cstddef>
#include <cstdint>
#include <stdexcept>
#include <string>

namespace ports {

// One that stays free: the kernel hands out only higher ones, and other tests see the claim, which
// lasts as long as this process.
inline std::uint16_t free_port() {
  for (std::uint16_t port = 20'000; port < 30'000; ++port) {
    sockaddr_un name{.sun_family = AF_UNIX};
    const std::size_t length =
        ("verbena-tests/" + std::to_string(port)).copy(name.sun_path + 1, 64);
    const sockaddr_in address{.sin_family = AF_INET, .sin_port = htons(port)};
    const int claim = socket(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0);
    const int probe = socket(AF_INET, SOCK_STREAM | SOCK_CLOEXEC, 0);
    const bool is_free =
        bind(claim, reinterpret_cast<const sockaddr*>(&name),
             static_cast<socklen_t>(offsetof(sockaddr_un, sun_path) + 1 + length)) == 0 &&
        bind(probe, reinterpret_cast<const sockaddr*>(&address), sizeof address) == 0;
    close(probe);
    if (is_free) return port;
    close(claim);
  }
  throw std::runtime_error("no port is free");
}

}  // namespace ports
