#pragma once

#include <chrono>
#include <cstdint>
#include <optional>
#include <string_view>

#include "base/socket_address.hpp"

namespace verbena::device {

// An environment variable; empty if it is not set.
std::string_view environment(const char* name);

// Which of the device's two libraries this is. See abi/roce_only.cpp.
extern const bool kIsRoceOnly;

// The environment's settings, which docs/device.md describes. The Device has this process's.
struct Settings {
  // A malformed one is named on standard error, and refuses the call with EINVAL.
  static Settings read();

  std::chrono::microseconds rnr_grace;
  bool uses_roce;
  bool allows_local_link;
  bool allows_direct_copy;
  // Whether an RDMA port may do without its TCP port. That is for programs that take the device for
  // an adapter. One that has loaded it on purpose would rather hear that the port is in use.
  bool shares_ports;
  std::uint16_t port_shift;
  std::chrono::seconds connect_timeout;
  std::optional<SocketAddress> address;
};

}  // namespace verbena::device
