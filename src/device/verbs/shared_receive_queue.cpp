#include "device/verbs/shared_receive_queue.hpp"

#include "device/verbs/device.hpp"
#include "device/verbs/xrc_domain.hpp"

namespace verbena::device {
namespace {

void check_depth(std::uint32_t depth) {
  require(depth != 0 && depth <= limits::kWorkRequests, EINVAL, "max_wr is out of range");
}

}  // namespace

ibv_srq* SharedReceiveQueue::create(ibv_context* context, ibv_srq_init_attr_ex& wish) {
  const auto has = [&wish](std::uint32_t bits) { return (wish.comp_mask & bits) == bits; };
  const ibv_srq_type type = has(IBV_SRQ_INIT_ATTR_TYPE) ? wish.srq_type : IBV_SRQT_BASIC;
  require(wish.comp_mask < IBV_SRQ_INIT_ATTR_TM && type <= IBV_SRQT_XRC, EOPNOTSUPP,
          "tag matching is not supported");
  require(has(IBV_SRQ_INIT_ATTR_PD), EINVAL, "a shared receive queue needs a protection domain");
  objects::find<ProtectionDomain>(wish.pd);
  check_depth(wish.attr.max_wr);
  require(wish.attr.max_sge <= kMaxSge, EINVAL, "max_sge is too large");
  wish.attr.max_sge = std::max(wish.attr.max_sge, 1U);

  const auto queue = std::make_shared<SharedReceiveQueue>(objects::find<Context>(context), wish);
  if (type == IBV_SRQT_BASIC) return objects::add(queue, {context, wish.pd});

  require(has(IBV_SRQ_INIT_ATTR_XRCD | IBV_SRQ_INIT_ATTR_CQ), EINVAL,
          "an XRC receive queue needs a domain and a completion queue");
  queue->xrc_domain_ = objects::find<XrcDomain>(wish.xrcd)->id();
  queue->completions_ = objects::find<CompletionQueue>(wish.cq);
  queue->number_ = Device::instance().provider().assign_number(queue);
  return objects::add(queue, {context, wish.pd, wish.xrcd, wish.cq});
}

SharedReceiveQueue::SharedReceiveQueue(const std::shared_ptr<Context>& owner,
                                       const ibv_srq_init_attr_ex& wish)
    : ibv_srq{owner->c(), wish.srq_context, wish.pd},
      domain_(wish.pd->handle),
      async_events_(owner, {.srq = this}),
      receives_(wish.attr.max_wr, wish.attr.max_sge) {}

int SharedReceiveQueue::post(ibv_recv_wr* requests, ibv_recv_wr** refused) {
  const std::scoped_lock lock(mutex_);
  return post_each(requests, refused, [this](const auto& one) {
    const PostError failure = receives_.post(one);
    if (failure.error == 0) return 0;
    return receives_.explain_refused("ibv_post_srq_recv", "a shared queue", one, failure);
  });
}

bool SharedReceiveQueue::take(Receive& into, std::uint64_t least_size) {
  const std::scoped_lock lock(mutex_);
  if (!receives_.take(into, least_size)) return false;
  if (receives_.count() < limit_) {
    limit_ = 0;
    async_events_.raise(IBV_EVENT_SRQ_LIMIT_REACHED);
  }
  return true;
}

void SharedReceiveQueue::modify(const ibv_srq_attr& wish, int mask) {
  require((mask & ~(IBV_SRQ_MAX_WR | IBV_SRQ_LIMIT)) == 0, EINVAL, "an attribute is unknown");
  const std::scoped_lock lock(mutex_);
  const std::uint32_t depth = (mask & IBV_SRQ_MAX_WR) != 0 ? wish.max_wr : receives_.depth();
  const std::uint32_t limit = (mask & IBV_SRQ_LIMIT) != 0 ? wish.srq_limit : limit_;
  check_depth(depth);
  require(depth >= receives_.count(), EINVAL, "the queue holds more receives than that");
  require(limit <= depth, EINVAL, "the limit is above max_wr");
  if (depth != receives_.depth()) receives_.set_depth(depth);
  limit_ = limit;
}

ibv_srq_attr SharedReceiveQueue::query() {
  const std::scoped_lock lock(mutex_);
  return {receives_.depth(), receives_.max_sge(), limit_};
}

std::uint32_t SharedReceiveQueue::number() const {
  require(number_ != 0, EOPNOTSUPP, "only an XRC receive queue has a number");
  return number_;
}

void SharedReceiveQueue::retire() {
  if (number_ != 0 && origin_.is_inherited()) return;
  if (number_ != 0) Device::instance().provider().release_number(number_);
  const std::scoped_lock lock(mutex_);
  receives_.clear();
  async_events_.withdraw();
}

}  // namespace verbena::device
