#pragma once

#include <memory>
#include <mutex>
#include <vector>

#include "device/verbs/hooks.hpp"
#include "device/verbs/names.hpp"
#include "device/verbs/shared_receive_queue.hpp"

namespace verbena::device {

constexpr bool is_about_queue_pair(ibv_event_type event) {
  return (event >= IBV_EVENT_QP_FATAL && event <= IBV_EVENT_PATH_MIG_ERR) ||
         event == IBV_EVENT_QP_LAST_WQE_REACHED;
}

// Someone who keeps a queue pair alive and hears its events. An XRC receive queue pair can have
// several, in several processes.
class QueuePairUser {
 public:
  virtual ~QueuePairUser() = default;
  // Called with the queue pair's mutex held.
  virtual void on_event(ibv_event_type event) = 0;
  virtual void on_shut_down() {}
};

// What can be done to a queue pair of this process or another.
class QueuePairControl {
 public:
  virtual ~QueuePairControl() = default;
  virtual void modify(const ibv_qp_attr& wish, int mask) = 0;
  virtual ibv_qp_attr query() = 0;
  // The user hears no more. The last to leave ends the queue pair.
  virtual void leave(const QueuePairUser& user) = 0;
};

inline constexpr std::uint32_t kMulticastQueuePair = 0xffffff;

// What a UD message says of itself.
struct Datagram {
  Path path;
  std::uint32_t source;
  std::uint32_t qkey;
  std::optional<std::uint32_t> immediate;  // In host order.
  bool is_solicited;
};

// A queue pair's state and queues; its transport moves the messages. One mutex guards both.
class QueuePair final : public Watcher, public QueuePairControl, public DeferredWork::Debtor {
 public:
  struct Setup {
    ibv_qp_type type;
    std::uint32_t domain;
    ibv_qp_cap capacity;
    bool signals_all;
    std::shared_ptr<CompletionQueue> send_cq;
    std::shared_ptr<CompletionQueue> receive_cq;
    std::shared_ptr<SharedReceiveQueue> shared_queue;
    XrcDomainId xrc_domain;
    bool is_proxy;
  };

  static std::shared_ptr<QueuePair> make(Setup setup, QueuePairUser& user);
  // Stands in for another process's XRC receive queue pair, whose requests are relayed to this one.
  static std::shared_ptr<QueuePair> make_proxy(std::uint32_t number, const XrcDomainId& domain);
  explicit QueuePair(Setup setup);

  [[nodiscard]] const Setup& setup() const { return setup_; }
  [[nodiscard]] std::uint32_t number() const { return number_; }
  [[nodiscard]] std::string name() const { return concat("queue pair ", Hex{number_}); }
  std::shared_ptr<QueuePair> shared() { return shared_as<QueuePair>(); }

  // These take the mutex.
  int post_send(ibv_send_wr* requests, ibv_send_wr** refused);
  int post_all_or_none(std::span<const ibv_send_wr> requests);
  int post_receive(ibv_recv_wr* requests, ibv_recv_wr** refused);
  void modify(const ibv_qp_attr& wish, int mask) override;
  ibv_qp_attr query() override;
  bool join(QueuePairUser& user);
  void leave(const QueuePairUser& user) override;
  void shut_down();
  void on_wake() override;
  void catch_up(const DeferredWork& list) override;
  // For a provider that has input for the queue pair.
  auto with_transport(auto action) {
    const std::scoped_lock lock(mutex_);
    return action(*transport_);
  }

  // These are for the transport and the hooks, which hold it.
  [[nodiscard]] const ibv_qp_attr& attributes() const { return attributes_; }
  [[nodiscard]] ibv_qp_state state() const { return attributes_.qp_state; }
  [[nodiscard]] bool can_receive() const {
    return state() >= IBV_QPS_RTR && state() <= IBV_QPS_SQE;
  }
  SendQueue& sends() { return sends_; }
  [[nodiscard]] bool has_ended() const { return has_ended_; }
  // Sends what can be sent.
  void advance();
  // Has `advance` called once the program has had its chance to post; see deferral.hpp. False if
  // that must not wait, as when the program may be asleep.
  [[nodiscard]] bool advance_later();

  // A connected transport asks before each try at a request, so that faults can step in.
  // `is_oldest` says that all requests before it have completed.
  SendGate gate_send(std::uint32_t position, bool is_oldest) {
    return faults_ ? faults_->gate_send(position, is_oldest) : SendGate();
  }
  // If not, a transport may send a run of requests and ask only about the first.
  [[nodiscard]] bool is_gated() const { return faults_ != nullptr; }
  // And it asks before a message takes a receive. Any status but success fails that receive, except
  // IBV_WC_RNR_RETRY_EXC_ERR, which says that the message finds none.
  ibv_wc_status gate_receive(std::uint64_t bytes, bool is_retry) {
    return faults_ ? faults_->gate_receive(bytes, is_retry) : IBV_WC_SUCCESS;
  }

  // A transport that has packets asks about each.
  PacketFate gate_packet(PacketKind kind, std::uint32_t bytes) {
    return faults_ ? faults_->gate_packet(kind, bytes) : PacketFate();
  }

  // Names the cause of the error completion that comes next.
  void note_cause(const auto&... cause) {
    if (checks_) checks_->note_cause(concat(cause...));
  }
  void note_peer_request() {
    if (checks_) checks_->on_peer_request();
  }
  void note_rnr_wait(bool is_first_refusal, Clock::duration waited, Clock::duration timer) {
    if (checks_) checks_->on_rnr_wait(is_first_refusal, waited, timer);
  }
  // Any status but success stops the send queue. False if it has stopped.
  bool complete_send(ibv_wc_status status);
  // The oldest request binds or invalidates a window. Returns the status to complete it with.
  ibv_wc_status carry_out_oldest_locally();
  // Places it and completes its receive, or returns why it drops it.
  const char* receive_datagram(const Datagram& datagram, Bytes payload);
  // As ReceiveQueue::take.
  bool take_receive(Receive& into, std::uint64_t least_size = 0);
  [[nodiscard]] std::uint32_t receive_domain() const;
  void deliver_received(CompletionQueue& queue, const Completion& completion);
  void deliver(CompletionQueue& queue, Completion completion);
  void raise(ibv_event_type event);
  void note_drained();
  void enter_error();
  // The same, for a peer's request that broke the rules and has no receive to report it.
  void fail_request(bool is_access_error);

 private:
  [[nodiscard]] int check_send(const ibv_send_wr& request, std::uint32_t ahead) const;
  void add_send(const ibv_send_wr& request);
  void advance_after_posting(std::uint32_t first);
  void end_oldest_send(ibv_wc_status status);
  void send_datagrams();
  ibv_wc_status place_datagram(const Receive& receive, const ibv_grh& header, Bytes payload);
  void flush_sends();
  void flush_receives();
  void reset();
  void end();

  const Setup setup_;
  std::uint32_t number_ = 0;

  FairMutex mutex_;
  ibv_qp_attr attributes_{};
  SendQueue sends_;
  ReceiveQueue receives_;
  std::unique_ptr<Transport> transport_;
  std::unique_ptr<FaultHooks> faults_;
  std::unique_ptr<CheckHooks> checks_;
  std::vector<QueuePairUser*> users_;
  PostingBurst burst_{setup_.capacity.max_send_wr};
  Deferrals::One deferral_;
  std::array<const DeferredWork*, 2> listed_in_{};  // Those of its two completion queues.
  bool has_lost_completion_ = false;
  bool has_explained_drop_ = false;
  bool has_ended_ = false;
};

}  // namespace verbena::device
