#include "device/cm/connection.hpp"

#include "base/system_error.hpp"
#include "device/verbs/device.hpp"
#include "device/verbs/qp_attributes.hpp"

namespace verbena::device::cm {
namespace {

// The room for private data in InfiniBand's messages.
constexpr std::uint8_t kRequestField = 56;
constexpr std::uint8_t kAcceptField = 196;
constexpr std::uint8_t kRejectField = 148;
constexpr std::uint8_t kDatagramRequestField = 180;
constexpr std::uint8_t kDatagramAnswerField = 136;

// The statuses of a datagram's UNREACHABLE.
constexpr int kServiceUnknown = 1;
constexpr int kServiceRefused = 2;
constexpr int kServiceHasNoQueuePair = 3;
static_assert(kServiceHasNoQueuePair == kRejectNoResources);

// Resolving takes an adapter some milliseconds, and programs such as perftest count on their peer
// to start listening meanwhile. So a request that finds no listener is repeated for this long.
constexpr auto kListenerGrace = std::chrono::milliseconds(100);
constexpr auto kDisconnectTime = std::chrono::seconds(1);
constexpr auto kConfirmTime = std::chrono::seconds(1);
constexpr auto kTimeWait = std::chrono::seconds(1);

Bytes fitting(Bytes data, std::uint8_t field_size) {
  require(data.size() <= field_size, EINVAL, "the private data is too long");
  return data.data() == nullptr ? Bytes() : data;
}

Bytes private_data_of(const rdma_conn_param* wish, std::uint8_t field_size) {
  if (wish == nullptr || wish->private_data == nullptr) return {};
  return fitting({static_cast<const std::byte*>(wish->private_data), wish->private_data_len},
                 field_size);
}

std::uint8_t depth_of(std::uint8_t wish, std::uint8_t most) {
  if (wish == RDMA_MAX_INIT_DEPTH) return std::min<std::uint8_t>(most, limits::kReadDepth);
  require(wish <= limits::kReadDepth, EINVAL, "more READs at once than the device allows");
  return wish;
}

std::string cause_of(const Event& failure) {
  const bool uses_roce = Device::instance().settings().uses_roce;
  if (failure.status == -ETIMEDOUT && uses_roce) {
    return "no answer came in time; check that the peer runs on RoCE v2, and that UDP port 4791 is "
           "open both ways";
  }
  const std::string clash =
      uses_roce
          ? ""
          : ". If the peer uses that port number for TCP too, set VERBENA_PORT_SHIFT at both ends";
  if (failure.status == -ETIMEDOUT) return "no answer came in time" + clash;
  if (failure.status == -EPROTO) return "the peer is no Verbena device of this version" + clash;
  if (failure.status < 0) return error_text(-failure.status);
  switch (failure.status) {
    case kRejectNoListener:
    case kServiceUnknown:
      return "nobody listens on that port in this port space" + clash;
    case kRejectWrongTransport:
      return "the listener is for another type of queue pair";
    case kRejectNoResources:
      return "the peer is out of descriptors or memory, or has too many requests waiting; "
             "run that with --check too, to see which";
    case kRejectTimeout:
      return "the peer gave up, or died";
    case kRejectStale:
      return "one end still had an older connection with that queue pair; try again";
    case kRejectWrongMtu:
      return "the path MTU is too large for the peer; give both hosts' interfaces the same MTU";
    case kRejectWrongVersion:
      return "the peer's device is of another version";
    default:
      return "the peer's program rejected it";
  }
}

}  // namespace

std::optional<ibv_qp_type> counterpart_of(unsigned type) {
  if (type == IBV_QPT_XRC_SEND) return IBV_QPT_XRC_RECV;
  return type == IBV_QPT_XRC_RECV ? IBV_QPT_XRC_SEND : queue_pair_type(type);
}

ConnParams Connection::params_for(const rdma_conn_param* wish) const {
  const rdma_conn_param given = wish != nullptr
                                    ? *wish
                                    : rdma_conn_param{.responder_resources = RDMA_MAX_RESP_RES,
                                                      .initiator_depth = RDMA_MAX_INIT_DEPTH,
                                                      .retry_count = 7,
                                                      .rnr_retry_count = 7};
  const auto handle = id_->queue_pair();
  ConnParams params{.queue_pair = handle ? handle->c()->qp_num : given.qp_num,
                    .qkey = RDMA_UDP_QKEY,
                    .queue_pair_type = static_cast<std::uint8_t>(id_->c()->qp_type),
                    .responder_resources = depth_of(given.responder_resources,
                                                    peer_ ? peer_->initiator_depth : UINT8_MAX),
                    .initiator_depth = depth_of(given.initiator_depth,
                                                peer_ ? peer_->responder_resources : UINT8_MAX),
                    .flow_control = given.flow_control != 0,
                    .retry_count = std::min<std::uint8_t>(given.retry_count, 7),
                    .rnr_retry_count = std::min<std::uint8_t>(given.rnr_retry_count, 7),
                    .has_shared_queue = handle ? handle->c()->srq != nullptr : given.srq != 0,
                    .gid = own_gid_,
                    .starting_psn = starting_psn_,
                    .path_mtu = id_->path_mtu(),
                    .traffic_class = id_->options().type_of_service,
                    .ack_timeout = id_->options().ack_timeout};
  // A program that drives its queue pair has told the id nothing of its type.
  if (const auto own = Device::instance().provider().find_queue_pair(params.queue_pair)) {
    if ((own->setup().type == IBV_QPT_UD) == is_datagram()) {
      params.queue_pair_type = static_cast<std::uint8_t>(own->setup().type);
    }
  }
  return params;
}

void Connection::connect(const rdma_conn_param* wish) {
  require(state_ == State::kIdle, EINVAL, "the id has been connected before");
  own_gid_ = to_gid(id_->source());
  own_ = params_for(wish);
  const Bytes data = private_data_of(wish, is_datagram() ? kDatagramRequestField : kRequestField);
  request_data_.assign(data.begin(), data.end());
  started_ = Clock::now();
  const bool is_faulted = inject_fault();
  if (!is_faulted) send_request();
  is_active_ = true;
  state_ = State::kRequesting;
  note("connect");
}

// True if the request is not to be sent. Its failure then comes by the timer, as an answer would.
bool Connection::inject_fault() {
  DeviceFaultHooks* faults = device_fault_hooks();
  const auto fault = faults != nullptr ? faults->on_connect() : std::nullopt;
  if (!fault) return false;
  injected_reject_ = fault->is_rejected ? kRejectByProgram : kRejectPortDown;
  wake_after(fault->delay);
  return true;
}

void Connection::note(std::string_view what) const {
  if (is_tracing()) trace_connection(what, id_->ends());
}

void Connection::send_request() {
  exchange_ = id_->send_request(own_, request_data_);
  exchange_->set_deadline(started_ + Device::instance().settings().connect_timeout);
}

std::unique_ptr<Event> Connection::take_request(const Request& request,
                                                std::shared_ptr<Exchange> exchange) {
  exchange_ = std::move(exchange);
  exchange_->open(*this);
  peer_ = request.params;
  own_gid_ = to_gid(request.destination);
  state_ = State::kRequested;
  return event_with_params(RDMA_CM_EVENT_CONNECT_REQUEST, request.private_data,
                           is_datagram() ? kDatagramRequestField : kRequestField);
}

// What the peer can answer, we can ask, and the other way round.
std::unique_ptr<Event> Connection::event_with_params(rdma_cm_event_type type, Bytes data,
                                                     std::uint8_t field_size) const {
  auto event = std::make_unique<Event>(type);
  if (!is_datagram()) {
    event->param.conn = {.responder_resources = peer_->initiator_depth,
                         .initiator_depth = peer_->responder_resources,
                         .flow_control = peer_->flow_control,
                         .retry_count = is_active_ ? std::uint8_t{0} : peer_->retry_count,
                         .rnr_retry_count = peer_->rnr_retry_count,
                         .srq = peer_->has_shared_queue,
                         .qp_num = peer_->queue_pair};
  } else if (is_active_) {
    event->param.ud = {.ah_attr = id_->path_to(id_->destination()),
                       .qp_num = peer_->queue_pair,
                       .qkey = peer_->qkey};
  }
  event->set_private_data(data, field_size);
  return event;
}

void Connection::accept(const rdma_conn_param* wish) {
  require(state_ == State::kRequested, EINVAL, "there is no request, or its sender has given up");
  const ConnParams params = params_for(wish);
  require(counterpart_of(params.queue_pair_type) == peer_->queue_pair_type, EINVAL,
          "the type of queue pair does not suit the peer's");
  const Bytes data = private_data_of(wish, is_datagram() ? kDatagramAnswerField : kAcceptField);
  own_ = params;
  note("accept");
  if (const auto handle = id_->queue_pair(); handle && !is_datagram()) drive(*handle, IBV_QPS_RTS);
  exchange_->accept(own_, data, ends());
  if (is_datagram()) return finish_lookup();
  state_ = State::kAccepting;
  exchange_->set_deadline(Clock::now() + Device::instance().settings().connect_timeout);
}

Ends Connection::ends() const {
  auto own = Device::instance().provider().find_queue_pair(own_.queue_pair);
  if (own && (own->setup().type == IBV_QPT_UD) != is_datagram()) own.reset();
  return {own, peer_->queue_pair, is_active_ ? to_gid(id_->destination()) : peer_->gid, own_gid_};
}

void Connection::finish_lookup() {
  state_ = State::kEnded;
  std::exchange(exchange_, nullptr)->finish_lookup();
}

void Connection::take_answer(Bytes private_data) {
  if (is_datagram()) {
    exchange_->attach(ends());
    finish_lookup();
    return id_->post(
        event_with_params(RDMA_CM_EVENT_ESTABLISHED, private_data, kDatagramAnswerField));
  }
  const auto handle = id_->queue_pair();
  try {
    if (handle) drive(*handle, IBV_QPS_RTS);
  } catch (const VerbsError& failure) {
    const std::uint16_t reason = is_shortage(failure.error) ? kRejectNoResources : kRejectByProgram;
    exchange_->reject(reason, {});
    return fail(std::make_unique<Event>(RDMA_CM_EVENT_CONNECT_ERROR, -failure.error));
  }
  exchange_->attach(ends());
  exchange_->set_deadline(kNever);
  state_ = State::kAnswered;
  if (!handle) {
    return id_->post(event_with_params(RDMA_CM_EVENT_CONNECT_RESPONSE, private_data, kAcceptField));
  }
  // On a fabric, a program's next request cannot overtake this connection's last message, and
  // QEMU counts on that. So the event waits until the provider says that it cannot.
  established_ = event_with_params(RDMA_CM_EVENT_ESTABLISHED, private_data, kAcceptField);
  wake_after(kConfirmTime);
  establish();
}

void Connection::announce_established() {
  if (established_ && id_ != nullptr) id_->post(std::move(established_));
}

void Connection::establish() {
  require(state_ == State::kAnswered, EINVAL, "no answer waits to be confirmed");
  exchange_->confirm();
  come_up();
}

void Connection::come_up() {
  state_ = State::kUp;
  exchange_->set_deadline(kNever);
  const auto patience = retry_time(id_->options().ack_timeout, retry_count());
  if (patience) exchange_->keep_alive(*patience);
}

std::uint8_t Connection::retry_count() const {
  return std::min<std::uint8_t>(is_active_ ? own_.retry_count : peer_->retry_count, 7);
}

void Connection::reject(std::uint16_t reason, Bytes private_data) {
  require(state_ == State::kRequested || state_ == State::kAnswered, EINVAL,
          "there is nothing to reject");
  note("reject");
  exchange_->reject(reason,
                    fitting(private_data, is_datagram() ? kDatagramAnswerField : kRejectField));
  state_ = State::kEnded;
  close_exchange(true);
}

void Connection::take_rejection(std::uint16_t reason, Bytes private_data) {
  if (reason == kRejectPortDown) {
    return fail(std::make_unique<Event>(RDMA_CM_EVENT_UNREACHABLE, -ETIMEDOUT));
  }
  const auto now = Clock::now();
  if (reason == kRejectNoListener && state_ == State::kRequesting &&
      now < started_ + kListenerGrace) {
    close_exchange(true);
    return wake_after(now - started_);
  }
  auto event = std::make_unique<Event>(RDMA_CM_EVENT_REJECTED, reason);
  if (is_datagram()) {
    event->event = RDMA_CM_EVENT_UNREACHABLE;
    event->status = reason == kRejectByProgram     ? kServiceRefused
                    : reason == kRejectNoResources ? kServiceHasNoQueuePair
                                                   : kServiceUnknown;
  }
  event->set_private_data(private_data, is_datagram() ? kDatagramAnswerField : kRejectField);
  fail(std::move(event));
}

void Connection::fail(std::unique_ptr<Event> event) {
  explain("the connection ", id_->ends(), " of queue pair ", Hex{own_.queue_pair}, " ends with ",
          rdma_event_str(event->event), ", status ", event->status, ": ",
          injected_reject_ ? "a fault says so" : cause_of(*event));
  state_ = State::kEnded;
  close_exchange(true);
  if (!is_datagram()) stop_queue_pair();
  // A datagram's passive end hears nothing after the request.
  if (is_active_ || !is_datagram()) id_->post(std::move(event));
}

void Connection::stop_queue_pair() const try {
  if (const auto handle = id_->queue_pair())
    handle->modify({.qp_state = IBV_QPS_ERR}, IBV_QP_STATE);
} catch (const VerbsError&) {
  return;  // The program has destroyed it.
}

bool Connection::disconnect() {
  require(!is_datagram(), EINVAL, "datagrams have no connection");
  stop_queue_pair();
  require(state_ > State::kRequesting && state_ != State::kRequested, EINVAL,
          "the id is not connected");
  if (state_ >= State::kDisconnecting) return false;
  state_ = State::kDisconnecting;
  note("disconnect");
  exchange_->disconnect();
  exchange_->set_deadline(Clock::now() + kDisconnectTime);
  return true;
}

void Connection::end() {
  if (state_ == State::kUp || state_ == State::kAccepting) {
    exchange_->disconnect();
  } else if (state_ == State::kRequested || state_ == State::kAnswered) {
    reject(kRejectByProgram, {});
  }
  state_ = State::kEnded;
  close_exchange(true);
  id_ = nullptr;
}

void Connection::close_exchange(bool was_announced) {
  if (exchange_) std::exchange(exchange_, nullptr)->close(was_announced);
}

bool Connection::on_accept(const ConnParams& peer, Bytes private_data) {
  if (state_ != State::kRequesting) return false;
  peer_ = peer;
  take_answer(private_data);
  return true;
}

bool Connection::on_reject(std::uint16_t reason, Bytes private_data) {
  if (state_ != State::kRequesting && state_ != State::kAccepting) return false;
  take_rejection(reason, private_data);
  return true;
}

bool Connection::on_confirm() {
  if (state_ != (is_active_ ? State::kUp : State::kAccepting)) return false;
  if (!is_active_) {
    come_up();
    established_ = std::make_unique<Event>(RDMA_CM_EVENT_ESTABLISHED);
  }
  announce_established();
  return true;
}

bool Connection::on_disconnect() {
  peer_gave_notice_ = state_ != State::kRequesting;
  return peer_gave_notice_;
}

void Connection::on_ended(int error) {
  announce_established();
  if (state_ >= State::kUp || (peer_gave_notice_ && state_ != State::kRequested)) {
    close_exchange(peer_gave_notice_ || state_ == State::kDisconnecting);
    state_ = State::kTimeWait;
    DeviceFaultHooks* faults = device_fault_hooks();
    const bool never_exits = faults != nullptr && faults->holds_time_wait();
    wake_after(never_exits ? std::chrono::years(100) : kTimeWait);
    id_->post(std::make_unique<Event>(RDMA_CM_EVENT_DISCONNECTED));
  } else if (error == ENOBUFS && state_ == State::kRequesting) {
    take_rejection(kRejectNoResources, {});
  } else if (error == ECONNRESET) {
    take_rejection(state_ == State::kRequesting ? kRejectNoListener : kRejectTimeout, {});
  } else {
    fail(std::make_unique<Event>(
        error == EPROTO ? RDMA_CM_EVENT_CONNECT_ERROR : RDMA_CM_EVENT_UNREACHABLE, -error));
  }
}

void Connection::wake_after(Clock::duration delay) {
  due_ = Clock::now() + delay;
  wake_at(due_);
}

void Connection::on_wake() {
  const auto lock = lock_manager();
  if (Clock::now() < due_) return wake_at(due_);
  announce_established();
  if (state_ == State::kTimeWait) {
    state_ = State::kEnded;
    id_->post(std::make_unique<Event>(RDMA_CM_EVENT_TIMEWAIT_EXIT));
  } else if (state_ == State::kRequesting && injected_reject_) {
    take_rejection(*injected_reject_, {});
  } else if (state_ == State::kRequesting && !exchange_) {
    try {
      send_request();
    } catch (const VerbsError& failure) {
      fail(std::make_unique<Event>(RDMA_CM_EVENT_CONNECT_ERROR, -failure.error));
    }
  }
}

}  // namespace verbena::device::cm
