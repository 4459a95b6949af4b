#pragma once

#include <atomic>
#include <memory>
#include <mutex>
#include <optional>

#include "device/os/mutex.hpp"
#include "device/os/pending_setup.hpp"
#include "device/stream/link/input.hpp"
#include "device/stream/link/output.hpp"
#include "device/verbs/deferral.hpp"
#include "device/verbs/lingering.hpp"

namespace verbena::device {

class Link;

// A thread that has read or written this much on a link lets others have a turn.
inline constexpr std::size_t kBytesPerTurn = 4 << 20;

// Called by one thread at a time, with no lock held.
class LinkHandler {
 public:
  virtual ~LinkHandler() = default;

  // Both return false if the peer has broken the protocol.
  virtual bool on_frame(Link& link, wire::Kind kind, Bytes body) = 0;
  virtual bool on_data(wire::Kind /*kind*/, Input& /*input*/) { return false; }
  // After a batch of frames, and when there may be room for output again.
  virtual void on_idle() {}
  // The last call, unless the handler was removed first. `error` is zero if we closed the link.
  virtual void on_closed(Link& link, int error) = 0;
  // Whether input must be handled even if the program does not poll again.
  [[nodiscard]] virtual bool needs_wake_ups() const { return true; }
  // Whether the latest input was such that the program has no cause to poll for more.
  [[nodiscard]] virtual bool is_passive() const { return false; }
};

// Frames to and from one peer.
//
// Any thread may send, under any lock. Input is handled by whoever comes first: a worker that the
// stream has woken, or a thread of the program that polls. While the program keeps polling, the
// stream wakes nobody.
class Link final : public Watcher, public PollSource {
 public:
  // Who gets which frames: those that set the link up, and those of a queue pair.
  enum class Role { kControl, kTraffic };

  explicit Link(std::unique_ptr<ByteStream> stream);

  // The link keeps its handlers alive until it closes. False if it already has.
  bool set_handler(Role role, std::shared_ptr<LinkHandler> handler);
  // For the end that dials, before `start`: sends our Offer and the first frame.
  void open(wire::Kind kind, Bytes message, Bytes more = {});
  void start();
  // For the thread that handles input. Only the first offer counts. False if it closes the link.
  bool agree_with(const wire::Offer& peer);
  // What may be sent. Until the peer's first frame, that is what every release understands.
  [[nodiscard]] wire::Protocol protocol() const { return protocol_; }
  // Sends what the stream takes at once, and no more.
  void close(int error = 0);
  // Closes it without telling the handlers.
  void drop();
  void close_at(Clock::time_point deadline);
  void keep_alive(Clock::duration patience);

  [[nodiscard]] bool is_local() const { return is_local_; }
  [[nodiscard]] bool is_closed() const { return is_closed_; }
  [[nodiscard]] std::shared_ptr<DirectAccess> direct_access() const;
  [[nodiscard]] std::optional<SocketAddress> tcp_peer() const;
  // Changes whenever the peer shows life.
  [[nodiscard]] std::uint64_t progress() const { return input_progress_ + output_progress_; }

  // Frames wait for `flush`. Those that are not bounded in number must first ask for room.
  void queue(wire::Kind kind, Bytes message = {}, Pieces payload = {});
  void queue_data(wire::Kind kind, SgeList sges, const Access& access, std::uint64_t offset,
                  std::size_t size);
  void flush();
  void send(wire::Kind kind, Bytes message = {}, Bytes more = {});
  // For acknowledgements, which a program that polls may be about to follow with a reply. On TCP,
  // where each packet is dear, they are held back until the next flush or poll, or the polling
  // ends. If the program is not polling, that needs the caller's promise to call `push_held` soon.
  void flush_lazily(bool will_be_pushed = false);
  void push_held();
  [[nodiscard]] bool is_holding() const { return held_ != Held::kNothing; }
  // The traffic handler has come to need wake-ups, while this link had no input.
  void review_soon() {
    if (is_polled_) wake_soon();
  }
  // Whether any are held back that the caller should now copy into a reply on another link.
  [[nodiscard]] bool overtake_held();
  // If not, the traffic handler's `on_idle` follows when there is.
  [[nodiscard]] bool has_room();
  [[nodiscard]] bool has_output() const { return has_output_; }
  // Whether even short frames should wait.
  [[nodiscard]] bool is_backed_up() const { return is_backed_up_; }
  // As in Output.
  void let_go(wire::Kind kind);
  [[nodiscard]] bool take_fault(wire::Kind kind);

  // For a handler that has copied so much from the peer's memory, which counts towards its turn.
  void note_fetched(std::uint64_t bytes) { bytes_fetched_ += bytes; }

  bool poll() override;
  bool stop_polling() override;
  // Leaves input in the stream, so that the peer has to wait.
  void pause_input(bool paused);

  void on_wake() override;

 private:
  enum class Cause { kWake, kPoll };
  enum class Held { kNothing, kForReply, kOvertaken };
  static constexpr unsigned kBusy = 1;
  static constexpr unsigned kAgain = 2;

  void serve_until_done(Cause cause);
  void serve(Cause cause);
  void write_output();
  void linger();
  void resume_output();
  bool read_batch();
  void take_offer(Bytes padding);
  [[nodiscard]] std::uint64_t bytes_taken() const { return input_->bytes_read() + bytes_fetched_; }
  void set_quiet(bool is_quiet);
  void set_polled(bool is_polled);
  void review_polling();
  void finish();
  void note_output();
  LinkHandler* handler(Role role);

  const bool is_local_;
  bool is_dialler_ = false;  // Set before it starts.
  std::atomic<bool> is_closed_ = false;
  std::atomic<Clock::time_point> deadline_{kNever};

  mutable InlineMutex mutex_;  // Guards this group; `stream_` changes only under it and kBusy.
  std::unique_ptr<ByteStream> stream_;
  Output output_;
  std::array<std::shared_ptr<LinkHandler>, 2> handlers_;
  int close_error_ = 0;
  bool has_appended_ = false;  // To the stream itself, past `output_`.
  DeferralBudget holding_budget_{DeferralBudget::kForAPacket};
  Clock::time_point held_since_;

  // Written under `mutex_`, read without.
  std::atomic<bool> handlers_changed_ = false;
  std::atomic<bool> has_output_ = false;
  std::atomic<Held> held_ = Held::kNothing;
  std::atomic<bool> is_congested_ = false;
  std::atomic<bool> is_backed_up_ = false;
  std::atomic<std::uint64_t> output_progress_ = 0;

  std::atomic<unsigned> service_ = 0;  // The thread that has set kBusy writes the rest.
  std::optional<Input> input_;
  std::optional<PendingSetup> setup_{std::in_place};  // Until the first frames have been handled.
  std::array<std::shared_ptr<LinkHandler>, 2> served_handlers_;
  bool has_agreed_ = false;
  std::atomic<wire::Protocol> protocol_;
  std::uint64_t bytes_fetched_ = 0;
  std::atomic<std::uint64_t> input_progress_ = 0;
  std::atomic<bool> is_polled_ = false;
  Lingering lingering_;
  bool was_polled_lately_ = false;
  Clock::time_point next_review_;

  std::atomic<bool> is_paused_ = false;
};

}  // namespace verbena::device
