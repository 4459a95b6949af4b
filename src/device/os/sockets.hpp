#pragma once

#include <sys/types.h>

#include <optional>
#include <string>

#include "base/socket_address.hpp"
#include "device/os/descriptors.hpp"

namespace verbena::device {

// Whether a socket may take the place of a reserved descriptor.
enum class Reserve { kKeep, kUse };

// Non-blocking, and closed on exec. On failure the first is empty, and the second refuses.
PrivateFd try_socket(int family, int type, Reserve reserve);
PrivateFd open_socket(int family, int type, Reserve reserve = Reserve::kKeep);
void set_option(int socket, int level, int name, int value);

// Holds the address against everyone else, though not against connections that have ended.
PrivateFd bind_tcp(const SocketAddress& address, bool ipv6_only = false);
void listen_tcp(int socket);

// Sockets in the abstract namespace, which is the network namespace's own and leaves no file.
// Anyone can take a name there, so both ends insist on a peer of their own user. These refuse
// if there is no descriptor, and are empty on any other failure. The second uses the reserve.
PrivateFd listen_locally(const std::string& name);
PrivateFd connect_locally(const std::string& name);
// Only keeps others from taking the name.
PrivateFd hold_local_name(const std::string& name, int type = SOCK_STREAM);
// To whichever user has the name.
PrivateFd connect_to_local_name(const std::string& name, int type);

// The peer's process id, which is 0 if it is in another PID namespace; nothing unless it was
// `user` when it listened or connected.
std::optional<pid_t> peer_of_user(int socket, uid_t user);

}  // namespace verbena::device
