#pragma once

#include <deque>

#include "device/debug/process_faults.hpp"
#include "device/verbs/hooks.hpp"

namespace verbena::device {

// Applies the faults to one queue pair, whose mutex guards it. A request's faults are chosen when
// it is posted, and applied when the transport comes to it, so timing changes neither.
class FaultInjector final : public FaultHooks {
 public:
  FaultInjector(QueuePair& owner, Transport& transport, faults::ProcessFaults& process);

  void on_connected() override;
  void on_posted(std::uint32_t position, const SendRequest& request) override;
  SendGate gate_send(std::uint32_t position, bool is_oldest) override;
  ibv_wc_status gate_receive(std::uint64_t bytes, bool is_retry) override;
  PacketFate gate_packet(PacketKind kind, std::uint32_t bytes) override;
  std::optional<ibv_wc_status> send_datagram(std::uint32_t position) override;
  [[nodiscard]] bool drops_datagrams() const override { return is_silent_; }
  bool holds_back(std::uint32_t position, const Completion& completion) override;
  void on_received() override;
  void on_timer() override;
  void reset() override;

 private:
  struct RequestFaults {
    Clock::time_point not_before;
    const faults::Fault* episode = nullptr;
    const faults::Fault* failure = nullptr;
    Clock::duration lateness{};
    bool is_lost = false;
    bool is_overtaken = false;
  };
  struct Held {
    Completion completion;
    Clock::time_point due;
  };
  // A datagram that waits for the next one to pass it.
  struct Overtaken {
    SendRequest request;
    std::vector<std::byte> payload;
    Clock::time_point due;
    bool is_passed = false;
  };

  [[nodiscard]] bool is_reliable() const;
  [[nodiscard]] bool can_happen(const faults::Fault& fault, bool takes_receive) const;
  bool is_due(faults::Trigger& trigger, unsigned operation, std::uint64_t bytes,
              std::string_view name);
  RequestFaults& planned_at(std::uint32_t position) {
    return planned_[position & (planned_.size() - 1)];
  }
  void begin_episode(const faults::Fault& fault);
  void review_silence();
  SendGate gate_without_link(bool is_oldest);
  void send_overtaken();
  void release_completions(Clock::time_point due_by = kNever);

  QueuePair& owner_;
  Transport& transport_;
  faults::ProcessFaults& process_;
  const std::uint64_t ordinal_;
  std::vector<faults::Trigger> triggers_;
  std::vector<RequestFaults> planned_;  // Parallel to the send queue.
  std::deque<Held> held_;
  std::optional<Overtaken> overtaken_;
  const faults::Fault* arrival_failure_ = nullptr;
  Clock::time_point last_receive_;
  Clock::time_point silent_until_;
  Clock::time_point unready_until_;
  std::optional<Clock::time_point> stalled_since_;
  bool is_silent_ = false;
  bool is_cut_ = false;
};

}  // namespace verbena::device
