#pragma once

// A provider's half of the connection manager. It carries the manager's messages, which are
// InfiniBand's, and repeats them if its wire can lose them. What they mean is in connection.cpp.
// Every call in either direction is made under the manager's lock.

#include <functional>
#include <memory>
#include <mutex>

#include "device/memory/pieces.hpp"
#include "device/os/reactor.hpp"
#include "device/verbs/provider.hpp"

namespace verbena::device::cm {

// One lock guards the whole connection manager. It comes before any queue pair's.
[[nodiscard]] std::unique_lock<std::mutex> lock_manager();
[[nodiscard]] std::unique_lock<std::mutex> try_lock_manager(std::chrono::milliseconds patience);

// InfiniBand's numbers, which programs read from the event's status.
inline constexpr std::uint16_t kRejectNoListener = 8;
inline constexpr std::uint16_t kRejectWrongTransport = 9;
inline constexpr std::uint16_t kRejectNoResources = 3;
inline constexpr std::uint16_t kRejectTimeout = 4;
inline constexpr std::uint16_t kRejectStale = 10;
inline constexpr std::uint16_t kRejectWrongMtu = 26;
inline constexpr std::uint16_t kRejectByProgram = 28;
inline constexpr std::uint16_t kRejectWrongVersion = 31;
inline constexpr std::uint16_t kRejectVendorOption = 35;
// Ours: a fault has taken the port down, so the request counts as unanswered.
inline constexpr std::uint16_t kRejectPortDown = 0xffff;

// One end's wishes for a connection. The peer's are unchecked.
struct ConnParams {
  std::uint32_t queue_pair;
  std::uint32_t qkey;
  std::uint8_t queue_pair_type;
  std::uint8_t responder_resources;
  std::uint8_t initiator_depth;
  std::uint8_t flow_control;
  std::uint8_t retry_count;
  std::uint8_t rnr_retry_count;
  std::uint8_t has_shared_queue;
  Gid gid;  // The sender's.
  // These matter only where there are packets.
  std::uint32_t starting_psn = 0;  // The first that the sender expects.
  std::uint8_t path_mtu = IBV_MTU_4096;
  std::uint8_t traffic_class = 0;
  std::uint8_t ack_timeout = 0;
};

struct Request {
  std::uint16_t port_space;
  SocketAddress source;
  SocketAddress destination;
  ConnParams params;
  Bytes private_data;
  int shortage = 0;  // On arrival: an errno if the provider could not keep the connection.
};

// The two queue pairs that an exchange connects.
struct Ends {
  std::shared_ptr<QueuePair> queue_pair;  // Ours; null if the device does not know it.
  std::uint32_t peer_number;              // Zero if the peer has named none.
  Gid peer_gid;
  Gid own_gid;
};

// Hears the peer's messages. Those that return false were out of turn.
class ExchangeHandler {
 public:
  virtual ~ExchangeHandler() = default;
  virtual bool on_accept(const ConnParams& peer, Bytes private_data) = 0;
  virtual bool on_reject(std::uint16_t reason, Bytes private_data) = 0;
  // At the active end, this says that no later request can overtake its own confirmation.
  virtual bool on_confirm() = 0;
  // `on_ended` follows, after the completions of all that the peer sent before.
  virtual bool on_disconnect() = 0;
  // ECONNRESET says that the peer is not there, ENOBUFS that it is short of resources, EPROTO that
  // it broke the rules, and ETIMEDOUT that the deadline has passed.
  virtual void on_ended(int error) = 0;
};

enum class Medium { kSharedMemory, kTcp, kRoce };

// The messages of one connection.
class Exchange {
 public:
  virtual ~Exchange() = default;
  // For a request that has arrived. `handler` must last until `close` or `finish_lookup`.
  virtual void open(ExchangeHandler& handler) = 0;
  [[nodiscard]] virtual Medium medium() const = 0;
  virtual void set_deadline(Clock::time_point deadline) = 0;
  // Ends it if the peer's host stays silent that long.
  virtual void keep_alive(Clock::duration patience) = 0;

  virtual void accept(const ConnParams& own, Bytes private_data, const Ends& ends) = 0;  // REP
  virtual void reject(std::uint16_t reason, Bytes private_data) = 0;                     // REJ
  virtual void confirm() = 0;                                                            // RTU
  virtual void disconnect() = 0;                                                         // DREQ
  // Names the queue pairs at the active end, as `accept` does at the passive one.
  virtual void attach(const Ends& ends) = 0;

  // One of these comes last. The first is for datagrams, whose queue pairs go on talking. After the
  // second, the queue pair fails unless the end was announced.
  virtual void finish_lookup() = 0;
  virtual void close(bool was_announced) = 0;
};

// A bound address.
class Endpoint {
 public:
  // Opens the exchange and returns true, or rejects the request and returns false.
  using RequestHandler = std::function<bool(const Request&, const std::shared_ptr<Exchange>&)>;

  virtual ~Endpoint() = default;
  [[nodiscard]] virtual const SocketAddress& address() const = 0;
  virtual void listen(const RequestHandler& handler) = 0;
  virtual void stop_listening() = 0;
  // Sends a REQ, or refuses. `is_shared` says that other ids still need the address.
  virtual std::shared_ptr<Exchange> connect(const Request& request, bool is_shared,
                                            ExchangeHandler& handler) = 0;
};

}  // namespace verbena::device::cm
