#pragma once

// ibv_open_qp on an XRC receive queue pair that another process of this host made.

#include "device/stream/transport.hpp"

namespace verbena::device {

// In the process that opens it. `user` hears its events until it leaves.
std::shared_ptr<QueuePairControl> open_remote_queue_pair(std::uint32_t number,
                                                         const XrcDomainId& domain,
                                                         QueuePairUser& user);

// In the process that has it. The link counts as one of its users.
bool serve_remote_user(const std::shared_ptr<QueuePair>& queue_pair,
                       const std::shared_ptr<Link>& link);

}  // namespace verbena::device
