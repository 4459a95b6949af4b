#pragma once

#include <cstdint>
#include <string>
#include <string_view>
#include <vector>

#include "base/socket_address.hpp"
#include "errors/failure.hpp"

namespace verbena::rdma {

struct HostAndPort {
  std::string host;
  std::uint16_t port = 0;
};

// Takes "HOST:PORT" or "[IPv6]:PORT", with or without "rdma:" before it.
Expected<HostAndPort> parse_address(std::string_view text);

// Never empty. IPv4 comes first, so that both ends take the same address for the same name.
Expected<std::vector<SocketAddress>> resolve(std::string_view text);

}  // namespace verbena::rdma
