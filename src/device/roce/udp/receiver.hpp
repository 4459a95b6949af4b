#pragma once

#include <vector>

#include "device/os/reactor.hpp"
#include "device/roce/protocol/icrc.hpp"
#include "device/verbs/lingering.hpp"

namespace verbena::device::roce {

// A packet whose form and ICRC are sound.
struct Arrival {
  Envelope envelope;
  Packet packet;
  Bytes bytes;
};

// Says why, under `--check`, and counts it.
void drop_packet(const Envelope& envelope, std::string_view what, Drop why);
void drop_packet(const Arrival& arrival, Drop why);
// False if it is dropped.
bool admit_packet(Arrival& arrival);

// Reads one UDP socket. A worker does that, or a program's thread that polls a completion queue,
// but only one thread at a time.
class Receiver final : public Watcher, public PollSource {
 public:
  // Called with no lock held.
  class Sink {
   public:
    virtual ~Sink() = default;
    // `is_crowded` says that the socket's buffer is nearly full. Returns true if the program has no
    // cause to poll for such packets, as with a peer's WRITE.
    virtual bool take(std::span<const Arrival> arrivals, bool is_crowded) = 0;
    // The socket has dropped packets, at a time when some came for this queue pair.
    virtual void on_overflow(std::uint32_t /*queue_pair*/) {}
  };

  // Only for bulk data is the socket read in large batches.
  static std::shared_ptr<Receiver> start(PrivateFd socket, const SocketAddress& address,
                                         std::shared_ptr<Sink> sink, bool is_for_bulk);
  Receiver(PrivateFd socket, const SocketAddress& address, std::shared_ptr<Sink> sink,
           bool is_for_bulk);

  [[nodiscard]] std::size_t buffer_size() const { return buffer_size_; }
  // Runs it on the reading thread, after the packets that are in the socket now. Too many are lost.
  void after_input(std::function<void()> action);
  // The socket closes now, or when the thread that is reading it is done.
  void close();

  void on_wake() override;
  bool poll() override;
  bool stop_polling() override;

 private:
  enum Service : unsigned { kBusy = 1, kAgain = 2 };
  struct Buffers;

  void serve_until_done(bool is_poll);
  void serve_poll();
  void serve_wake();
  void linger();
  bool read_batch();
  void split(msghdr& message, Bytes datagram);
  bool is_crowded(std::size_t bytes_just_read);
  [[nodiscard]] bool needs_wake_ups() const;
  void set_polled(bool is_polled);

  const SocketAddress address_;
  const std::size_t buffer_size_;
  const bool is_for_bulk_;
  std::atomic<unsigned> service_ = 0;
  std::atomic<bool> is_closed_ = false;
  std::atomic<bool> is_polled_ = false;  // Then the socket wakes no worker.

  // The thread that has set kBusy has this group.
  PrivateFd socket_;
  std::shared_ptr<Sink> sink_;
  std::shared_ptr<Buffers> buffers_;
  std::vector<Arrival> arrivals_;
  int passive_credit_ = 0;
  bool is_dry_ = false;  // The last read found nothing.
  Lingering lingering_;
  bool was_polled_lately_ = false;
  Clock::time_point next_review_;
  std::uint32_t drops_ = 0;  // As the kernel counts them.
  bool has_overflowed_ = false;
  std::vector<std::uint32_t> busy_queue_pairs_;  // Since the socket was last empty.

  std::mutex mutex_;  // Guards the actions.
  std::vector<std::function<void()>> actions_;
  std::atomic<bool> has_actions_ = false;
};

}  // namespace verbena::device::roce
