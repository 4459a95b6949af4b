#include "device/verbs/send_queue.hpp"

#include <bit>

namespace verbena::device {
namespace {

SgeList sges_of(const ibv_send_wr& request) {
  const bool is_local = request.opcode == IBV_WR_BIND_MW || request.opcode == IBV_WR_LOCAL_INV;
  return {request.sg_list, is_local ? 0 : static_cast<std::size_t>(request.num_sge)};
}

ibv_wc_opcode completion_opcode(ibv_wr_opcode opcode) {
  switch (opcode) {
    case IBV_WR_RDMA_WRITE:
    case IBV_WR_RDMA_WRITE_WITH_IMM:
      return IBV_WC_RDMA_WRITE;
    case IBV_WR_RDMA_READ:
      return IBV_WC_RDMA_READ;
    case IBV_WR_ATOMIC_CMP_AND_SWP:
      return IBV_WC_COMP_SWAP;
    case IBV_WR_ATOMIC_FETCH_AND_ADD:
      return IBV_WC_FETCH_ADD;
    case IBV_WR_LOCAL_INV:
      return IBV_WC_LOCAL_INV;
    case IBV_WR_BIND_MW:
      return IBV_WC_BIND_MW;
    default:
      return IBV_WC_SEND;
  }
}

MemoryWindow::Bind bind_of(const ibv_send_wr& request) {
  const auto& bind = request.bind_mw;
  return {objects::find<MemoryWindow>(bind.mw),
          objects::find_unless_null<MemoryRegion>(bind.bind_info.mr), bind.rkey, bind.bind_info};
}

}  // namespace

ibv_wc_status SendRequest::local_status(std::uint32_t domain) const {
  if (length > limits::kMessage) return IBV_WC_LOC_LEN_ERR;
  if (is_atomic() && length < sizeof(std::uint64_t)) return IBV_WC_LOC_LEN_ERR;
  // Its own memory is first needed for the answer, so the peer acts, or objects, before that.
  return fetches() || is_allowed(sges(), access(domain)) ? IBV_WC_SUCCESS : IBV_WC_LOC_PROT_ERR;
}

bool SendRequest::add_to(KeyRefs& refs, std::uint32_t domain, std::uint64_t offset,
                         std::uint64_t size) const {
  if (inline_data == nullptr) return refs.add(sges(), access(domain), offset, size);
  refs.add_unregistered(inline_data + offset, std::min(size, length - offset));
  return true;
}

SendQueue::SendQueue(ibv_qp_type type, const ibv_qp_cap& capacity, bool signals_all)
    : type_(type),
      capacity_(capacity),
      signals_all_(signals_all),
      mask_(std::bit_ceil(capacity.max_send_wr) - 1),
      requests_(std::make_unique_for_overwrite<SendRequest[]>(mask_ + 1)),
      sges_(std::make_unique_for_overwrite<ibv_sge[]>((mask_ + 1) * capacity.max_send_sge)),
      inline_data_(
          std::make_unique_for_overwrite<std::byte[]>((mask_ + 1) * capacity.max_inline_data)) {}

PostError SendQueue::check(const ibv_send_wr& request, std::uint32_t ahead) const {
  if (end_ + ahead - freed_.load(std::memory_order_acquire) >= capacity_.max_send_wr) {
    return {ENOMEM, "the send queue is full"};
  }
  if (const PostError failure = check_operation(request); failure.error != 0) return failure;
  const SgeList sges = sges_of(request);
  if (sges.size() > capacity_.max_send_sge) return {EINVAL, "num_sge is above max_send_sge"};
  if (!sges.empty() && sges.data() == nullptr) return {EINVAL, "sg_list is null"};
  if ((request.send_flags & IBV_SEND_INLINE) != 0 && size_of(sges) > capacity_.max_inline_data) {
    return {EINVAL, "the inline data is longer than max_inline_data"};
  }
  return {};
}

PostError SendQueue::check_operation(const ibv_send_wr& request) const {
  constexpr PostError kWrongType{EINVAL, "this type of queue pair has no such operation"};
  const bool is_datagram = type_ == IBV_QPT_UD;
  // Read as a number, since the program may have put any there.
  switch (std::bit_cast<unsigned>(request.opcode)) {
    case IBV_WR_SEND:
    case IBV_WR_SEND_WITH_IMM:
      if (is_datagram && request.wr.ud.ah == nullptr) return {EINVAL, "the address handle is null"};
      return {};
    case IBV_WR_RDMA_WRITE:
    case IBV_WR_RDMA_WRITE_WITH_IMM:
    case IBV_WR_SEND_WITH_INV:
    case IBV_WR_LOCAL_INV:
      return is_datagram ? kWrongType : PostError();
    case IBV_WR_RDMA_READ:
    case IBV_WR_ATOMIC_CMP_AND_SWP:
    case IBV_WR_ATOMIC_FETCH_AND_ADD:
      if ((request.send_flags & IBV_SEND_INLINE) != 0) return {EINVAL, "it cannot be inline"};
      return is_datagram || type_ == IBV_QPT_UC ? kWrongType : PostError();
    case IBV_WR_BIND_MW:
      try {
        bind_of(request);
        return is_datagram ? kWrongType : PostError();
      } catch (const VerbsError&) {
        return {EINVAL, "the window or the region is no live object"};
      }
    case IBV_WR_TSO:
    case IBV_WR_DRIVER1:
    case IBV_WR_ATOMIC_WRITE:
      return {EOPNOTSUPP, "the device lacks this operation"};
    default:
      return {EINVAL, "the opcode is unknown"};
  }
}

void SendQueue::add(const ibv_send_wr& request) {
  SendRequest& added = at(end_) = {.id = request.wr_id,
                                   .opcode = request.opcode,
                                   .flags = request.send_flags,
                                   .remote_address = request.wr.rdma.remote_addr,
                                   .rkey = request.wr.rdma.rkey,
                                   .immediate = ntohl(request.imm_data)};
  if (request.opcode == IBV_WR_SEND_WITH_INV || request.opcode == IBV_WR_LOCAL_INV) {
    added.immediate = request.invalidate_rkey;
  } else if (request.opcode == IBV_WR_BIND_MW) {
    binds_.push_back(bind_of(request));
  } else if (added.is_atomic()) {
    added.rkey = request.wr.atomic.rkey;
    added.compare_or_add = request.wr.atomic.compare_add;
    added.swap = request.wr.atomic.swap;
  }
  if (type_ == IBV_QPT_XRC_SEND) added.target = request.qp_type.xrc.remote_srqn;
  if (type_ == IBV_QPT_UD) {
    added.path = static_cast<const AddressHandle*>(request.wr.ud.ah)->path();
    added.target = request.wr.ud.remote_qpn;
    added.rkey = request.wr.ud.remote_qkey;
  }
  copy_payload(request, added);
  ++end_;
}

void SendQueue::copy_payload(const ibv_send_wr& from, SendRequest& to) {
  const std::size_t place = end_ & mask_;
  const SgeList sges = sges_of(from);
  to.length = size_of(sges);
  if (!to.has(IBV_SEND_INLINE)) {
    to.first_sge = sges_.get() + place * capacity_.max_send_sge;
    to.sge_count = static_cast<std::uint32_t>(sges.size());
    std::ranges::copy(sges, sges_.get() + place * capacity_.max_send_sge);
    return;
  }
  std::byte* next = to.inline_data = inline_data_.get() + place * capacity_.max_inline_data;
  for (const ibv_sge& sge : sges) {
    next = std::copy_n(reinterpret_cast<const std::byte*>(sge.addr), sge.length, next);
  }
}

std::optional<Completion> SendQueue::complete(ibv_wc_status status) {
  const SendRequest& request = at(oldest_++);
  if (request.opcode == IBV_WR_BIND_MW) binds_.pop_front();
  if (status == IBV_WC_SUCCESS && !signals_all_ && !request.has(IBV_SEND_SIGNALED)) {
    return std::nullopt;
  }
  return Completion{.wc = {.wr_id = request.id,
                           .status = status,
                           .opcode = completion_opcode(request.opcode),
                           .byte_len = static_cast<std::uint32_t>(request.length)},
                    .places_freed = oldest_,
                    .free_count = &freed_};
}

void SendQueue::clear() {
  binds_.clear();
  freed_ = oldest_ = end_;
}

}  // namespace verbena::device
