#pragma once

// Who has UDP port 4791, as /proc/net shows it.

#include <string>

#include "base/socket_address.hpp"

namespace verbena::device::roce {

bool is_bound_by_this_user(const SocketAddress& address);
// Who keeps this process from the address, and what to do about it.
std::string describe_holder(const SocketAddress& address);

}  // namespace verbena::device::roce
