// An id's life, its events and its queue pair. Its addresses are in cm_id_addresses.cpp.

#include "device/cm/cm_id.hpp"

#include "device/cm/connection.hpp"
#include "device/os/waiting.hpp"
#include "device/verbs/device.hpp"

namespace verbena::device::cm {
namespace {

struct ManagerMutex : std::mutex {};

std::shared_ptr<EventChannel> new_channel() {
  auto channel = std::make_shared<EventChannel>();
  objects::add(channel, {});
  return channel;
}

}  // namespace

std::unique_lock<std::mutex> lock_manager() {
  return std::unique_lock<std::mutex>(per_process<ManagerMutex>());
}

std::unique_lock<std::mutex> try_lock_manager(std::chrono::milliseconds patience) {
  std::unique_lock<std::mutex> lock(per_process<ManagerMutex>(), std::defer_lock);
  spin_until([&lock] { return lock.try_lock(); }, patience);
  return lock;
}

std::optional<ibv_qp_type> queue_pair_type(unsigned number) {
  for (const auto type : {IBV_QPT_RC, IBV_QPT_UC, IBV_QPT_UD, IBV_QPT_XRC_SEND, IBV_QPT_XRC_RECV}) {
    if (number == type) return type;
  }
  return std::nullopt;
}

rdma_port_space port_space(unsigned number) {
  for (const auto space : {RDMA_PS_TCP, RDMA_PS_UDP, RDMA_PS_IB, RDMA_PS_IPOIB}) {
    if (number == space) return space;
  }
  refuse(EINVAL, "the port space is unknown");
}

bool CmId::is_listening() const {
  const auto lock = lock_manager();
  return stage_ == Stage::kListening;
}

std::shared_ptr<CmId> CmId::create(rdma_event_channel* channel, void* context,
                                   rdma_port_space space, std::optional<ibv_qp_type> type) {
  const bool is_datagram = space == RDMA_PS_UDP || space == RDMA_PS_IPOIB;
  const auto given = objects::find_unless_null<EventChannel>(channel);
  auto made = std::make_shared<CmId>();
  made->public_.id = {.context = context,
                      .ps = space,
                      .qp_type = type.value_or(is_datagram ? IBV_QPT_UD : IBV_QPT_RC)};
  made->has_fixed_type_ = type.has_value();
  made->move_to(given ? given : new_channel(), !given);
  objects::add(made, {});
  return made;
}

std::shared_ptr<CmId> CmId::find(rdma_cm_id* id) {
  auto found = objects::find<CmId>(id);
  require(!found->origin_.is_inherited(), EIO, "the id is the parent process's");
  return found;
}

std::string CmId::ends() const {
  return concat("from ", source().text(), " to ", destination().text());
}

void CmId::post(std::unique_ptr<Event> event) {
  if (stage_ == Stage::kRetired) return;
  if (is_tracing()) {
    trace_connection(rdma_event_str(event->event), concat(ends(), ", status ", event->status));
  }
  event->id = c();
  event->subject = shared_from_this();
  if (!event->holder) event->holder = event->subject;
  channel_->events().push(std::move(event));
}

std::unique_ptr<Event> CmId::take_event(EventChannel& channel) {
  auto lock = lock_manager();
  auto taken = channel.events().take([](const auto& event) { event->holder->held_events_.add(); });
  if (!taken) return nullptr;
  std::unique_ptr<Event> event = std::move(*taken);
  event->subject->on_taken(*event);
  lock.unlock();
  if (event->event == RDMA_CM_EVENT_CONNECT_REQUEST && event->holder->is_synchronous()) {
    const auto subject = event->subject;
    try {
      subject->migrate(nullptr);
    } catch (...) {
      acknowledge(std::move(event));
      objects::destroy<CmId>(subject->c());
      throw;
    }
    // It stays with the new id until that accepts, which must not hold up the listener's end.
    std::exchange(event->holder, nullptr)->held_events_.acknowledge(1);
  }
  return event;
}

void CmId::on_taken(Event& event) {
  if (event.event == RDMA_CM_EVENT_CONNECT_REQUEST) {
    --event.holder->untaken_requests_;
    c()->context = event.holder->c()->context;
  }
  if (event.event != RDMA_CM_EVENT_MULTICAST_JOIN) return;
  // The queue pair may have been made since the call to join.
  const auto group = groups_.find(to_gid(event.param.ud.ah_attr.grh.dgid));
  try {
    if (queue_pair() && group != groups_.end() && group->second) {
      queue_pair()->join_group(group->first);
    }
  } catch (const VerbsError& failure) {
    event.event = RDMA_CM_EVENT_MULTICAST_ERROR;
    event.status = -failure.error;
  }
}

void CmId::acknowledge(std::unique_ptr<Event> event) {
  if (event && event->holder) event->holder->held_events_.acknowledge(1);
}

void CmId::acknowledge_own_event() {
  acknowledge(std::unique_ptr<Event>(static_cast<Event*>(std::exchange(c()->event, nullptr))));
}

// A listener's include those of the ids that the program has not met yet.
std::vector<std::unique_ptr<Event>> CmId::withdraw_events() {
  std::set<const CmId*> ours{this};
  return channel_->events().withdraw([&ours](const auto& event) {
    if (!ours.contains(event->holder.get())) return false;
    ours.insert(event->subject.get());
    return true;
  });
}

void CmId::move_to(std::shared_ptr<EventChannel> channel, bool is_own) {
  auto events = channel_ ? withdraw_events() : std::vector<std::unique_ptr<Event>>();
  if (is_synchronous()) objects::destroy<EventChannel>(channel_->c());
  for (auto& event : events) {
    event->subject->channel_ = channel;
    event->subject->c()->channel = channel->c();
    channel->events().push(std::move(event));
  }
  channel_ = std::move(channel);
  c()->channel = channel_->c();
  public_.is_synchronous = is_own;
}

void CmId::migrate(rdma_event_channel* channel) {
  require(channel != nullptr || !is_synchronous(), EINVAL, "the id is synchronous already");
  const auto given = objects::find_unless_null<EventChannel>(channel);
  require(!is_synchronous() || given != channel_, EINVAL, "that is the id's own channel");
  acknowledge_own_event();
  held_events_.wait_for_none(name(), "rdma_ack_cm_event");
  const auto lock = lock_manager();
  move_to(given ? given : new_channel(), !given);
}

Connection& CmId::connection() {
  if (!connection_) connection_ = std::make_shared<Connection>(*this);
  return *connection_;
}

std::shared_ptr<QueuePairHandle> CmId::queue_pair() const {
  return public_.id.qp != nullptr ? queue_pair_ : nullptr;
}

void CmId::make_queue_pair(ibv_qp_init_attr_ex& wish) {
  require(c()->verbs != nullptr, EINVAL, "the id has no device yet");
  require(c()->qp == nullptr, EINVAL, "the id has a queue pair");
  require((wish.qp_type == IBV_QPT_UD) == (c()->qp_type == IBV_QPT_UD) || c()->ps == RDMA_PS_IB,
          EINVAL, "the type of queue pair does not suit the port space");
  const auto made = resources_.make_queue_pair(wish);
  try {
    const auto lock = lock_manager();
    c()->qp_type = wish.qp_type;
    connection().drive(*made, wish.qp_type == IBV_QPT_UD ? IBV_QPS_RTS : IBV_QPS_INIT);
    queue_pair_ = made;
    c()->qp = made->c();
  } catch (...) {
    resources_.destroy_queue_pair(made);
    throw;
  }
}

void CmId::destroy_queue_pair() {
  auto lock = lock_manager();
  const auto doomed = queue_pair();
  queue_pair_.reset();
  c()->qp = nullptr;
  lock.unlock();
  if (doomed) doomed->leave_all_groups();
  resources_.destroy_queue_pair(doomed);
}

void CmId::retire() {
  acknowledge_own_event();
  if (origin_.is_inherited()) return;
  auto lock = lock_manager();
  stage_ = Stage::kRetired;
  if (port_) std::exchange(port_, nullptr)->release(*this);
  if (connection_) std::exchange(connection_, nullptr)->end();
  while (!groups_.empty()) leave_group(to_address(groups_.begin()->first));
  queue_pair_.reset();
  const auto events = withdraw_events();
  if (is_synchronous()) objects::destroy<EventChannel>(channel_->c());
  channel_.reset();
  lock.unlock();

  for (const auto& event : events) {
    if (event->event == RDMA_CM_EVENT_CONNECT_REQUEST) objects::destroy<CmId>(event->id);
  }
  resources_.release_xrc_domain();
  lease_.reset();
}

void CmId::wait_for_acknowledgements() { held_events_.wait_for_none(name(), "rdma_ack_cm_event"); }

}  // namespace verbena::device::cm
