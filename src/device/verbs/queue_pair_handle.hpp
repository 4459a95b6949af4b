#pragma once

#include <memory>
#include <optional>
#include <set>

#include "device/verbs/queue_pair.hpp"
#include "device/verbs/request_builder.hpp"

namespace verbena::device {

inline ibv_qp_init_attr_ex extended(const ibv_qp_init_attr& wish, ibv_pd* domain) {
  return {wish.qp_context, wish.send_cq,    wish.recv_cq,        wish.srq, wish.cap,
          wish.qp_type,    wish.sq_sig_all, IBV_QP_INIT_ATTR_PD, domain};
}

// What the program holds of a queue pair.
class QueuePairHandle final : public Object, public QueuePairUser, public ibv_qp_ex {
 public:
  static constexpr Kind kKind{"ibv_qp", limits::kQueuePairs};
  // Writes the capacities that it grants into `wish`.
  static ibv_qp* create(ibv_context* context, ibv_qp_init_attr_ex& wish);
  static ibv_qp* open(ibv_context* context, const ibv_qp_open_attr& wish);
  static QueuePairHandle& of(ibv_qp_ex* qp) { return static_cast<QueuePairHandle&>(*qp); }
  static QueuePairHandle& of(ibv_qp* qp) { return of(reinterpret_cast<ibv_qp_ex*>(qp)); }

  QueuePairHandle(const std::shared_ptr<Context>& owner, ibv_qp_type type, void* program_context);
  ibv_qp* c() { return &qp_base; }

  // Null if it is another process's.
  [[nodiscard]] const std::shared_ptr<QueuePair>& queue_pair() const { return queue_pair_; }
  // Null unless it was made with send_ops_flags.
  RequestBuilder* builder() { return builder_ ? &*builder_ : nullptr; }
  AsyncEvents& async_events() { return async_events_; }

  void modify(const ibv_qp_attr& wish, int mask);
  void query(ibv_qp_attr& attributes, ibv_qp_init_attr& setup);
  int bind_window(ibv_mw& window, const ibv_mw_bind& bind);
  void join_group(const Gid& group);
  // False if it was not in it.
  bool leave_group(const Gid& group);
  void leave_all_groups();

  [[nodiscard]] std::string name() const override {
    return concat("queue pair ", Hex{qp_base.qp_num});
  }
  void on_event(ibv_event_type event) override { async_events_.raise(event); }
  [[nodiscard]] bool is_busy() const override { return is_in_groups_; }
  void retire() override;
  void wait_for_acknowledgements() override {
    async_events_.held().wait_for_none(name(), "ibv_ack_async_event");
  }

 private:
  const Origin origin_;
  std::optional<Reactor::Lease> lease_{std::in_place};
  AsyncEvents async_events_;
  std::shared_ptr<QueuePairControl> control_;
  std::shared_ptr<QueuePair> queue_pair_;
  std::optional<RequestBuilder> builder_;

  std::mutex mutex_;  // Guards `qp_base.state` and the groups; comes before a queue pair's.
  std::set<Gid> groups_;
  std::atomic<bool> is_in_groups_ = false;
};

}  // namespace verbena::device
