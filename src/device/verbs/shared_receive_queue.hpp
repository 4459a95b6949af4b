#pragma once

#include <memory>
#include <mutex>

#include "device/verbs/completion_queue.hpp"
#include "device/verbs/provider.hpp"
#include "device/verbs/receive_queue.hpp"

namespace verbena::device {

// One of type XRC also has a number, a domain and a completion queue of its own.
class SharedReceiveQueue final : public Object, public ibv_srq {
 public:
  static constexpr Kind kKind{"ibv_srq", limits::kSharedQueues};
  static ibv_srq* create(ibv_context* context, ibv_srq_init_attr_ex& wish);

  SharedReceiveQueue(const std::shared_ptr<Context>& owner, const ibv_srq_init_attr_ex& wish);
  ibv_srq* c() { return this; }

  int post(ibv_recv_wr* requests, ibv_recv_wr** refused);
  void modify(const ibv_srq_attr& wish, int mask);
  ibv_srq_attr query();
  [[nodiscard]] std::uint32_t number() const;
  AsyncEvents& async_events() { return async_events_; }

  // For queue pairs.
  bool take(Receive& into, std::uint64_t least_size = 0);
  [[nodiscard]] std::uint32_t domain() const { return domain_; }
  [[nodiscard]] const XrcDomainId& xrc_domain() const { return xrc_domain_; }
  [[nodiscard]] CompletionQueue& completions() const { return *completions_; }

  void retire() override;
  void wait_for_acknowledgements() override {
    async_events_.held().wait_for_none(name(), "ibv_ack_async_event");
  }

 private:
  const Origin origin_;
  const std::uint32_t domain_;
  XrcDomainId xrc_domain_;
  std::shared_ptr<CompletionQueue> completions_;
  std::uint32_t number_ = 0;
  AsyncEvents async_events_;

  std::mutex mutex_;  // Guards the rest, and comes after a queue pair's.
  ReceiveQueue receives_;
  std::uint32_t limit_ = 0;
};

}  // namespace verbena::device
