#include "device/verbs/queue_pair_handle.hpp"

#include "device/verbs/device.hpp"
#include "device/verbs/xrc_domain.hpp"

namespace verbena::device {
namespace {

std::uint64_t operations_of(ibv_qp_type type) {
  constexpr std::uint64_t kMessages = IBV_QP_EX_WITH_SEND | IBV_QP_EX_WITH_SEND_WITH_IMM;
  constexpr std::uint64_t kReliableOnly = IBV_QP_EX_WITH_RDMA_READ |
                                          IBV_QP_EX_WITH_ATOMIC_CMP_AND_SWP |
                                          IBV_QP_EX_WITH_ATOMIC_FETCH_AND_ADD;
  constexpr std::uint64_t kAll = IBV_QP_EX_WITH_TSO - 1;
  if (type == IBV_QPT_UD) return kMessages;
  return type == IBV_QPT_UC ? kAll & ~kReliableOnly : kAll;
}

ibv_qp_cap granted(ibv_qp_cap wish, bool receives) {
  if (!receives) wish.max_recv_wr = wish.max_recv_sge = 0;
  require(std::max(wish.max_send_wr, wish.max_recv_wr) <= limits::kWorkRequests, EINVAL,
          "a queue is deeper than max_qp_wr");
  require(std::max(wish.max_send_sge, wish.max_recv_sge) <= kMaxSge, EINVAL,
          "a request is longer than max_sge");
  require(wish.max_inline_data <= limits::kMaxInline, EINVAL, "max_inline_data is too large");
  wish.max_send_sge = std::max(wish.max_send_sge, 1U);
  wish.max_inline_data = std::max(wish.max_inline_data, limits::kMinInline);
  if (receives) wish.max_recv_sge = std::max(wish.max_recv_sge, 1U);
  return wish;
}

QueuePair::Setup setup_for(const ibv_qp_init_attr_ex& wish) {
  const auto has = [&wish](std::uint32_t bit) { return (wish.comp_mask & bit) != 0; };
  constexpr std::uint32_t kKnown = IBV_QP_INIT_ATTR_PD | IBV_QP_INIT_ATTR_XRCD |
                                   IBV_QP_INIT_ATTR_CREATE_FLAGS | IBV_QP_INIT_ATTR_SEND_OPS_FLAGS;
  const ibv_qp_type type = wish.qp_type;
  require(type != IBV_QPT_RAW_PACKET && type != IBV_QPT_DRIVER && !has(~kKnown) &&
              (!has(IBV_QP_INIT_ATTR_CREATE_FLAGS) || wish.create_flags == 0),
          EOPNOTSUPP, "a feature of the queue pair is not supported");
  require(
      !has(IBV_QP_INIT_ATTR_SEND_OPS_FLAGS) || (wish.send_ops_flags & ~operations_of(type)) == 0,
      EOPNOTSUPP, "an operation is not supported on this type of queue pair");

  QueuePair::Setup setup{.type = type, .signals_all = wish.sq_sig_all != 0};
  if (type == IBV_QPT_XRC_RECV) {
    require(has(IBV_QP_INIT_ATTR_XRCD), EINVAL, "an XRC receive queue pair needs an XRC domain");
    setup.xrc_domain = objects::find<XrcDomain>(wish.xrcd)->id();
    return setup;
  }
  require((type >= IBV_QPT_RC && type <= IBV_QPT_UD) || type == IBV_QPT_XRC_SEND, EINVAL,
          "the type of queue pair is unknown");
  require(has(IBV_QP_INIT_ATTR_PD), EINVAL, "the queue pair needs a protection domain");
  setup.domain = objects::find<ProtectionDomain>(wish.pd)->c()->handle;
  setup.send_cq = objects::find<CompletionQueue>(wish.send_cq);
  if (type != IBV_QPT_XRC_SEND) {
    setup.receive_cq = objects::find<CompletionQueue>(wish.recv_cq);
    setup.shared_queue = objects::find_unless_null<SharedReceiveQueue>(wish.srq);
    require(!setup.shared_queue || setup.shared_queue->xrc_domain() == XrcDomainId{}, EINVAL,
            "an XRC receive queue serves only XRC");
  }
  setup.capacity = granted(wish.cap, setup.receive_cq && !setup.shared_queue);
  return setup;
}

}  // namespace

QueuePairHandle::QueuePairHandle(const std::shared_ptr<Context>& owner, ibv_qp_type type,
                                 void* program_context)
    : ibv_qp_ex{.qp_base = {.context = owner->c(), .qp_context = program_context, .qp_type = type}},
      async_events_(owner, {.qp = &qp_base}) {}

ibv_qp* QueuePairHandle::create(ibv_context* context, ibv_qp_init_attr_ex& wish) {
  const auto owner = objects::find<Context>(context);
  const QueuePair::Setup setup = setup_for(wish);
  const auto handle = std::make_shared<QueuePairHandle>(owner, setup.type, wish.qp_context);
  if ((wish.comp_mask & IBV_QP_INIT_ATTR_SEND_OPS_FLAGS) != 0 && setup.send_cq) {
    handle->builder_.emplace(wish.send_ops_flags, setup.capacity);
  }
  handle->control_ = handle->queue_pair_ = QueuePair::make(setup, *handle);
  wish.cap = setup.capacity;

  ibv_qp& qp = handle->qp_base;
  qp.qp_num = handle->queue_pair_->number();
  if (setup.type == IBV_QPT_XRC_RECV) {
    objects::find<XrcDomain>(wish.xrcd)->adopt(handle->queue_pair_);
    return objects::add(handle, {context, wish.xrcd});
  }
  qp.pd = wish.pd;
  qp.send_cq = wish.send_cq;
  if (setup.receive_cq) qp.recv_cq = wish.recv_cq;
  if (setup.shared_queue) qp.srq = wish.srq;
  return objects::add(handle, {context, qp.pd, qp.send_cq, qp.recv_cq, qp.srq});
}

ibv_qp* QueuePairHandle::open(ibv_context* context, const ibv_qp_open_attr& wish) {
  constexpr std::uint32_t kNeeded =
      IBV_QP_OPEN_ATTR_NUM | IBV_QP_OPEN_ATTR_XRCD | IBV_QP_OPEN_ATTR_TYPE;
  require(wish.comp_mask < IBV_QP_OPEN_ATTR_RESERVED, EOPNOTSUPP, "a comp_mask bit is unknown");
  require((wish.comp_mask & kNeeded) == kNeeded && wish.qp_type == IBV_QPT_XRC_RECV, EINVAL,
          "only an XRC receive queue pair can be opened, by its number and domain");
  const XrcDomainId domain = objects::find<XrcDomain>(wish.xrcd)->id();
  const auto handle = std::make_shared<QueuePairHandle>(
      objects::find<Context>(context), wish.qp_type,
      (wish.comp_mask & IBV_QP_OPEN_ATTR_CONTEXT) != 0 ? wish.qp_context : nullptr);
  handle->qp_base.qp_num = wish.qp_num;

  Provider& provider = Device::instance().provider();
  if (const auto own = provider.find_queue_pair(wish.qp_num)) {
    require(own->setup().xrc_domain == domain && own->join(*handle), EINVAL,
            "the domain has no queue pair of that number");
    handle->control_ = handle->queue_pair_ = own;
  } else {
    handle->control_ = provider.open_queue_pair(wish.qp_num, domain, *handle);
  }
  handle->qp_base.state = handle->control_->query().qp_state;
  return objects::add(handle, {context, wish.xrcd});
}

void QueuePairHandle::modify(const ibv_qp_attr& wish, int mask) {
  const std::scoped_lock lock(mutex_);
  control_->modify(wish, mask);
  if ((mask & IBV_QP_STATE) != 0) qp_base.state = wish.qp_state;
}

void QueuePairHandle::query(ibv_qp_attr& attributes, ibv_qp_init_attr& setup) {
  const std::scoped_lock lock(mutex_);
  attributes = control_->query();
  qp_base.state = attributes.qp_state;
  setup = {qp_base.qp_context,
           qp_base.send_cq,
           qp_base.recv_cq,
           qp_base.srq,
           attributes.cap,
           qp_base.qp_type,
           queue_pair_ && queue_pair_->setup().signals_all};
}

int QueuePairHandle::bind_window(ibv_mw& window, const ibv_mw_bind& bind) {
  if (!queue_pair_ || (bind.bind_info.mw_access_flags & IBV_ACCESS_ZERO_BASED) != 0) return EINVAL;
  ibv_send_wr request{.wr_id = bind.wr_id, .opcode = IBV_WR_BIND_MW, .send_flags = bind.send_flags};
  request.bind_mw = {&window, ibv_inc_rkey(window.rkey), bind.bind_info};
  const int error = queue_pair_->post_send(&request, nullptr);
  if (error == 0) window.rkey = request.bind_mw.rkey;
  return error;
}

void QueuePairHandle::join_group(const Gid& group) {
  require(queue_pair_ && !origin_.is_inherited(), EINVAL, "the queue pair is another process's");
  require(qp_base.qp_type == IBV_QPT_UD, EINVAL, "only a UD queue pair can join a group");
  require(to_address(group).is_multicast(), EINVAL, "the GID is not a group's");
  const std::scoped_lock lock(mutex_);
  Device::instance().provider().attach_multicast(group, queue_pair_);
  groups_.insert(group);
  is_in_groups_ = true;
}

bool QueuePairHandle::leave_group(const Gid& group) {
  const std::scoped_lock lock(mutex_);
  if (groups_.erase(group) == 0) return false;
  is_in_groups_ = !groups_.empty();
  if (!origin_.is_inherited()) Device::instance().provider().detach_multicast(group, *queue_pair_);
  return true;
}

void QueuePairHandle::leave_all_groups() {
  while (!groups_.empty()) leave_group(Gid(*groups_.begin()));
}

void QueuePairHandle::retire() {
  if (origin_.is_inherited()) return;
  leave_all_groups();
  control_->leave(*this);
  async_events_.withdraw();
  lease_.reset();
}

}  // namespace verbena::device
