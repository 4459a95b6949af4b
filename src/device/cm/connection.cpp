#include "device/cm/connection.hpp"

#include "base/system_error.hpp"
#include "device/debug/trace.hpp"
#include "device/os/settings.hpp"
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
static_assert(kServiceHasNoQueuePair == wire::kRejectNoResources);

// Resolving takes an adapter some milliseconds, and programs such as perftest count on their peer
// to start listening meanwhile. So a request that finds no listener is repeated for this long.
constexpr auto kListenerGrace = std::chrono::milliseconds(100);
constexpr auto kDisconnectTime = std::chrono::seconds(1);
constexpr auto kEchoTime = std::chrono::seconds(1);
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
  if (failure.status == -ETIMEDOUT) return "no answer came in time";
  if (failure.status == -EPROTO) return "the peer is no Verbena device of this version";
  if (failure.status < 0) return error_text(-failure.status);
  switch (failure.status) {
    case wire::kRejectNoListener:
    case kServiceUnknown:
      return "nobody listens on that port in this port space";
    case wire::kRejectWrongTransport:
      return "the listener is for another type of queue pair";
    case wire::kRejectNoResources:
      return "the peer is out of descriptors or memory, or has too many requests waiting; "
             "run that with --check too, to see which";
    case wire::kRejectTimeout:
      return "the peer gave up, or died";
    case wire::kRejectWrongVersion:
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

wire::ConnParams Connection::params_for(const rdma_conn_param* wish) const {
  const rdma_conn_param given = wish != nullptr
                                    ? *wish
                                    : rdma_conn_param{.responder_resources = RDMA_MAX_RESP_RES,
                                                      .initiator_depth = RDMA_MAX_INIT_DEPTH,
                                                      .retry_count = 7,
                                                      .rnr_retry_count = 7};
  const auto handle = id_->queue_pair();
  wire::ConnParams params{
      .queue_pair = handle ? handle->c()->qp_num : given.qp_num,
      .qkey = RDMA_UDP_QKEY,
      .queue_pair_type = static_cast<std::uint8_t>(id_->c()->qp_type),
      .responder_resources =
          depth_of(given.responder_resources, peer_ ? peer_->initiator_depth : UINT8_MAX),
      .initiator_depth =
          depth_of(given.initiator_depth, peer_ ? peer_->responder_resources : UINT8_MAX),
      .flow_control = given.flow_control != 0,
      .retry_count = std::min<std::uint8_t>(given.retry_count, 7),
      .rnr_retry_count = std::min<std::uint8_t>(given.rnr_retry_count, 7),
      .has_shared_queue = handle ? handle->c()->srq != nullptr : given.srq != 0,
      .gid = own_gid_};
  // A program that drives its queue pair has told the id nothing of its type.
  if (const auto own = per_process<QpnTable>().find<QueuePair>(params.queue_pair.value())) {
    if ((own->setup().type == IBV_QPT_UD) == is_datagram()) {
      params.queue_pair_type = static_cast<std::uint8_t>(own->setup().type);
    }
  }
  return params;
}

void Connection::adopt(const std::shared_ptr<Link>& link) {
  link_ = link;
  link->set_handler(Link::Role::kControl, shared_as<Connection>());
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
  faults::ProcessFaults* process = faults::ProcessFaults::instance();
  if (process == nullptr) return false;
  const faults::Fault* fault = process->take(faults::kConnect);
  if (fault == nullptr && !process->is_port_down()) return false;
  const bool is_rejected = fault != nullptr && fault->kind == faults::Kind::kReject;
  const bool waits = fault != nullptr && fault->kind == faults::Kind::kConnectTimeout;
  injected_reject_ = is_rejected ? wire::kRejectByProgram : wire::kRejectPortDown;
  wake_after(waits ? fault->time.value_or(settings::connect_timeout()) : Clock::duration());
  return true;
}

void Connection::note(std::string_view what) const {
  if (trace::is_on()) trace::mark(trace::kProcessTrack, "connection", what, id_->ends());
}

void Connection::send_request() {
  const auto deadline = started_ + settings::connect_timeout();
  const auto link = id_->dial_destination();
  const wire::Connect request{.port_space = static_cast<std::uint16_t>(id_->c()->ps),
                              .source_port = id_->source().port(),
                              .destination = to_gid(id_->destination()),
                              .params = own_};
  adopt(link);
  link->close_at(deadline);
  link->send(wire::Kind::kConnect, wire::bytes_of(request), request_data_);
  try {
    link->start();
  } catch (...) {
    close_link(true);
    throw;
  }
}

std::unique_ptr<Event> Connection::take_request(const std::shared_ptr<Link>& link,
                                                const wire::Connect& request, Bytes private_data) {
  adopt(link);
  peer_ = request.params;
  own_gid_ = request.destination;
  state_ = State::kRequested;
  return event_with_params(RDMA_CM_EVENT_CONNECT_REQUEST, private_data,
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
                         .qp_num = peer_->queue_pair.value()};
  } else if (is_active_) {
    event->param.ud = {.ah_attr = id_->path_to(id_->destination()),
                       .qp_num = peer_->queue_pair.value(),
                       .qkey = peer_->qkey.value()};
  }
  event->set_private_data(data, field_size);
  return event;
}

void Connection::accept(const rdma_conn_param* wish) {
  require(state_ == State::kRequested, EINVAL, "there is no request, or its sender has given up");
  const wire::ConnParams params = params_for(wish);
  require(counterpart_of(params.queue_pair_type) == peer_->queue_pair_type, EINVAL,
          "the type of queue pair does not suit the peer's");
  const Bytes data = private_data_of(wish, is_datagram() ? kDatagramAnswerField : kAcceptField);
  own_ = params;
  note("accept");
  if (const auto handle = id_->queue_pair(); handle && !is_datagram()) drive(*handle, IBV_QPS_RTS);
  // Requests come only after kReady, but a datagram may follow the answer at once.
  if (is_datagram()) attach_queue_pair();
  link_->queue(wire::Kind::kAccept, wire::bytes_of(own_),
               std::array{iovec{const_cast<std::byte*>(data.data()), data.size()}});
  if (is_datagram()) return hand_link_to_queue_pair();
  attach_queue_pair();
  state_ = State::kAccepting;
  link_->close_at(Clock::now() + settings::connect_timeout());
  link_->flush();
}

void Connection::attach_queue_pair() {
  if (peer_->queue_pair.value() == 0) return;
  attached_ = per_process<QpnTable>().find<QueuePair>(own_.queue_pair.value());
  if (attached_ && (attached_->setup().type == IBV_QPT_UD) != is_datagram()) attached_.reset();
  if (!attached_) return;
  const wire::Gid peer_gid = is_active_ ? to_gid(id_->destination()) : peer_->gid;
  if (!attached_->attach(link_, {peer_->queue_pair.value(), peer_gid, own_gid_})) attached_.reset();
}

// The link reaches where the listener was bound, which the queue pair's own number may not.
void Connection::hand_link_to_queue_pair() {
  state_ = State::kEnded;
  link_->close_at(kNever);
  link_->set_handler(Link::Role::kControl, nullptr);
  link_->flush();
  if (!std::exchange(attached_, nullptr)) link_->drop();
  link_.reset();
}

void Connection::on_accepted(Bytes private_data) {
  if (is_datagram()) {
    attach_queue_pair();
    hand_link_to_queue_pair();
    return id_->post(
        event_with_params(RDMA_CM_EVENT_ESTABLISHED, private_data, kDatagramAnswerField));
  }
  const auto handle = id_->queue_pair();
  try {
    if (handle) drive(*handle, IBV_QPS_RTS);
  } catch (const VerbsError& failure) {
    const std::uint16_t reason =
        is_shortage(failure.error) ? wire::kRejectNoResources : wire::kRejectByProgram;
    link_->send(wire::Kind::kReject, wire::bytes_of(wire::Reject{reason}));
    return fail(std::make_unique<Event>(RDMA_CM_EVENT_CONNECT_ERROR, -failure.error));
  }
  attach_queue_pair();
  link_->close_at(kNever);
  state_ = State::kAnswered;
  if (!handle) {
    return id_->post(event_with_params(RDMA_CM_EVENT_CONNECT_RESPONSE, private_data, kAcceptField));
  }
  // On a fabric, a program's next request cannot overtake this connection's last message, and
  // QEMU counts on that. Our links are not ordered, so the event waits for the peer's echo.
  unechoed_ = event_with_params(RDMA_CM_EVENT_ESTABLISHED, private_data, kAcceptField);
  wake_after(kEchoTime);
  establish();
}

void Connection::announce_established() {
  if (unechoed_ && id_ != nullptr) id_->post(std::move(unechoed_));
}

void Connection::establish() {
  require(state_ == State::kAnswered, EINVAL, "no answer waits to be confirmed");
  link_->send(wire::Kind::kReady);
  come_up();
}

void Connection::come_up() {
  state_ = State::kUp;
  link_->close_at(kNever);
  const auto patience = retry_time(id_->options().ack_timeout, retry_count());
  if (patience) link_->keep_alive(*patience);
}

std::uint8_t Connection::retry_count() const {
  return std::min<std::uint8_t>(is_active_ ? own_.retry_count : peer_->retry_count, 7);
}

void Connection::reject(std::uint16_t reason, Bytes private_data) {
  require(state_ == State::kRequested || state_ == State::kAnswered, EINVAL,
          "there is nothing to reject");
  note("reject");
  link_->send(wire::Kind::kReject, wire::bytes_of(wire::Reject{reason}),
              fitting(private_data, is_datagram() ? kDatagramAnswerField : kRejectField));
  state_ = State::kEnded;
  close_link(true);
}

void Connection::on_rejected(std::uint16_t reason, Bytes private_data) {
  if (reason == wire::kRejectPortDown) {
    return fail(std::make_unique<Event>(RDMA_CM_EVENT_UNREACHABLE, -ETIMEDOUT));
  }
  const auto now = Clock::now();
  if (reason == wire::kRejectNoListener && state_ == State::kRequesting &&
      now < started_ + kListenerGrace) {
    close_link(true);
    return wake_after(now - started_);
  }
  auto event = std::make_unique<Event>(RDMA_CM_EVENT_REJECTED, reason);
  if (is_datagram()) {
    event->event = RDMA_CM_EVENT_UNREACHABLE;
    event->status = reason == wire::kRejectByProgram     ? kServiceRefused
                    : reason == wire::kRejectNoResources ? kServiceHasNoQueuePair
                                                         : kServiceUnknown;
  }
  event->set_private_data(private_data, is_datagram() ? kDatagramAnswerField : kRejectField);
  fail(std::move(event));
}

void Connection::fail(std::unique_ptr<Event> event) {
  explain("the connection ", id_->ends(), " of queue pair ", Hex{own_.queue_pair.value()},
          " ends with ", rdma_event_str(event->event), ", status ", event->status, ": ",
          injected_reject_ ? "a fault says so" : cause_of(*event));
  state_ = State::kEnded;
  close_link(true);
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
  link_->send(wire::Kind::kDisconnect);
  link_->close_at(Clock::now() + kDisconnectTime);
  return true;
}

void Connection::end() {
  if (state_ == State::kUp || state_ == State::kAccepting) {
    link_->send(wire::Kind::kDisconnect);
  } else if (state_ == State::kRequested || state_ == State::kAnswered) {
    reject(wire::kRejectByProgram, {});
  }
  state_ = State::kEnded;
  close_link(true);
  id_ = nullptr;
}

void Connection::close_link(bool was_announced) {
  if (!link_) return;
  link_->flush();
  if (attached_) std::exchange(attached_, nullptr)->detach(*link_, was_announced);
  std::exchange(link_, nullptr)->drop();
}

bool Connection::on_frame(Link& link, wire::Kind kind, Bytes body) {
  const auto lock = lock_manager();
  if (&link != link_.get()) return true;
  if (kind == wire::Kind::kAccept && state_ == State::kRequesting) {
    peer_ = wire::take<wire::ConnParams>(body);
    if (peer_) on_accepted(body);
    return peer_.has_value();
  }
  if (kind == wire::Kind::kReject &&
      (state_ == State::kRequesting || state_ == State::kAccepting)) {
    const auto rejection = wire::take<wire::Reject>(body);
    if (!rejection || rejection->reason.value() == 0) return false;
    on_rejected(rejection->reason.value(), body);
    return true;
  }
  if (kind == wire::Kind::kReady && state_ == State::kAccepting) {
    come_up();
    id_->post(std::make_unique<Event>(RDMA_CM_EVENT_ESTABLISHED));
    link.send(wire::Kind::kReady);
    return true;
  }
  if (kind == wire::Kind::kReady && is_active_ && state_ == State::kUp) {
    announce_established();
    return true;
  }
  // The event waits for `on_closed`, and so for the completions of all that came before.
  if (kind == wire::Kind::kDisconnect && state_ != State::kRequesting) {
    peer_gave_notice_ = true;
    link.close();
    return true;
  }
  return state_ == State::kDisconnecting;
}

void Connection::on_closed(Link& link, int error) {
  const auto lock = lock_manager();
  if (&link != link_.get()) return;
  announce_established();
  if (state_ >= State::kUp || (peer_gave_notice_ && state_ != State::kRequested)) {
    close_link(peer_gave_notice_ || state_ == State::kDisconnecting);
    state_ = State::kTimeWait;
    faults::ProcessFaults* process = faults::ProcessFaults::instance();
    const bool never_exits = process != nullptr && process->take(faults::kDisconnect) != nullptr;
    wake_after(never_exits ? std::chrono::years(100) : kTimeWait);
    id_->post(std::make_unique<Event>(RDMA_CM_EVENT_DISCONNECTED));
  } else if (error == ENOBUFS && state_ == State::kRequesting) {
    on_rejected(wire::kRejectNoResources, {});
  } else if (error == ECONNREFUSED || error == ECONNRESET || error == EPIPE) {
    on_rejected(state_ == State::kRequesting ? wire::kRejectNoListener : wire::kRejectTimeout, {});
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
    on_rejected(*injected_reject_, {});
  } else if (state_ == State::kRequesting && !link_) {
    try {
      send_request();
    } catch (const VerbsError& failure) {
      fail(std::make_unique<Event>(RDMA_CM_EVENT_CONNECT_ERROR, -failure.error));
    }
  }
}

}  // namespace verbena::device::cm
