#pragma once

// The environment's settings; docs/device.md describes them. Each is read when it is needed. A
// malformed one is named on standard error, and refuses the call with EINVAL.

#include <chrono>
#include <cstdint>
#include <optional>
#include <string_view>

#include "base/socket_address.hpp"

namespace verbena::device::settings {

// Empty if it is not set.
std::string_view value_of(const char* name);

bool allows_local_link();
bool allows_direct_copy();
std::optional<SocketAddress> address();
std::uint16_t port_shift();
std::chrono::seconds connect_timeout();
std::chrono::microseconds rnr_grace();

// Reads them all, so that a mistake shows when the device is opened.
void check();

}  // namespace verbena::device::settings
