#include "device/cm/resources.hpp"

#include <fcntl.h>

#include "device/verbs/xrc_domain.hpp"

namespace verbena::device::cm {
namespace {

struct Shared {
  std::recursive_mutex mutex;
  // Held, so that their addresses are not used again if the program destroys them.
  std::shared_ptr<Context> context;
  std::shared_ptr<ProtectionDomain> domain;
  std::weak_ptr<ibv_xrcd> xrc_domain;
};

// False if it is still in use, or already gone.
template <class T>
bool try_destroy(const void* pointer) try {
  objects::destroy<T>(pointer);
  return true;
} catch (const VerbsError&) {
  return false;
}

}  // namespace

ibv_context* shared_context() {
  auto& shared = per_process<Shared>();
  const std::scoped_lock lock(shared.mutex);
  if (!shared.context || !objects::contains(shared.context->c())) {
    shared.context = objects::find<Context>(open_context());
    objects::disown(shared.context->c());
  }
  return shared.context->c();
}

ibv_pd* shared_domain() {
  auto& shared = per_process<Shared>();
  const std::scoped_lock lock(shared.mutex);
  if (!shared.domain || !objects::contains(shared.domain->c())) {
    shared.domain = objects::find<ProtectionDomain>(ProtectionDomain::create(shared_context()));
    objects::disown(shared.domain->c());
  }
  return shared.domain->c();
}

ibv_xrcd* Resources::xrc_domain() {
  if (given_xrc_domain_ != nullptr) return given_xrc_domain_;
  auto& shared = per_process<Shared>();
  const std::scoped_lock lock(shared.mutex);
  shared_xrc_domain_ = shared.xrc_domain.lock();
  if (!shared_xrc_domain_) {
    const ibv_xrcd_init_attr wish{IBV_XRCD_INIT_ATTR_FD | IBV_XRCD_INIT_ATTR_OFLAGS, -1, O_CREAT};
    shared_xrc_domain_.reset(XrcDomain::open(id_.verbs, wish), try_destroy<XrcDomain>);
    shared.xrc_domain = shared_xrc_domain_;
  }
  return shared_xrc_domain_.get();
}

void Resources::make_completion_queue(ibv_cq*& queue, ibv_comp_channel*& channel,
                                      std::uint32_t size) {
  if (queue != nullptr) return;
  channel = CompletionChannel::create(id_.verbs);
  queue = ibv_cq_ex_to_cq(CompletionQueue::create(
      id_.verbs, {.cqe = std::max(size, 1U), .cq_context = &id_, .channel = channel}));
}

void Resources::destroy_unused_completion_queues() {
  for (const auto& [queue, channel] : {std::pair(&id_.send_cq, &id_.send_cq_channel),
                                       std::pair(&id_.recv_cq, &id_.recv_cq_channel)}) {
    if (try_destroy<CompletionQueue>(*queue)) *queue = nullptr;
    if (try_destroy<CompletionChannel>(*channel)) *channel = nullptr;
  }
}

std::shared_ptr<QueuePairHandle> Resources::make_queue_pair(ibv_qp_init_attr_ex& wish) {
  ibv_qp_init_attr_ex full = wish;
  if ((full.comp_mask & IBV_QP_INIT_ATTR_PD) == 0 || full.pd == nullptr) full.pd = id_.pd;
  full.comp_mask |= IBV_QP_INIT_ATTR_PD;
  require(objects::find<ProtectionDomain>(full.pd)->c()->context == id_.verbs, EINVAL,
          "the protection domain is not of the id's context");
  try {
    if (full.qp_type == IBV_QPT_XRC_RECV) {
      if ((full.comp_mask & IBV_QP_INIT_ATTR_XRCD) != 0) given_xrc_domain_ = full.xrcd;
      full.xrcd = xrc_domain();
      full.comp_mask |= IBV_QP_INIT_ATTR_XRCD;
    } else if (full.send_cq == nullptr) {
      make_completion_queue(id_.send_cq, id_.send_cq_channel, full.cap.max_send_wr);
      full.send_cq = id_.send_cq;
    }
    if (full.qp_type != IBV_QPT_XRC_RECV && full.qp_type != IBV_QPT_XRC_SEND) {
      if (full.srq == nullptr) full.srq = id_.srq;
      if (full.recv_cq == nullptr) {
        const auto shared_queue = objects::find_unless_null<SharedReceiveQueue>(full.srq);
        make_completion_queue(id_.recv_cq, id_.recv_cq_channel,
                              shared_queue ? shared_queue->query().max_wr : full.cap.max_recv_wr);
        full.recv_cq = id_.recv_cq;
      }
    }
    auto made = objects::find<QueuePairHandle>(QueuePairHandle::create(id_.verbs, full));
    id_.pd = full.pd;
    wish.cap = full.cap;
    return made;
  } catch (...) {
    given_xrc_domain_ = nullptr;
    destroy_unused_completion_queues();
    throw;
  }
}

void Resources::destroy_queue_pair(const std::shared_ptr<QueuePairHandle>& queue_pair) {
  if (queue_pair) try_destroy<QueuePairHandle>(queue_pair->c());
  given_xrc_domain_ = nullptr;
  destroy_unused_completion_queues();
}

void Resources::make_shared_queue(ibv_srq_init_attr_ex& wish) {
  require(id_.verbs != nullptr && id_.srq == nullptr, EINVAL,
          "the id has no device yet, or has a shared receive queue");
  ibv_srq_init_attr_ex full = wish;
  const auto lacks = [&full](std::uint32_t bit) {
    return (std::exchange(full.comp_mask, full.comp_mask | bit) & bit) == 0;
  };
  if (lacks(IBV_SRQ_INIT_ATTR_PD) || full.pd == nullptr) full.pd = id_.pd;
  if (lacks(IBV_SRQ_INIT_ATTR_TYPE)) {
    full.srq_type = id_.qp_type == IBV_QPT_XRC_RECV ? IBV_SRQT_XRC : IBV_SRQT_BASIC;
  }
  try {
    if (full.srq_type == IBV_SRQT_XRC) {
      if (lacks(IBV_SRQ_INIT_ATTR_XRCD) || full.xrcd == nullptr) full.xrcd = xrc_domain();
      if (lacks(IBV_SRQ_INIT_ATTR_CQ) || full.cq == nullptr) {
        make_completion_queue(id_.recv_cq, id_.recv_cq_channel, full.attr.max_wr);
        full.cq = id_.recv_cq;
      }
    }
    id_.srq = SharedReceiveQueue::create(id_.verbs, full);
    id_.pd = full.pd;
    wish.attr = full.attr;
  } catch (...) {
    destroy_unused_completion_queues();
    throw;
  }
}

void Resources::destroy_shared_queue() {
  if (try_destroy<SharedReceiveQueue>(id_.srq)) id_.srq = nullptr;
  destroy_unused_completion_queues();
}

}  // namespace verbena::device::cm
