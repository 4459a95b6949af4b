#pragma once

// How the discovery preload calls the device, which exports nothing of its own: by rdma_set_option,
// with no id and this level.

namespace verbena::device {

inline constexpr int kPrivateLevel = 0x56524244;  // "VRBD"

// The value is a sockaddr that the program has failed to bind. Succeeds if it should try again.
inline constexpr int kYieldTcpPort = 1;

}  // namespace verbena::device
