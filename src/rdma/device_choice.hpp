#pragma once

#include "base/socket_address.hpp"
#include "rdma/library.hpp"
#include "verbena/options.hpp"

namespace verbena::rdma {

// The library with which to listen on `address`, or to reach it.
Expected<const Library*> choose_library(const Options& options, const SocketAddress& address);

}  // namespace verbena::rdma
