#pragma once

#include <atomic>
#include <memory>
#include <mutex>
#include <span>

#include "device/os/mutex.hpp"
#include "device/verbs/context.hpp"
#include "device/verbs/deferral.hpp"
#include "device/verbs/polling.hpp"

namespace verbena::device {

class CompletionQueue;

class CompletionChannel final : public Object {
 public:
  static constexpr Kind kKind{"ibv_comp_channel"};
  static ibv_comp_channel* create(ibv_context* context);

  ibv_comp_channel* c() { return &channel_; }
  // The caller has read a token from the descriptor. Null if its event was withdrawn.
  CompletionQueue* take_event();

 private:
  friend class CompletionQueue;
  ibv_comp_channel channel_{};
  EventQueue<CompletionQueue*> events_;
};

class PollObserver {
 public:
  virtual ~PollObserver() = default;
  virtual void on_polled(std::uint32_t places_freed) = 0;
};

struct Completion {
  ibv_wc wc;
  bool is_solicited;
  // As on an adapter, a send queue gets its places back only when the program polls.
  std::uint32_t places_freed;
  std::atomic<std::uint32_t>* free_count;
  PollObserver* observer;
  std::uint64_t timestamp;
  std::uint64_t wall_clock;
};

// ibv_cq is the first part of ibv_cq_ex, so the program may hold either.
class CompletionQueue final : public Object, public ibv_cq_ex {
 public:
  static constexpr Kind kKind{"ibv_cq", limits::kCompletionQueues};
  static ibv_cq_ex* create(ibv_context* context, const ibv_cq_init_attr_ex& wish);
  static CompletionQueue& of(ibv_cq_ex* queue) { return static_cast<CompletionQueue&>(*queue); }
  static CompletionQueue& of(ibv_cq* queue) { return of(reinterpret_cast<ibv_cq_ex*>(queue)); }

  CompletionQueue(const std::shared_ptr<Context>& owner, const ibv_cq_init_attr_ex& wish);
  ibv_cq_ex* c() { return this; }

  // For queue pairs. `push` is false if the queue has overrun.
  [[nodiscard]] bool push(const Completion& completion);
  void purge(std::uint32_t queue_pair);
  // `is_in_memory` says that polling the source takes no system call.
  template <class Source>
  void note_source(const std::shared_ptr<Source>& source, bool is_in_memory) {
    sources_.note(source);
    is_fed_locally_.store(is_in_memory, std::memory_order_relaxed);
  }
  DeferredWork& deferred_work() { return deferred_work_; }
  // A program that posts bursts may never find the queue empty. It should read the sources all the
  // same, since a worker would only get in its way.
  void note_burst() { has_seen_burst_.store(true, std::memory_order_relaxed); }
  // Changes whenever the program polls.
  [[nodiscard]] std::uint32_t polls() const { return polls_.load(std::memory_order_relaxed); }
  [[nodiscard]] bool is_armed() const { return armed_for_ != Arming::kNothing; }
  [[nodiscard]] static bool is_any_armed() { return armed_queues_ != 0; }
  // Whether a thread that has just armed it is polling its sources.
  [[nodiscard]] bool is_watched() const { return watchers_ != 0; }

  // For the program.
  int poll(std::span<ibv_wc> into);
  void arm(bool solicited_only);
  void on_event_taken();
  void resize(int entries);
  UnacknowledgedEvents& held_events() { return held_events_; }
  AsyncEvents& async_events() { return async_events_; }

  // For ibv_start_poll and its kin. The cursor is one thread's from a successful start to the end.
  bool start_cursor();
  bool advance_cursor();
  void end_cursor() { cursor_mutex_.unlock(); }
  [[nodiscard]] const Completion& cursor() const { return cursor_; }

  void retire() override;
  void wait_for_acknowledgements() override;

 private:
  enum class Arming { kNothing, kSolicited, kAny };

  bool has_completions();
  void watch();
  Completion& at(std::uint32_t position) { return ring_[(first_ + position) & capacity_]; }
  const Completion& pop();
  void stamp(Completion& completion);
  void notify(const Completion& completion);
  void set_arming(Arming arming);

  static inline std::atomic<int> armed_queues_;  // In this process.

  const bool stamps_time_;
  const bool ignores_overrun_;
  AsyncEvents async_events_;
  UnacknowledgedEvents held_events_;
  PolledSources sources_;
  DeferredWork deferred_work_;
  std::atomic<std::uint32_t> polls_ = 0;
  std::atomic<bool> has_seen_burst_ = false;
  std::atomic<std::uint32_t> idle_polls_ = 0;  // Since it was last armed; a hint.
  std::atomic<unsigned> watchers_ = 0;
  std::atomic<bool> has_event_for_old_completion_ = false;  // Until the next poll.
  std::atomic<bool> is_fed_locally_ = false;  // Otherwise a watch takes a core from the kernel.

  InlineMutex mutex_;  // Guards this group. The atomics are also read without it.
  std::shared_ptr<CompletionChannel> channel_;
  std::unique_ptr<Completion[]> ring_;
  std::uint32_t capacity_ = 0;  // One less than a power of two, as on adapters.
  std::uint32_t first_ = 0;
  std::atomic<std::uint32_t> count_ = 0;
  std::atomic<Arming> armed_for_ = Arming::kNothing;
  bool has_overrun_ = false;
  std::uint64_t last_wall_clock_ = 0;
  SpinPolicy spin_policy_;

  std::mutex cursor_mutex_;
  Completion cursor_{};
};

}  // namespace verbena::device
