#include "device/stream/responder.hpp"

#include "device/os/random.hpp"
#include "device/stream/direct_batch.hpp"
#include "device/verbs/names.hpp"

namespace verbena::device {
namespace {

using wire::NakCode;
using wire::Operation;
using wire::Request;

constexpr auto kSignOfLife = std::chrono::milliseconds(10);
constexpr std::uintptr_t kSmallestPage = 4096;

std::uint32_t right_for(Operation operation) {
  switch (operation) {
    case Operation::kWrite:
      return IBV_ACCESS_REMOTE_WRITE;
    case Operation::kRead:
      return IBV_ACCESS_REMOTE_READ;
    case Operation::kCompareSwap:
    case Operation::kFetchAdd:
      return IBV_ACCESS_REMOTE_ATOMIC;
    default:
      return 0;
  }
}

bool takes_receive(const Request& request) {
  return request.operation == Operation::kSend ||
         (request.operation == Operation::kWrite && request.has(Request::kImmediate));
}

// What the requester hears when its receive ends with this status.
NakCode nak_code_for(ibv_wc_status status) {
  if (status == IBV_WC_LOC_ACCESS_ERR) return NakCode::kAccess;
  return status == IBV_WC_LOC_LEN_ERR ? NakCode::kInvalidRequest : NakCode::kOperation;
}

bool is_fatal(NakCode nak_code) { return nak_code >= NakCode::kInvalidRequest; }

std::uint64_t apply(Operation operation, const wire::Operands& operands, void* address) {
  const std::atomic_ref word(*static_cast<std::uint64_t*>(address));
  std::uint64_t value = operands.compare_or_add.value();
  if (operation == Operation::kFetchAdd) return word.fetch_add(value);
  word.compare_exchange_strong(value, operands.swap.value());
  return value;
}

}  // namespace

void Responder::set_qp_link(std::shared_ptr<QpLink> qp_link) {
  publish();
  qp_link_ = std::move(qp_link);
  responses_ = ResponseQueue(qp_link_ ? random_value<std::uint32_t>() : 0);
  incoming_.reset();
  held_until_.reset();
  is_ignoring_ = is_failing_ = false;
}

std::uint32_t Responder::rights() const {
  if (!owner_.can_receive() || is_failing_) return 0;
  const bool may_fetch = is_reliable() && owner_.attributes().max_dest_rd_atomic != 0;
  return owner_.attributes().qp_access_flags &
         (may_fetch ? kRemoteRights : std::uint32_t{IBV_ACCESS_REMOTE_WRITE});
}

std::uint8_t Responder::rnr_timer() const {
  const std::uint8_t timer = owner_.attributes().min_rnr_timer;
  return timer == 0 && qp_link_ && qp_link_->is_managed ? wire::Nak::kManagersTimer : timer;
}

Access Responder::remote_access(std::uint32_t right) const {
  return {xrc_queue_ ? xrc_queue_->domain() : owner_.setup().domain, right, owner_.number()};
}

CompletionQueue& Responder::receive_cq() const {
  return xrc_queue_ ? xrc_queue_->completions() : *owner_.setup().receive_cq;
}

SgeList Responder::destination() const {
  return incoming_->is_write() ? SgeList(&incoming_->target, 1) : receive_.sges();
}

Responder::Verdict Responder::on_request(const Request& request, Bytes rest) {
  if (request.operation < Operation::kSend || request.operation > Operation::kFetchAdd ||
      request.length.value() > limits::kMessage || responses_.is_overfull()) {
    return Verdict::kMalformed;
  }
  incoming_.reset();
  if (is_failing_ || (is_ignoring_ && !request.has(Request::kRestart))) return Verdict::kHandled;
  is_ignoring_ = false;

  const std::uint32_t right = right_for(request.operation);
  const bool fetches = (right & ~IBV_ACCESS_REMOTE_WRITE) != 0;
  const ibv_qp_type type = owner_.setup().type;
  if (type == IBV_QPT_XRC_SEND || (fetches && !is_reliable())) return Verdict::kMalformed;
  if (!fetches) incoming_ = {request};
  if (!owner_.can_receive()) {
    refuse_request(owner_.state() == IBV_QPS_ERR ? NakCode::kGone : NakCode::kNotConnected);
  } else if ((right & ~rights()) != 0) {
    refuse_request(NakCode::kInvalidRequest,
                   (right & owner_.attributes().qp_access_flags) != 0
                       ? "max_dest_rd_atomic is 0, which allows no READ or atomic"
                       : "the queue pair's qp_access_flags lack " + right_names(right));
  } else if (type == IBV_QPT_XRC_RECV && !find_xrc_queue(request.shared_queue.value())) {
    incoming_.reset();
    return Verdict::kForAnotherProcess;
  } else {
    if (!std::exchange(has_seen_request_, true) && owner_.state() == IBV_QPS_RTR) {
      owner_.raise(IBV_EVENT_COMM_EST);
    }
    owner_.note_peer_request();
    qp_link_->note_request(!takes_receive(request));
    if (!(fetches ? start_fetch(request, rest) : start_payload(request, rest))) {
      return Verdict::kMalformed;
    }
    return Verdict::kHandled;
  }
  // An unreliable connection acknowledges what it drops once all of it has come.
  if (!is_reliable() &&
      (request.has(Request::kByReference) || !rest.empty() || request.length.value() == 0)) {
    drop_unreliable();
  }
  return Verdict::kHandled;
}

bool Responder::find_xrc_queue(std::uint32_t number) {
  auto found = numbers_.find_xrc_queue(number);
  if (!found || found->xrc_domain() != owner_.setup().xrc_domain) return false;
  if (found != xrc_queue_) {
    if (holds_receive_) complete_receive(IBV_WC_WR_FLUSH_ERR);
    settle();
    xrc_queue_ = std::move(found);
  }
  return true;
}

bool Responder::start_fetch(const Request& request, Bytes rest) {
  const Access access = remote_access(right_for(request.operation));
  if (request.operation == Operation::kRead) {
    const ibv_sge source{request.address.value(), request.length.value(), request.rkey.value()};
    if (is_allowed({&source, 1}, access)) {
      responses_.add(ResponseQueue::Read{source, access});
    } else {
      refuse_request(NakCode::kAccess, why_refused({&source, 1}, access));
    }
    return true;
  }

  const auto operands = wire::take<wire::Operands>(rest);
  if (!operands) return false;
  const ibv_sge word{request.address.value(), sizeof(std::uint64_t), request.rkey.value()};
  KeyRefs refs;
  const bool is_aligned = word.addr % word.length == 0;
  if (is_aligned && (!refs.add({&word, 1}, access) || !is_still_mapped(refs.pieces()[0]))) {
    refuse_request(NakCode::kAccess, why_refused({&word, 1}, access));
  } else if (!is_aligned ||
             reinterpret_cast<std::uintptr_t>(refs.pieces()[0].iov_base) % word.length != 0) {
    refuse_request(NakCode::kInvalidRequest,
                   concat("an atomic's address, ", Hex{word.addr}, ", is not a multiple of 8"));
  } else {
    responses_.add(apply(request.operation, *operands, refs.pieces()[0].iov_base));
  }
  return true;
}

bool Responder::start_payload(const Request& request, Bytes rest) {
  const bool by_reference = request.has(Request::kByReference);
  const bool is_whole = by_reference || rest.size() == request.length.value();
  if (!is_whole && !rest.empty()) return false;
  if (prepare_destination() && is_whole) {
    if (!(by_reference ? fetch_references(rest) : place_last(rest))) return false;
  }
  if (is_whole) drop_unreliable();
  return true;
}

bool Responder::prepare_destination() {
  const Request& request = incoming_->request;
  const std::uint32_t length = request.length.value();
  if (incoming_->is_write()) {
    incoming_->target = {request.address.value(), length, request.rkey.value()};
    incoming_->access = remote_access(IBV_ACCESS_REMOTE_WRITE);
  } else {
    incoming_->access = {xrc_queue_ ? xrc_queue_->domain() : owner_.receive_domain(), kLocalWrite};
  }
  if (incoming_->is_write() && !is_allowed(destination(), incoming_->access)) {
    fail_destination();
    return false;
  }
  if (!takes_receive(request)) return true;

  if (!find_receive()) return false;
  if (incoming_->is_write()) return true;
  if (size_of(receive_.sges()) < length) {
    fail_receive(IBV_WC_LOC_LEN_ERR, too_long(length, size_of(receive_.sges())));
  } else if (length > wire::kMaxShortPayload &&
             !is_allowed(destination(), incoming_->access, length)) {
    fail_destination();
  } else {
    return true;
  }
  return false;
}

bool Responder::hold_receive() {
  if (!holds_receive_) {
    holds_receive_ = xrc_queue_ ? xrc_queue_->take(receive_) : owner_.take_receive(receive_);
  }
  return holds_receive_;
}

bool Responder::find_receive() {
  const bool is_retry = held_until_ && is_reliable();
  const ibv_wc_status injected = owner_.gate_receive(incoming_->left(), is_retry);
  if (injected == IBV_WC_RNR_RETRY_EXC_ERR || !hold_receive()) {
    if (!held_until_) held_until_ = Clock::now() + grace_;
    refuse_request(Clock::now() < *held_until_ ? NakCode::kHeld : NakCode::kNoReceive);
    return false;
  }
  held_until_.reset();
  if (injected != IBV_WC_SUCCESS) fail_receive(injected, "a fault says so");
  return injected == IBV_WC_SUCCESS;
}

bool Responder::on_request_data(Input& input) {
  if (!incoming_ || is_ignoring_) {
    input.take_buffered_data();
    return true;
  }
  if (input.data_left() >= incoming_->left()) return false;
  std::optional<std::size_t> moved;
  if (KeyRefs refs;
      refs.add(destination(), incoming_->access, incoming_->placed, input.data_left())) {
    moved = input.move_data(refs.pieces());
  }
  if (moved) {
    incoming_->placed += *moved;
  } else {
    fail_destination();
    input.take_buffered_data();
  }
  return true;
}

bool Responder::on_request_end(Bytes rest) {
  if (incoming_ && !is_ignoring_ && !place_last(rest)) return false;
  drop_unreliable();
  return true;
}

bool Responder::place_last(Bytes payload) {
  if (payload.size() != incoming_->left()) return false;
  const Request& request = incoming_->request;
  if (grace_ != Clock::duration() && !incoming_->is_write() && !xrc_queue_ &&
      incoming_->placed == 0 && !request.has(Request::kInvalidate) &&
      is_allowed(destination(), incoming_->access, payload.size())) {
    deferred_placement_.keep(destination(), incoming_->access, payload);
    finish_payload();
    completions_.back().observer = &deferred_placement_;
    return true;
  }
  bool is_placed = payload.empty();
  if (KeyRefs refs;
      !is_placed && refs.add(destination(), incoming_->access, incoming_->placed, payload.size())) {
    // The program has only just posted a receive's memory, but a WRITE's may be long gone.
    const Pieces pieces = refs.pieces();
    is_placed = !incoming_->is_write() || is_still_mapped(pieces[0]);
    if (is_placed) scatter_last_byte_last(payload, pieces);
  }
  if (is_placed) {
    finish_payload();
  } else {
    fail_destination();
  }
  return true;
}

// WRITEs that arrive together are often to the same pages, and one look then does for them all.
bool Responder::is_still_mapped(const iovec& piece) {
  const auto start = reinterpret_cast<std::uintptr_t>(piece.iov_base);
  if (start >= mapped_from_ && start + piece.iov_len <= mapped_to_) return true;
  if (!fault_in(piece.iov_base, piece.iov_len, true)) return false;
  const bool follows_on = start >= mapped_from_ && start <= mapped_to_;
  if (!follows_on) mapped_from_ = start & ~(kSmallestPage - 1);
  mapped_to_ = (start + piece.iov_len + kSmallestPage - 1) & ~(kSmallestPage - 1);
  return true;
}

bool Responder::fetch_references(Bytes rest) {
  std::array<ibv_sge, kMaxSge> storage;
  std::size_t count = 0;
  while (const auto part =
             count < storage.size() ? wire::take<wire::Reference>(rest) : std::nullopt) {
    storage[count++] = {part->address.value(), part->length.value(), part->lkey.value()};
  }
  const SgeList source(storage.data(), count);
  DirectAccess* direct = qp_link_->direct.get();
  if (direct == nullptr || size_of(source) != incoming_->left()) return false;

  for (std::uint64_t& placed = incoming_->placed; incoming_->left() != 0;) {
    if (placed != 0 && show_life()) qp_link_->link->flush();
    const std::uint64_t size = std::min(kDirectStep, incoming_->left());
    KeyRefs local;
    DirectAccess::Batch remote;
    // Whichever end is at fault, sending it again as frames will show it.
    if (!local.add(destination(), incoming_->access, placed, size - 1) ||
        !local.add(destination(), incoming_->access, placed + size - 1, 1) ||
        !direct->add(remote, source, kLocalRead, placed, size) ||
        !direct->copy(DirectAccess::Direction::kRead, local.pieces(), remote, true)) {
      refuse_request(NakCode::kNotConnected);
      return true;
    }
    placed += size;
    qp_link_->link->note_fetched(size);
  }
  finish_payload();
  return true;
}

void Responder::finish_payload() {
  const Request& request = incoming_->request;
  if (request.has(Request::kInvalidate) &&
      !MemoryWindow::invalidate(request.immediate.value(), remote_access(0))) {
    return refuse_key(concat("the key ", Hex{request.immediate.value()},
                             " is of no type 2 window that is bound here"));
  }
  if (takes_receive(request)) {
    complete_receive(IBV_WC_SUCCESS);
    Completion& completion = completions_.back();
    completion.is_solicited = request.has(Request::kSolicited);
    completion.wc.byte_len = request.length.value();
    completion.wc.src_qp = qp_link_->peer.number;
    if (incoming_->is_write()) completion.wc.opcode = IBV_WC_RECV_RDMA_WITH_IMM;
    if (request.has(Request::kImmediate)) {
      completion.wc.wc_flags = IBV_WC_WITH_IMM;
      completion.wc.imm_data = htonl(request.immediate.value());
    } else if (request.has(Request::kInvalidate)) {
      completion.wc.wc_flags = IBV_WC_WITH_INV;
      completion.wc.invalidated_rkey = request.immediate.value();
    }
  }
  responses_.acknowledge();
  incoming_.reset();
}

void Responder::fail_destination() {
  const std::string cause = why_refused(destination(), incoming_->access);
  if (incoming_->is_write()) return refuse_key(cause);
  fail_receive(IBV_WC_LOC_PROT_ERR, cause);
}

// A request that uses up a receive reports there, rather than by an asynchronous event.
void Responder::refuse_key(const std::string& cause) {
  if (is_reliable() && takes_receive(incoming_->request) && hold_receive()) {
    return fail_receive(IBV_WC_LOC_ACCESS_ERR, cause);
  }
  refuse_request(NakCode::kAccess, cause);
}

void Responder::fail_receive(ibv_wc_status status, const std::string& cause) {
  owner_.note_cause(cause);
  complete_receive(status);
  is_failing_ = has_failed_receive_ = true;
  refuse_request(nak_code_for(status), cause);
}

void Responder::complete_receive(ibv_wc_status status) {
  holds_receive_ = false;
  completions_.push_back({.wc = {.wr_id = receive_.id, .status = status, .opcode = IBV_WC_RECV}});
}

void Responder::refuse_request(NakCode nak_code, const std::string& cause) {
  is_ignoring_ = true;
  if (!cause.empty() && !has_failed_receive_) {
    explain(owner_.name(), " refuses a request of queue pair ", Hex{qp_link_->peer.number}, ": ",
            cause);
  }
  if (!is_reliable()) return;
  incoming_.reset();
  is_failing_ = is_failing_ || is_fatal(nak_code);
  // The cause has addresses in it, which only our own user gets unasked.
  const bool tells = !cause.empty() && (qp_link_->link->is_local() || is_checking());
  responses_.add(ResponseQueue::Nak{{nak_code, rnr_timer()}, tells ? cause : ""});
}

void Responder::drop_unreliable() {
  if (is_reliable() || !incoming_) return;
  incoming_.reset();
  is_ignoring_ = false;
  responses_.acknowledge();
}

// Queues an empty acknowledgement if one is due, so that the requester does not take us for dead.
bool Responder::show_life() {
  Link& link = *qp_link_->link;
  const auto now = Clock::now();
  if (now - last_sign_of_life_ <= kSignOfLife || link.is_backed_up()) return false;
  last_sign_of_life_ = now;
  link.queue(wire::Kind::kAck, wire::bytes_of(wire::Ack{}));
  return true;
}

void Responder::settle() {
  mapped_from_ = mapped_to_ = 0;
  if (!qp_link_) return;
  Link& link = *qp_link_->link;
  const bool has_only_acks =
      responses_.are_all_acks() && !link.has_output() && owner_.setup().type == IBV_QPT_RC;
  std::optional<NakCode> nak_code;
  do {
    nak_code = responses_.send(link);
  } while (nak_code && !is_fatal(*nak_code));
  if (incoming_) show_life();
  if (nak_code || (is_failing_ && !is_reliable())) {
    if (nak_code) responses_ = ResponseQueue();
    if (nak_code && !has_failed_receive_) {
      owner_.fail_request(nak_code == NakCode::kAccess);
    } else {
      owner_.enter_error();
    }
  }
  if (has_only_acks && !completions_.empty()) {
    link.flush_lazily();
  } else if (has_only_acks && !link.is_local() && std::exchange(has_replied_, false) &&
             owner_.sends().is_empty() && owner_.advance_later()) {
    link.flush_lazily(true);  // A program that watches its memory for WRITEs answers them too.
    qp_link_->set_in_dialogue(link.is_holding());
  } else {
    link.flush();
    if (has_only_acks) qp_link_->set_in_dialogue(false);
  }
  review_dialogue();
  publish();
}

void Responder::push_held() {
  if (!qp_link_) return;
  qp_link_->link->push_held();
  review_dialogue();
}

void Responder::review_dialogue() {
  if (owner_.sends().is_empty() && !qp_link_->link->is_holding()) qp_link_->set_in_dialogue(false);
}

void Responder::acknowledge_across(Link& link) {
  has_replied_ = true;
  if (!qp_link_ || qp_link_->link.get() == &link || link.has_output()) return;
  if (qp_link_->link->overtake_held())
    link.queue(wire::Kind::kAckAcross, wire::bytes_of(ack_total()));
}

void Responder::publish() {
  if (completions_.empty()) return;
  for (const Completion& completion : completions_)
    owner_.deliver_received(receive_cq(), completion);
  completions_.clear();
  if (qp_link_) receive_cq().note_source(qp_link_->link, qp_link_->link->is_local());
}

void Responder::halt() {
  if (qp_link_) {
    Link& link = *qp_link_->link;
    const bool owes = responses_.abandon(link) || incoming_;
    if (owes && is_reliable()) {
      link.queue(wire::Kind::kNak, wire::bytes_of(wire::Nak{NakCode::kGone}));
      incoming_.reset();
    }
    is_ignoring_ = is_ignoring_ || owes;
    link.flush();
  }
  if (holds_receive_) complete_receive(IBV_WC_WR_FLUSH_ERR);
  publish();
  is_failing_ = has_failed_receive_ = has_seen_request_ = false;
}

}  // namespace verbena::device
