#pragma once

// A tunnel: each connection to a socket at the near end becomes a stream, and then a connection to
// a socket at the far end.

#include <string>

#include "tunnel/stream.hpp"

namespace verbena::tunnel {

constexpr std::size_t kMaxConnections = 256;

struct Settings {
  std::string from;  // One of the two starts with "rdma:".
  std::string to;
  Options options;
  std::uint16_t socket_mode = 0600;

  std::function<void(const std::string& address)> on_listening;
  // These are called from several threads. Connections are numbered from 1, and each that has begun
  // also ends.
  std::function<void()> on_begin;
  std::function<void(std::uint64_t number, const Outcome&)> on_end;
};

// Serves until the options are cancelled, which also ends the connections.
Expected<> serve(const Settings& settings, Traffic& traffic);

}  // namespace verbena::tunnel
