#include "rdma/connection.hpp"

#include <algorithm>
#include <array>

#include <fmt/format.h>

#include "base/try.hpp"

namespace verbena::rdma {
namespace {

constexpr int kResolveMilliseconds = 5000;
constexpr int kRejectedForResources = 3;
constexpr int kRejectedAsStale = 10;
constexpr int kRejectedForMtu = 26;
constexpr int kRejectedByListener = 28;  // InfiniBand's "consumer reject".
constexpr std::uint8_t kMostRetries = 7;
// An adapter keeps the queues in pinned memory, and does not say how much.
constexpr std::uint64_t kMostPinnedByQueues = 256 << 10;

}  // namespace

Connection::Connection(ConnectionManager& manager, Owned<rdma_cm_id> id, const SocketAddress& peer)
    : manager_(manager), library_(manager.library()), peer_(peer), id_(std::move(id)) {
  id_->context = this;
}

Connection::~Connection() {
  if (was_joined_) library_.disconnect(id_.get());
}

Expected<std::unique_ptr<Connection>> Connection::towards(ConnectionManager& manager,
                                                          const SocketAddress& peer,
                                                          const Waiter& waiter, Time deadline) {
  Owned<rdma_cm_id> owned = VERBENA_TRY(manager.create_id());
  rdma_cm_id* id = owned.get();
  auto connection = std::make_unique<Connection>(manager, std::move(owned), peer);
  const Library& library = manager.library();
  if (library.resolve_addr(id, nullptr, const_cast<sockaddr*>(peer.get()), kResolveMilliseconds)) {
    return tl::unexpected(connection->unreachable(errno));
  }
  VERBENA_TRY(connection->await(State::kAddressResolved, waiter, deadline));
  if (library.resolve_route(id, kResolveMilliseconds) != 0) {
    return tl::unexpected(connection->unreachable(errno));
  }
  VERBENA_TRY(connection->await(State::kRouteResolved, waiter, deadline));
  return connection;
}

Expected<> Connection::connect(std::span<const std::byte> private_data, const Waiter& waiter,
                               Time deadline, const Connection* partner) {
  request_.assign(private_data.begin(), private_data.end());
  rdma_conn_param wanted = parameters(private_data);
  if (library_.connect(id_.get(), &wanted) != 0) return tl::unexpected(unreachable(errno));
  return await(State::kEstablished, waiter, deadline, partner);
}

std::unique_ptr<Connection> Connection::adopt(ConnectionManager& manager, Request request) {
  auto connection = std::make_unique<Connection>(manager, std::move(request.id), request.peer);
  connection->peer_reads_served_ = request.reads_served;
  connection->peer_reads_issued_ = request.reads_issued;
  return connection;
}

Expected<> Connection::accept(std::span<const std::byte> private_data) {
  rdma_conn_param granted = parameters(private_data);
  if (library_.accept(id_.get(), &granted) != 0) return cannot("accept a connection");
  was_joined_ = true;
  return {};
}

// SENDs are never retried: each has a receive waiting.
rdma_conn_param Connection::parameters(std::span<const std::byte> private_data) const {
  const DeviceInfo& device = domain_->device();
  const bool is_active = state_ == State::kRouteResolved;
  return {
      .private_data = private_data.data(),
      .private_data_len = static_cast<std::uint8_t>(private_data.size()),
      .responder_resources =
          is_active ? device.max_reads_served
                    : std::min({device.max_reads_served, active_read_depth_, peer_reads_issued_}),
      .initiator_depth =
          std::min(device.max_reads_issued, is_active ? active_read_depth_ : peer_reads_served_),
      .retry_count = kMostRetries,
      .rnr_retry_count = 0};
}

Expected<> Connection::create_queues(std::shared_ptr<ProtectionDomain> domain,
                                     std::uint32_t send_depth, std::uint32_t receive_depth) {
  if (!domain) domain = VERBENA_TRY(ProtectionDomain::open(library_, *id_));
  if (domain->get()->context != id_->verbs) {
    return fail(ErrorCode::kUnsupported, "the peer's connections use different RDMA devices");
  }
  domain_ = std::move(domain);
  if (domain_->device().pins) pinned_queues_.emplace(kMostPinnedByQueues);
  send_depth_ = std::min(send_depth, domain_->device().max_queue_depth);
  receive_depth = std::min(receive_depth, domain_->device().max_queue_depth);

  notifications_ = VERBENA_TRY(own(library_.create_comp_channel(id_->verbs),
                                   library_.destroy_comp_channel, "create a completion channel"));
  VERBENA_TRY(make_nonblocking(completion_fd()));
  const auto create_queue = [&](std::uint32_t depth) {
    return own(
        library_.create_cq(id_->verbs, static_cast<int>(depth), nullptr, notifications_.get(), 0),
        library_.destroy_cq, "create a completion queue");
  };
  sent_ = VERBENA_TRY(create_queue(send_depth_));
  received_ = VERBENA_TRY(create_queue(receive_depth));

  ibv_qp_init_attr shape{.send_cq = sent_.get(),
                         .recv_cq = received_.get(),
                         .cap = {.max_send_wr = send_depth_,
                                 .max_recv_wr = receive_depth,
                                 .max_send_sge = 1,
                                 .max_recv_sge = 1},
                         .qp_type = IBV_QPT_RC};
  if (library_.create_qp(id_.get(), domain_->get(), &shape) != 0) {
    return cannot("create a queue pair");
  }
  queue_pair_ = {id_.get(), {library_.destroy_qp}};
  return {};
}

void Connection::handle_event(const rdma_cm_event& event) {
  if (is_closed()) return;
  switch (event.event) {
    case RDMA_CM_EVENT_ADDR_RESOLVED:
      state_ = State::kAddressResolved;
      return;
    case RDMA_CM_EVENT_ROUTE_RESOLVED:
      state_ = State::kRouteResolved;
      return;
    case RDMA_CM_EVENT_ESTABLISHED:
      answer_ = private_data_of(event);
      state_ = State::kEstablished;
      was_joined_ = true;
      return;
    case RDMA_CM_EVENT_ADDR_CHANGE:
      return;
    case RDMA_CM_EVENT_REJECTED:
      if (is_from_listener(event)) {
        answer_ = private_data_of(event);
        why_closed_ = {ErrorCode::kRefused, peer_.text() + " refused the connection"};
      } else if (event.status == kRejectedForResources) {
        why_closed_ = {ErrorCode::kPeerFailed,
                       peer_.text() +
                           " has no descriptor or memory left for the connection; see "
                           "the receiver's limits on those and on file size",
                       Cause::kConnectionFailed};
      } else if (event.status == kRejectedForMtu) {
        why_closed_ = {ErrorCode::kRefused,
                       peer_.text() +
                           " cannot take packets of this size; give both hosts' "
                           "interfaces the same MTU"};
      } else if (event.status == kRejectedAsStale) {
        why_closed_ = {ErrorCode::kPeerFailed,
                       peer_.text() + " still had an older connection of ours",
                       Cause::kConnectionFailed, "try again"};
      } else {
        why_closed_ = {
            ErrorCode::kUnreachable, "nobody is listening on " + peer_.text(),
            Cause::kConnectionFailed,
            library_.is_soft && link() != "roce"
                ? "start the receiver first; if it speaks RoCE, set `link` to roce here too"
                : "start the receiver first"};
      }
      break;
    default:
      why_closed_ = unreachable(event.status < 0 ? -event.status : ECONNRESET);
  }
  state_ = State::kClosed;
}

// iWARP has one status for a refusal and for a failure, so only the private data can tell. After a
// failure there is none, except that Intel's driver gives back that of the request.
bool Connection::is_from_listener(const rdma_cm_event& rejection) const {
  if (rejection.status >= 0) return rejection.status == kRejectedByListener;
  const std::vector<std::byte> data = private_data_of(rejection);
  const auto [in_data, in_request] = std::ranges::mismatch(data, request_);
  return in_data != data.end() && (request_.empty() || in_request != request_.end());
}

Failure Connection::unreachable(int error) const {
  if (is_local_shortage(error)) return cannot("connect to " + peer_.text(), error).value();
  if (error == EBUSY) {
    return {ErrorCode::kSystem, fmt::format("cannot connect to {}: {}; {}", peer_.text(),
                                            error_text(error), kRemedyForRocePort)};
  }
  return {
      ErrorCode::kUnreachable, fmt::format("cannot reach {}: {}", peer_.text(), error_text(error)),
      Cause::kConnectionFailed,
      "check the address, and that a receiver listens there on the same kind of device and link"};
}

Expected<> Connection::await(State wanted, const Waiter& waiter, Time deadline,
                             const Connection* partner) {
  while (true) {
    manager_.poll();
    if (state_ == wanted) return {};
    if (is_closed()) return tl::unexpected(why_closed_);
    if (partner != nullptr && partner->is_closed()) return tl::unexpected(partner->why_closed_);
    VERBENA_TRY(waiter.check_cancelled());
    if (Clock::now() >= deadline) {
      Failure late = unreachable(ETIMEDOUT);
      late.code = ErrorCode::kTimedOut;
      return tl::unexpected(late);
    }
    waiter.wait(std::array{manager_.fd()}, deadline);
  }
}

bool Connection::is_local() const {
  const ibv_sa_path_rec* path = id_->route.path_rec;
  return library_.is_soft && path != nullptr && path->hop_limit == 0;
}

std::string Connection::link() const {
  if (!library_.is_soft) return domain_->device().transport;
  const ibv_sa_path_rec* path = id_->route.path_rec;
  if (path != nullptr && path->dlid != 0) return "roce";
  return is_local() ? "local" : "tcp";
}

Expected<> Connection::post(ibv_send_wr& requests) {
  ibv_send_wr* refused = nullptr;
  if (const int error = ibv_post_send(id_->qp, &requests, &refused)) {
    return connection_failure(cannot("post a work request", error).value().message);
  }
  return {};
}

Expected<> Connection::post(ibv_recv_wr& requests) {
  ibv_recv_wr* refused = nullptr;
  if (const int error = ibv_post_recv(id_->qp, &requests, &refused)) {
    return connection_failure(cannot("post a receive", error).value().message);
  }
  return {};
}

ibv_cq* Connection::completions(Queue queue) const {
  return queue == Queue::kSend ? sent_.get() : received_.get();
}

Expected<std::span<ibv_wc>> Connection::poll(Queue queue, std::span<ibv_wc> space) {
  const int count = ibv_poll_cq(completions(queue), static_cast<int>(space.size()), space.data());
  if (count < 0) return cannot("poll a completion queue", EIO);
  return space.first(count);
}

Expected<> Connection::check(const ibv_wc& completion) const {
  switch (completion.status) {
    case IBV_WC_SUCCESS:
      return {};
    case IBV_WC_WR_FLUSH_ERR:
    case IBV_WC_RETRY_EXC_ERR:
      return connection_failure("the connection was lost");
    default:
      return connection_failure(
          fmt::format("a transfer failed with \"{}\"", library_.wc_status_str(completion.status)));
  }
}

void Connection::arm(Queue queue) { ibv_req_notify_cq(completions(queue), 0); }

void Connection::clear_notifications() {
  ibv_cq* queue = nullptr;
  void* context = nullptr;
  while (library_.get_cq_event(notifications_.get(), &queue, &context) == 0) {
    library_.ack_cq_events(queue, 1);
  }
}

}  // namespace verbena::rdma
