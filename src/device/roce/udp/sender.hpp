#pragma once

#include <vector>

#include "device/os/mutex.hpp"
#include "device/os/reactor.hpp"
#include "device/roce/protocol/icrc.hpp"
#include "device/verbs/hooks.hpp"

namespace verbena::device::roce {

// Where packets go, and how.
struct Flow {
  Gid source;
  Gid destination;
  std::uint8_t traffic_class = 0;
  std::uint8_t hop_limit = 0;  // Zero leaves it to the system.
  // Whether the kernel may get a run of packets as one datagram, and cut it up itself or leave that
  // to the network card. Such a card chooses the IPv4 IDs, which only Verbena takes as they come.
  bool is_to_verbena = false;
};

// Sends packets from one address, and gives each its ICRC. Any thread may use it, under any lock.
class Sender final : public Watcher {
 public:
  // The packets of one call, which lie one after another.
  static constexpr std::size_t kMostPackets = 64;
  static constexpr std::size_t kBatchSize = 31 * kMaxPacket;
  using Batch = std::array<std::byte, kBatchSize>;

  explicit Sender(const SocketAddress& address);
  ~Sender() override;

  void send(const Flow& flow, std::span<const std::span<std::byte>> packets);
  void send(const Flow& flow, std::span<std::byte> packet, PacketFate fate);

  std::unique_ptr<Batch> borrow_batch();
  void return_batch(std::unique_ptr<Batch> batch);

  void on_wake() override { send_overtaken(); }

 private:
  struct Datagram;

  // A packet that a fault holds back until another has passed it.
  struct Overtaken {
    Flow flow;
    std::vector<std::byte> bytes;
  };

  void seal(const Flow& flow, std::span<std::byte> packet, std::size_t place_in_run) const;
  void record(const Flow& flow, Bytes packet, std::size_t place_in_run) const;
  void transmit(const Flow& flow, std::span<Datagram> datagrams);
  void send_sealed(const Flow& flow, std::span<std::byte> packet);
  void send_overtaken();

  const SocketAddress address_;
  const PrivateFd socket_;
  std::uint16_t port_ = 0;
  std::atomic<bool> can_segment_ = true;

  InlineMutex mutex_;  // Guards the rest.
  std::vector<std::unique_ptr<Batch>> spare_batches_;
  std::vector<Overtaken> overtaken_;
};

// Packets on their way out, which leave together. It holds memory only while it holds packets.
class Outbox {
 public:
  // The sender and the flow outlive it. Every packet is for that one queue pair.
  Outbox(Sender& sender, const Flow& flow, std::uint32_t destination)
      : sender_(&sender), flow_(flow), destination_(destination) {}

  void send_through(Sender& sender) { sender_ = &sender; }
  // While it is, all packets are lost.
  void set_silent(bool is_silent) { is_silent_ = is_silent; }

  // So that the next packets can be added without sending any.
  void make_room(std::size_t packets, std::size_t payload_of_each);
  // The caller fills in the payload, or takes the packet back.
  std::span<std::byte> add(Packet packet, PacketFate fate);
  void take_back(std::size_t packets);
  void flush();

 private:
  [[nodiscard]] std::span<std::byte> free_space() const;

  Sender* sender_;
  const Flow& flow_;
  const std::uint32_t destination_;
  bool is_silent_ = false;
  std::unique_ptr<Sender::Batch> batch_;
  std::vector<std::span<std::byte>> packets_;
  std::vector<PacketFate> fates_;
};

}  // namespace verbena::device::roce
