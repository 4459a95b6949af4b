#pragma once

#include "base/socket_address.hpp"
#include "errors/failure.hpp"
#include "verbena/options.hpp"

namespace verbena::rdma {

// Fails if `address` lies beyond loopback, and the options give neither a key nor `insecure`.
Expected<> check_exposure(const SocketAddress& address, const Options& options, Protocol protocol);

}  // namespace verbena::rdma
