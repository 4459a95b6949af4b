#pragma once

#include "device/verbs/provider.hpp"

namespace verbena::device::roce {

// RoCE v2 (protocol/wire.hpp) on UDP sockets.
std::unique_ptr<Provider> make_roce_provider();

}  // namespace verbena::device::roce
