#pragma once

#include <deque>
#include <memory>

#include "device/debug/process_faults.hpp"
#include "device/verbs/send_queue.hpp"

namespace verbena::device {

class QueuePair;

// Brings the faults down on one queue pair, whose mutex guards it. A request's fate is chosen when
// it is posted, and met when the transport comes to it, so timing changes neither.
class FaultInjector {
 public:
  // What the transport is to do with a request.
  struct Verdict {
    enum Action { kGo, kWait, kEnd, kLetOvertake } action = kGo;
    ibv_wc_status status = IBV_WC_SUCCESS;  // With kEnd: complete it so, unsent.
  };

  // Null if there are no faults.
  static std::unique_ptr<FaultInjector> make(QueuePair& owner);
  FaultInjector(QueuePair& owner, faults::ProcessFaults& process);

  void on_connected();
  void on_posted(std::uint32_t position, const SendRequest& request);
  // `is_oldest` says that all before it have completed.
  Verdict judge(std::uint32_t position, bool is_oldest);

  // For a message that is about to take a receive: the status with which that fails, if it does.
  // IBV_WC_RNR_RETRY_EXC_ERR says that it finds none.
  ibv_wc_status on_arrival(std::uint64_t bytes, bool is_retry);
  [[nodiscard]] bool is_silent() const { return is_silent_; }
  [[nodiscard]] bool is_cut() const { return is_cut_; }

  // True if it keeps the completion, to deliver it later.
  bool holds_back(std::uint32_t position, const Completion& completion);
  void on_received();
  void release_completions(Clock::time_point due_by = kNever);

  void on_timer();
  void reset();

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

  [[nodiscard]] bool is_reliable() const;
  [[nodiscard]] bool can_happen(const faults::Fault& fault, bool takes_receive) const;
  bool is_due(faults::Trigger& trigger, unsigned operation, std::uint64_t bytes,
              std::string_view name);
  RequestFaults& planned_at(std::uint32_t position) {
    return planned_[position & (planned_.size() - 1)];
  }
  void begin_episode(const faults::Fault& fault);
  void review_silence();
  Verdict judge_without_link(bool is_oldest);

  QueuePair& owner_;
  faults::ProcessFaults& process_;
  const std::uint64_t ordinal_;
  std::vector<faults::Trigger> triggers_;
  std::vector<RequestFaults> planned_;  // Parallel to the send queue.
  std::deque<Held> held_;
  const faults::Fault* arrival_failure_ = nullptr;
  Clock::time_point last_receive_;
  Clock::time_point silent_until_;
  Clock::time_point unready_until_;
  std::optional<Clock::time_point> stalled_since_;
  bool is_silent_ = false;
  bool is_cut_ = false;
};

}  // namespace verbena::device
