#pragma once

// Where faults, checks and traces plug into the verbs objects, and so work with every provider.
// debug/ implements all of this. Each hook is null unless the user has asked for it.

#include <functional>
#include <memory>
#include <string>

#include "device/verbs/provider.hpp"
#include "device/verbs/send_queue.hpp"

namespace verbena::device {

// Watches one queue pair, under its mutex. Only `on_polled` comes under a completion queue's.
class CheckHooks : public PollObserver {
 public:
  // The cause of the error completion that comes next.
  virtual void note_cause(std::string cause) = 0;
  virtual void on_posted(std::uint32_t position, const SendRequest& request) = 0;
  virtual void on_refused(const ibv_send_wr& request, const PostError& failure) = 0;
  // Before it leaves the queue.
  virtual void on_completed(std::uint32_t position, const SendRequest& request,
                            ibv_wc_status status) = 0;
  virtual void on_receive_posted(const ibv_recv_wr& request) = 0;
  virtual void on_received(const ibv_wc& completion) = 0;
  virtual void on_peer_request() = 0;
  // `waited` is the time since the request was first refused.
  virtual void on_rnr_wait(bool is_first_refusal, Clock::duration waited,
                           Clock::duration timer) = 0;
  virtual void on_state_changed() = 0;
  virtual void on_destroyed() = 0;
};

// What a transport is to do with a request that it is about to send.
struct SendGate {
  enum Action { kGo, kWait, kComplete } action = kGo;
  ibv_wc_status status = IBV_WC_SUCCESS;  // With kComplete: end it so, unsent.
};

// A packet that is sent, by what it belongs to; or any packet that arrives.
enum class PacketKind { kSend, kWrite, kRead, kAtomic, kAcknowledgement, kManagement, kArrival };

// What the network does to one packet.
struct PacketFate {
  bool is_lost = false;
  bool is_duplicated = false;
  bool is_overtaken = false;
  std::optional<std::uint32_t> flipped_bit;  // Modulo the packet's size.
};

// Interferes with one queue pair, under its mutex.
class FaultHooks {
 public:
  virtual ~FaultHooks() = default;
  virtual void on_connected() = 0;
  virtual void on_posted(std::uint32_t position, const SendRequest& request) = 0;
  // As in QueuePair.
  virtual SendGate gate_send(std::uint32_t position, bool is_oldest) = 0;
  virtual ibv_wc_status gate_receive(std::uint64_t bytes, bool is_retry) = 0;
  virtual PacketFate gate_packet(PacketKind kind, std::uint32_t bytes) = 0;
  // In place of Transport::send_datagram, for the oldest request.
  virtual std::optional<ibv_wc_status> send_datagram(std::uint32_t position) = 0;
  [[nodiscard]] virtual bool drops_datagrams() const = 0;
  // True if it keeps the completion, to deliver it later.
  virtual bool holds_back(std::uint32_t position, const Completion& completion) = 0;
  virtual void on_received() = 0;
  virtual void on_timer() = 0;
  virtual void reset() = 0;
};

// Interferes with the device as a whole. Any thread may use it, under any lock.
class DeviceFaultHooks {
 public:
  // Called by a worker when the port has gone down or come back; false if it has lost interest.
  using PortListener = std::function<bool(bool is_up)>;

  // A request for a connection that is not sent, and fails after a delay.
  struct ConnectFault {
    bool is_rejected;  // Or else it goes unanswered.
    Clock::duration delay;
  };

  virtual ~DeviceFaultHooks() = default;
  // Whether a fault can take the port down, for which the device's threads must run.
  [[nodiscard]] virtual bool may_lose_port() const = 0;
  [[nodiscard]] virtual bool is_port_down() const = 0;
  virtual void listen_to_port(PortListener listener) = 0;
  // Counts a registration, and refuses it or adds its bytes to those that are locked.
  virtual void lock_memory(std::uint64_t bytes, std::uint64_t instead_of) = 0;
  virtual void unlock_memory(std::uint64_t bytes) = 0;
  // These count a connection and a disconnection. The second says that TIMEWAIT_EXIT never comes.
  virtual std::optional<ConnectFault> on_connect() = 0;
  virtual bool holds_time_wait() = 0;
  virtual PacketFate gate_management_packet(PacketKind kind) = 0;
};

std::unique_ptr<CheckHooks> make_check_hooks(QueuePair& owner);
std::unique_ptr<FaultHooks> make_fault_hooks(QueuePair& owner, Transport& transport);
DeviceFaultHooks* device_fault_hooks();
bool is_tracing();
void trace_connection(std::string_view event, std::string_view detail);
void trace_retransmission(std::uint32_t queue_pair, std::string_view detail);
void count_dropped_packet(std::uint64_t count = 1);

}  // namespace verbena::device
