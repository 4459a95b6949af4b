#include "rdma/connection_manager.hpp"

#include <algorithm>

#include <fmt/format.h>

#include "base/try.hpp"
#include "rdma/connection.hpp"
#include "rdma/waiter.hpp"

namespace verbena::rdma {
namespace {

constexpr int kBacklog = 64;

std::string remedy_for_listening(int error) {
  switch (error) {
    case EADDRINUSE:
      return "; choose another port, or stop what uses this one";
    case EADDRNOTAVAIL:
    case ENODEV:
      return "; give an address that this device has";
    case EBUSY:
      return fmt::format("; {}", kRemedyForRocePort);
    case EACCES:
      return "; choose a port above 1023";
    default:
      return "";
  }
}

}  // namespace

std::vector<std::byte> private_data_of(const rdma_cm_event& event) {
  const auto* data = static_cast<const std::byte*>(event.param.conn.private_data);
  if (data == nullptr) return {};
  return {data, data + event.param.conn.private_data_len};
}

Expected<std::unique_ptr<ConnectionManager>> ConnectionManager::open(const Library& library) {
  auto channel = VERBENA_TRY(own(library.create_event_channel(), library.destroy_event_channel,
                                 "open the RDMA connection manager"));
  VERBENA_TRY(make_nonblocking(channel->fd));
  return std::make_unique<ConnectionManager>(library, std::move(channel));
}

Expected<> ConnectionManager::take_over(rdma_cm_id& id) const {
  if (library_.migrate_id(&id, channel_.get()) == 0) return {};
  return cannot("pass a connection to another thread");
}

void ConnectionManager::forward(Request request) {
  const std::scoped_lock lock(mutex_);
  if (forwarded_.size() < kBacklog && take_over(*request.id)) {
    forwarded_.push_back(std::move(request));
  }
}

void ConnectionManager::poll() {
  {
    const std::scoped_lock lock(mutex_);
    std::ranges::move(std::exchange(forwarded_, {}), std::back_inserter(requests_));
  }
  rdma_cm_event* event = nullptr;
  while (library_.get_cm_event(channel_.get(), &event) == 0) {
    if (event->event == RDMA_CM_EVENT_CONNECT_REQUEST) {
      requests_.push_back(
          {.id = {event->id, {library_.destroy_id}},
           .peer = SocketAddress::from(rdma_get_peer_addr(event->id)).value_or(SocketAddress()),
           .private_data = private_data_of(*event),
           .reads_served = event->param.conn.initiator_depth,
           .reads_issued = event->param.conn.responder_resources});
    } else if (auto* connection = static_cast<Connection*>(event->id->context)) {
      connection->handle_event(*event);
    }
    library_.ack_cm_event(event);
  }
}

Expected<Owned<rdma_cm_id>> ConnectionManager::create_id() {
  rdma_cm_id* id = nullptr;
  if (library_.create_id(channel_.get(), &id, nullptr, RDMA_PS_TCP) != 0) id = nullptr;
  return own(id, library_.destroy_id, "create an RDMA endpoint");
}

bool ConnectionManager::has_device_at(const SocketAddress& local) {
  const Expected<Owned<rdma_cm_id>> id = create_id();
  return id &&
         library_.bind_addr(id->get(), const_cast<sockaddr*>(local.with_port(0).get())) == 0 &&
         (*id)->verbs != nullptr;
}

Expected<SocketAddress> ConnectionManager::listen(const SocketAddress& address) {
  Owned<rdma_cm_id> id = VERBENA_TRY(create_id());
  if (library_.bind_addr(id.get(), const_cast<sockaddr*>(address.get())) != 0 ||
      library_.listen(id.get(), kBacklog) != 0) {
    const int error = errno;
    if (is_local_shortage(error)) return cannot("listen on " + address.text(), error);
    return fail(ErrorCode::kUnreachable,
                fmt::format("cannot listen on {}: {}{}", address.text(), error_text(error),
                            remedy_for_listening(error)));
  }
  listener_ = std::move(id);
  return SocketAddress::from(rdma_get_local_addr(listener_.get())).value_or(address);
}

std::optional<Request> ConnectionManager::take_request(const RequestFilter& filter) {
  const auto found = filter ? std::ranges::find_if(requests_, filter) : requests_.begin();
  if (found == requests_.end()) return std::nullopt;
  Request request = std::move(*found);
  requests_.erase(found);
  return request;
}

void ConnectionManager::reject(Request request, std::span<const std::byte> private_data) const {
  library_.reject(request.id.get(), private_data.data(),
                  static_cast<std::uint8_t>(private_data.size()));
}

}  // namespace verbena::rdma
