#include "device/roce/request_target.hpp"

namespace verbena::device::roce {
namespace {

using Verdict = Responder::Verdict;

// One system call vouches for this much of a WRITE.
constexpr std::uint64_t kMappedAhead = 512 << 10;

std::uint32_t right_for(const Packet& request) {
  if (request.is_atomic()) return IBV_ACCESS_REMOTE_ATOMIC;
  if (request.fetches()) return IBV_ACCESS_REMOTE_READ;
  return request.operation == Operation::kWrite ? IBV_ACCESS_REMOTE_WRITE : 0;
}

ibv_sge range_of(const Packet& first) {
  return {first.address, first.is_atomic() ? 8 : first.length, first.rkey};
}

}  // namespace

Access RequestTarget::access_for(std::uint32_t right) const {
  return {xrc_queue_ ? xrc_queue_->domain() : owner_.setup().domain, right, owner_.number()};
}

CompletionQueue& RequestTarget::receive_cq() const {
  return xrc_queue_ ? xrc_queue_->completions() : *owner_.setup().receive_cq;
}

Verdict RequestTarget::admit(const Packet& first) {
  const std::uint32_t right = right_for(first);
  if ((right & ~owner_.attributes().qp_access_flags) != 0) {
    return refuse_request(Verdict::kInvalidRequest,
                          "the queue pair's qp_access_flags lack " + right_names(right));
  }
  if (first.service == Service::kXrc && !find_xrc_queue(first.shared_queue)) {
    return refuse_request(Verdict::kInvalidRequest,
                          concat("this process has no receive queue ", Hex{first.shared_queue},
                                 " in the queue pair's XRC domain"));
  }
  if (!std::exchange(has_seen_request_, true) && owner_.state() == IBV_QPS_RTR) {
    owner_.raise(IBV_EVENT_COMM_EST);
  }
  owner_.note_peer_request();

  const ibv_sge range = range_of(first);
  if (first.is_atomic() && range.addr % range.length != 0) {
    return refuse_request(Verdict::kInvalidRequest, concat("an atomic's address, ", Hex{range.addr},
                                                           ", is not a multiple of 8"));
  }
  if (right == 0 || is_allowed({&range, 1}, access_for(right))) return Verdict::kDone;
  return refuse_key(first, why_refused({&range, 1}, access_for(right)));
}

bool RequestTarget::find_xrc_queue(std::uint32_t number) {
  auto found = numbers_.find_xrc_queue(number);
  if (!found || found->xrc_domain() != owner_.setup().xrc_domain) return false;
  if (found != xrc_queue_) {
    if (holds_receive_) complete_receive(IBV_WC_WR_FLUSH_ERR);
    deliver_completions();
    xrc_queue_ = std::move(found);
  }
  return true;
}

bool RequestTarget::hold_receive() {
  if (!holds_receive_) {
    holds_receive_ = xrc_queue_ ? xrc_queue_->take(receive_) : owner_.take_receive(receive_);
  }
  return holds_receive_;
}

Verdict RequestTarget::find_receive(std::uint64_t bytes) {
  const ibv_wc_status injected = owner_.gate_receive(bytes, false);
  if (injected == IBV_WC_RNR_RETRY_EXC_ERR || !hold_receive()) return Verdict::kNoReceive;
  return injected == IBV_WC_SUCCESS ? Verdict::kDone : fail_receive(injected, "a fault says so");
}

Verdict RequestTarget::place(const Packet& first, std::uint64_t offset, Bytes bytes) {
  if (bytes.empty()) return Verdict::kDone;
  const bool is_write = first.operation == Operation::kWrite;
  const ibv_sge range = range_of(first);
  const SgeList sges = is_write ? SgeList(&range, 1) : receive_.sges();
  const Access access =
      is_write ? access_for(IBV_ACCESS_REMOTE_WRITE)
               : Access{xrc_queue_ ? xrc_queue_->domain() : owner_.receive_domain(), kLocalWrite};
  if (offset + bytes.size() > size_of(sges)) {
    return fail_receive(IBV_WC_LOC_LEN_ERR, too_long(offset + bytes.size(), size_of(sges)));
  }
  // The program has only just posted a receive's memory, but a WRITE's may be long gone.
  if (KeyRefs refs; refs.add(sges, access, offset, bytes.size()) &&
                    (!is_write || is_still_mapped(refs.pieces()[0], first.length - offset))) {
    scatter_last_byte_last(bytes, refs.pieces());
    return Verdict::kDone;
  }
  const std::string cause = why_refused(sges, access);
  return is_write ? refuse_key(first, cause) : fail_receive(IBV_WC_LOC_PROT_ERR, cause);
}

bool RequestTarget::is_still_mapped(const iovec& piece, std::uint64_t rest_of_write) {
  auto* const start = static_cast<std::byte*>(piece.iov_base);
  if (start >= mapped_.data() && start + piece.iov_len <= mapped_.data() + mapped_.size())
    return true;
  const std::size_t size = std::min(rest_of_write, kMappedAhead);
  mapped_ = {start, fault_in(start, size, true) ? size : 0};
  return !mapped_.empty();
}

Verdict RequestTarget::finish(const Packet& last, std::uint64_t length) {
  if (last.extra == Extra::kInvalidate &&
      !MemoryWindow::invalidate(last.immediate, access_for(0))) {
    return fail_receive(
        IBV_WC_LOC_ACCESS_ERR,
        concat("the key ", Hex{last.immediate}, " is of no type 2 window that is bound here"));
  }
  const bool is_write = last.operation == Operation::kWrite;
  if (is_write && last.extra == Extra::kNone) return Verdict::kDone;

  complete_receive(IBV_WC_SUCCESS);
  completions_.back().is_solicited = last.is_solicited;
  ibv_wc& wc = completions_.back().wc;
  wc.byte_len = static_cast<std::uint32_t>(length);
  wc.src_qp = owner_.attributes().dest_qp_num;
  if (is_write) wc.opcode = IBV_WC_RECV_RDMA_WITH_IMM;
  if (last.extra == Extra::kImmediate) {
    wc.wc_flags = IBV_WC_WITH_IMM;
    wc.imm_data = htonl(last.immediate);
  } else if (last.extra == Extra::kInvalidate) {
    wc.wc_flags = IBV_WC_WITH_INV;
    wc.invalidated_rkey = last.immediate;
  }
  return Verdict::kDone;
}

Verdict RequestTarget::apply(const Packet& atomic, std::uint64_t& original) {
  const ibv_sge range = range_of(atomic);
  const Access access = access_for(IBV_ACCESS_REMOTE_ATOMIC);
  KeyRefs refs;
  if (!refs.add({&range, 1}, access) || !fault_in(refs.pieces(), range.length, true)) {
    return refuse_request(Verdict::kAccessError, why_refused({&range, 1}, access));
  }
  void* const address = refs.pieces()[0].iov_base;
  if (reinterpret_cast<std::uintptr_t>(address) % range.length != 0) {
    return refuse_request(Verdict::kInvalidRequest, "an atomic's word is not aligned in memory");
  }
  const std::atomic_ref word(*static_cast<std::uint64_t*>(address));
  if (atomic.operation == Operation::kFetchAdd) {
    original = word.fetch_add(atomic.swap_or_add);
  } else {
    word.compare_exchange_strong(original = atomic.compare, atomic.swap_or_add);
  }
  return Verdict::kDone;
}

bool RequestTarget::send(std::span<const Packet> packets, const Packet& read,
                         std::uint64_t offset) {
  Access access = access_for(IBV_ACCESS_REMOTE_READ);
  if (read.service == Service::kXrc) {  // Later requests may have been for another queue.
    const auto queue = numbers_.find_xrc_queue(read.shared_queue);
    if (!queue || queue->xrc_domain() != owner_.setup().xrc_domain) return false;
    access.domain = queue->domain();
  }
  std::array<iovec, Responder::kLongestRun> storage;
  outbox_.make_room(packets.size(), packets.front().payload_size);
  for (std::size_t i = 0; i < packets.size(); ++i) {
    const std::span payload = outbox_.add(packets[i], fate_of(owner_, packets[i]));
    storage[i] = {payload.data(), payload.size()};
  }
  const Pieces payloads = std::span(storage).first(packets.size());
  const ibv_sge range = range_of(read);
  if (KeyRefs refs; read.length == 0 || (refs.add({&range, 1}, access, offset, size_of(payloads)) &&
                                         safe_copy_(refs.pieces(), payloads))) {
    return true;
  }
  outbox_.take_back(packets.size());
  refuse_request(Verdict::kAccessError, why_refused({&range, 1}, access));
  return false;
}

Verdict RequestTarget::refuse_request(Verdict verdict, const std::string& cause) {
  explain(owner_.name(), " refuses a request of queue pair ", Hex{owner_.attributes().dest_qp_num},
          ": ", cause);
  return verdict;
}

// A request that uses up a receive reports there, rather than by an asynchronous event.
Verdict RequestTarget::refuse_key(const Packet& packet, const std::string& cause) {
  const bool takes_receive = packet.service != Service::kUc && packet.extra == Extra::kImmediate;
  return takes_receive && hold_receive() ? fail_receive(IBV_WC_LOC_ACCESS_ERR, cause)
                                         : refuse_request(Verdict::kAccessError, cause);
}

Verdict RequestTarget::fail_receive(ibv_wc_status status, const std::string& cause) {
  owner_.note_cause(cause);
  complete_receive(status);
  has_failed_receive_ = true;
  if (status == IBV_WC_LOC_ACCESS_ERR) return Verdict::kAccessError;
  return status == IBV_WC_LOC_LEN_ERR ? Verdict::kInvalidRequest : Verdict::kOperationError;
}

void RequestTarget::complete_receive(ibv_wc_status status) {
  holds_receive_ = false;
  completions_.push_back({.wc = {.wr_id = receive_.id, .status = status, .opcode = IBV_WC_RECV}});
}

void RequestTarget::deliver_completions() {
  for (const Completion& completion : completions_)
    owner_.deliver_received(receive_cq(), completion);
  completions_.clear();
}

void RequestTarget::publish() {
  mapped_ = {};
  deliver_completions();
  if (has_failed_receive_ && (failure_ || owner_.setup().type == IBV_QPT_UC)) {
    owner_.enter_error();
  } else if (failure_) {
    owner_.fail_request(failure_ == Verdict::kAccessError);
  }
}

void RequestTarget::halt() {
  if (holds_receive_) complete_receive(IBV_WC_WR_FLUSH_ERR);
  deliver_completions();
  failure_.reset();
  has_failed_receive_ = false;
}

}  // namespace verbena::device::roce
