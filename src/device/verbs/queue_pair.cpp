// States, posting and completions. What is special to UD is in queue_pair_datagrams.cpp.

#include "device/verbs/queue_pair.hpp"

#include "device/verbs/device.hpp"
#include "device/verbs/qp_attributes.hpp"

namespace verbena::device {
namespace {

// What a queue pair answers in a forked child.
constexpr int kInherited = EIO;

}  // namespace

QueuePair::QueuePair(Setup setup)
    : setup_(std::move(setup)),
      attributes_{.cap = setup_.capacity},
      sends_(setup_.type, setup_.capacity, setup_.signals_all),
      receives_(setup_.capacity.max_recv_wr, setup_.capacity.max_recv_sge),
      transport_(Device::instance().provider().make_transport(*this)) {}

std::shared_ptr<QueuePair> QueuePair::make(Setup setup, QueuePairUser& user) {
  auto made = std::make_shared<QueuePair>(std::move(setup));
  const std::scoped_lock lock(made->mutex_);
  made->users_.push_back(&user);
  made->number_ = Device::instance().provider().assign_number(made);
  made->faults_ = make_fault_hooks(*made, *made->transport_);
  made->checks_ = make_check_hooks(*made);
  return made;
}

// The relay has checked its own queue pair's rights, so the proxy has them all.
std::shared_ptr<QueuePair> QueuePair::make_proxy(std::uint32_t number, const XrcDomainId& domain) {
  auto proxy = std::make_shared<QueuePair>(
      Setup{.type = IBV_QPT_XRC_RECV, .xrc_domain = domain, .is_proxy = true});
  proxy->number_ = number;
  proxy->attributes_ = {.qp_state = IBV_QPS_RTS,
                        .qp_access_flags = kRemoteRights,
                        .max_dest_rd_atomic = limits::kReadDepth};
  return proxy;
}

int QueuePair::check_send(const ibv_send_wr& request, std::uint32_t ahead) const {
  const PostError failure = state() < IBV_QPS_RTS || setup_.type == IBV_QPT_XRC_RECV
                                ? PostError{EINVAL, "sending needs a send queue, and the state RTS"}
                                : sends_.check(request, ahead);
  if (failure.error != 0 && checks_) checks_->on_refused(request, failure);
  return failure.error;
}

void QueuePair::add_send(const ibv_send_wr& request) {
  const std::uint32_t position = sends_.end();
  sends_.add(request);
  if (checks_) checks_->on_posted(position, sends_.at(position));
  if (faults_) faults_->on_posted(position, sends_.at(position));
}

int QueuePair::post_send(ibv_send_wr* requests, ibv_send_wr** refused) {
  if (is_inherited()) return post_each(requests, refused, [](auto&) { return kInherited; });
  const std::scoped_lock lock(mutex_);
  const std::uint32_t first = sends_.end();
  const int error = post_each(requests, refused, [this](const ibv_send_wr& request) {
    const int failure = check_send(request, 0);
    if (failure == 0) add_send(request);
    return failure;
  });
  advance_after_posting(first);
  return error;
}

int QueuePair::post_all_or_none(std::span<const ibv_send_wr> requests) {
  if (is_inherited()) return kInherited;
  const std::scoped_lock lock(mutex_);
  for (std::uint32_t i = 0; i < requests.size(); ++i) {
    if (const int error = check_send(requests[i], i); error != 0) return error;
  }
  const std::uint32_t first = sends_.end();
  for (const ibv_send_wr& request : requests) add_send(request);
  advance_after_posting(first);
  return 0;
}

void QueuePair::advance_after_posting(std::uint32_t first) {
  std::uint64_t bytes = 0;
  for (std::uint32_t i = first; i != sends_.end(); ++i) bytes += sends_.at(i).length;
  const bool is_held = first != sends_.end() && setup_.type != IBV_QPT_UD &&
                       burst_.may_hold(setup_.send_cq->polls(), sends_.end() - first, bytes) &&
                       advance_later();
  is_held ? setup_.send_cq->note_burst() : advance();
}

// Under faults, what happens must not depend on the program's speed.
bool QueuePair::advance_later() {
  if (state() != IBV_QPS_RTS || faults_) return false;
  const std::array queues{setup_.send_cq.get(), setup_.receive_cq.get()};
  if (std::ranges::any_of(queues, [](auto* it) { return it && it->is_armed(); })) return false;
  if (deferral_) return true;
  deferral_ = per_process<Deferrals>().begin();
  wake_at(Clock::now() + kLongestDeferral);
  for (CompletionQueue* queue : queues) {
    if (queue == nullptr || std::ranges::count(listed_in_, &queue->deferred_work()) != 0) continue;
    queue->deferred_work().add(shared());
    *std::ranges::find(listed_in_, nullptr) = &queue->deferred_work();
  }
  return true;
}

void QueuePair::catch_up(const DeferredWork& list) {
  if (is_inherited()) return;
  const std::scoped_lock lock(mutex_);
  std::ranges::replace(listed_in_, &list, nullptr);
  if (deferral_) advance();
}

int QueuePair::post_receive(ibv_recv_wr* requests, ibv_recv_wr** refused) {
  if (is_inherited()) return post_each(requests, refused, [](auto&) { return kInherited; });
  const std::scoped_lock lock(mutex_);
  const bool has_queue = setup_.receive_cq && !setup_.shared_queue && state() != IBV_QPS_RESET;
  const int error = post_each(requests, refused, [&](const ibv_recv_wr& request) {
    const PostError failure =
        has_queue ? receives_.post(request)
                  : PostError{EINVAL, "it is in RESET, or has no receive queue of its own"};
    if (failure.error != 0)
      return receives_.explain_refused("ibv_post_recv", name(), request, failure);
    if (checks_) checks_->on_receive_posted(request);
    return 0;
  });
  if (state() == IBV_QPS_ERR) flush_receives();
  return error;
}

void QueuePair::advance() {
  const Deferrals::One ending = std::move(deferral_);
  if (state() == IBV_QPS_ERR || state() == IBV_QPS_SQE) {
    flush_sends();
  } else {
    if (setup_.type == IBV_QPT_UD) send_datagrams();
    transport_->advance();
  }
  burst_.on_sent();
}

void QueuePair::modify(const ibv_qp_attr& wish, int mask) {
  require(!is_inherited(), kInherited, "the queue pair is the parent process's");
  const std::scoped_lock lock(mutex_);
  require(!has_ended_, EINVAL, "the queue pair has been destroyed");
  if (deferral_) advance();
  ibv_qp_attr next;
  try {
    next = modified(setup_.type, attributes_, wish, mask);
  } catch (const VerbsError& failure) {
    refuse(failure.error, concat(name(), ": ", failure.reason));
  }
  if (next.qp_state == IBV_QPS_ERR) return enter_error();
  transport_->prepare_for(next);
  const bool starts_draining = next.qp_state == IBV_QPS_SQD && state() == IBV_QPS_RTS;
  const bool was_connected = can_receive();
  attributes_ = next;
  if (checks_) checks_->on_state_changed();
  if (state() == IBV_QPS_RESET) return reset();
  if (faults_ && !was_connected && can_receive()) faults_->on_connected();
  if (state() != IBV_QPS_SQD) attributes_.sq_draining = 0;
  if (starts_draining) attributes_.sq_draining = 1;
  transport_->on_modified();
  if (!transport_->is_sending()) note_drained();
  if (state() == IBV_QPS_RTS) advance();
}

ibv_qp_attr QueuePair::query() {
  if (is_inherited()) return {.qp_state = IBV_QPS_ERR, .cur_qp_state = IBV_QPS_ERR};
  const std::scoped_lock lock(mutex_);
  attributes_.cur_qp_state = state();
  return attributes_;
}

void QueuePair::note_drained() {
  if (std::exchange(attributes_.sq_draining, 0) != 0 && attributes_.en_sqd_async_notify != 0) {
    raise(IBV_EVENT_SQ_DRAINED);
  }
}

void QueuePair::end_oldest_send(ibv_wc_status status) {
  const std::uint32_t position = sends_.oldest();
  if (checks_) checks_->on_completed(position, sends_.at(position), status);
  std::optional<Completion> completion = sends_.complete(status);
  if (!completion) return;
  completion->observer = checks_.get();
  if (faults_ && faults_->holds_back(position, *completion)) return;
  deliver(*setup_.send_cq, *completion);
}

bool QueuePair::complete_send(ibv_wc_status status) {
  end_oldest_send(status);
  if (status == IBV_WC_SUCCESS) return true;
  if (setup_.type == IBV_QPT_UC || setup_.type == IBV_QPT_UD) {
    attributes_.qp_state = IBV_QPS_SQE;
    flush_sends();
  } else {
    enter_error();
  }
  return false;
}

ibv_wc_status QueuePair::carry_out_oldest_locally() {
  const SendRequest& request = sends_.at(sends_.oldest());
  const Access by{.domain = setup_.domain, .queue_pair = number_};
  const bool is_done = request.opcode == IBV_WR_BIND_MW
                           ? MemoryWindow::bind(sends_.oldest_bind(), by)
                           : MemoryWindow::invalidate(request.immediate, by);
  return is_done ? IBV_WC_SUCCESS : IBV_WC_MW_BIND_ERR;
}

bool QueuePair::take_receive(Receive& into, std::uint64_t least_size) {
  return setup_.shared_queue ? setup_.shared_queue->take(into, least_size)
                             : receives_.take(into, least_size);
}

std::uint32_t QueuePair::receive_domain() const {
  return setup_.shared_queue ? setup_.shared_queue->domain() : setup_.domain;
}

void QueuePair::deliver_received(CompletionQueue& queue, const Completion& completion) {
  if (checks_) checks_->on_received(completion.wc);
  deliver(queue, completion);
  if (faults_) faults_->on_received();
}

// A lost completion fails the queue pair, though not in the middle of its caller's work.
void QueuePair::deliver(CompletionQueue& queue, Completion completion) {
  completion.wc.qp_num = number_;
  if (queue.push(completion) || state() == IBV_QPS_ERR) return;
  has_lost_completion_ = true;
  wake_soon();
}

void QueuePair::on_wake() {
  const std::scoped_lock lock(mutex_);
  if (std::exchange(has_lost_completion_, false) && state() != IBV_QPS_ERR) {
    enter_error();
    raise(IBV_EVENT_QP_FATAL);
  }
  if (faults_) faults_->on_timer();
  burst_.on_timer();
  transport_->on_timer();
  if (deferral_) advance();
}

void QueuePair::raise(ibv_event_type event) {
  for (QueuePairUser* user : users_) user->on_event(event);
}

void QueuePair::enter_error() {
  if (state() == IBV_QPS_ERR) return;
  attributes_.qp_state = IBV_QPS_ERR;
  attributes_.sq_draining = 0;
  if (checks_) checks_->on_state_changed();
  transport_->halt();
  flush_sends();
  flush_receives();
  if (setup_.shared_queue || setup_.type == IBV_QPT_XRC_RECV) raise(IBV_EVENT_QP_LAST_WQE_REACHED);
}

void QueuePair::fail_request(bool is_access_error) {
  raise(is_access_error ? IBV_EVENT_QP_ACCESS_ERR : IBV_EVENT_QP_REQ_ERR);
  enter_error();
}

void QueuePair::flush_sends() {
  while (!sends_.is_empty()) end_oldest_send(IBV_WC_WR_FLUSH_ERR);
}

void QueuePair::flush_receives() {
  for (Receive receive; receives_.take(receive);) {
    deliver_received(
        *setup_.receive_cq,
        {.wc = {.wr_id = receive.id, .status = IBV_WC_WR_FLUSH_ERR, .opcode = IBV_WC_RECV}});
  }
}

void QueuePair::reset() {
  transport_->halt();
  for (const auto& queue : {setup_.send_cq, setup_.receive_cq}) {
    if (queue) queue->purge(number_);
  }
  transport_->reset();
  sends_.clear();
  receives_.clear();
  if (faults_) faults_->reset();
  has_lost_completion_ = false;
}

bool QueuePair::join(QueuePairUser& user) {
  const std::scoped_lock lock(mutex_);
  if (!has_ended_) users_.push_back(&user);
  return !has_ended_;
}

void QueuePair::leave(const QueuePairUser& user) {
  const std::scoped_lock lock(mutex_);
  std::erase(users_, &user);
  if (users_.empty()) end();
}

void QueuePair::shut_down() {
  const std::scoped_lock lock(mutex_);
  end();
}

void QueuePair::end() {
  if (std::exchange(has_ended_, true)) return;
  if (deferral_) advance();
  attributes_.qp_state = IBV_QPS_ERR;
  reset();
  if (checks_) checks_->on_destroyed();
  for (QueuePairUser* user : std::exchange(users_, {})) user->on_shut_down();
  if (!setup_.is_proxy) Device::instance().provider().release_number(number_);
}

}  // namespace verbena::device
