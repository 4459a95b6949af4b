#pragma once

#include "device/roce/number_table.hpp"

namespace verbena::device::roce {

// What the connection manager knows of a queue pair's peer, and its attributes cannot say.
struct Acquaintance {
  std::uint32_t peer_number;
  Gid own_address;  // It need not be one of the port's GIDs.
  std::shared_ptr<Port> port;
  bool is_verbena;
};

// A transport on RoCE. Like the rest of it, these are called with the queue pair's mutex held.
class RoceTransport : public Transport {
 public:
  // As Receiver::Sink's, for packets that are all this queue pair's.
  virtual bool take(std::span<const Arrival> arrivals, bool is_crowded) = 0;
  virtual void on_overflow() {}
  virtual void introduce(const Acquaintance& acquaintance) = 0;
};

std::unique_ptr<Transport> make_connected_transport(QueuePair& owner, Ports& ports,
                                                    NumberTable& numbers);
std::unique_ptr<Transport> make_datagram_transport(QueuePair& owner, Ports& ports);

// Runs `action` on the queue pair's transport, under its mutex.
auto with_roce(QueuePair& queue_pair, auto action) {
  return queue_pair.with_transport(
      [&action](Transport& its) { return action(static_cast<RoceTransport&>(its)); });
}

// The path's own GID if that can reach its target, or else the address that the route begins at.
Gid source_for(const Path& path);
PacketFate fate_of(QueuePair& owner, const Packet& packet);
// Lets a program that polls the queue pair's completion queues read the port.
void offer_for_polling(const QueuePair& owner, const Port& port);

}  // namespace verbena::device::roce
