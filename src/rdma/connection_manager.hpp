#pragma once

#include <cstddef>
#include <deque>
#include <functional>
#include <memory>
#include <mutex>
#include <optional>
#include <span>
#include <vector>

#include "base/socket_address.hpp"
#include "rdma/handle.hpp"
#include "rdma/library.hpp"

namespace verbena::rdma {

// A peer that asks to connect. Pass it to `Connection::adopt` or `Manager::reject`.
struct Request {
  Owned<rdma_cm_id> id;
  SocketAddress peer;
  std::vector<std::byte> private_data;
  std::uint8_t reads_served = 0;  // The most READs that the peer answers at once,
  std::uint8_t reads_issued = 0;  // and that it wants to issue.
};

using RequestFilter = std::function<bool(const Request&)>;

// An event channel of the connection manager, and perhaps a listener on it. It outlives its
// connections, and one thread at a time uses it.
class ConnectionManager {
 public:
  static Expected<std::unique_ptr<ConnectionManager>> open(const Library& library);
  ConnectionManager(const Library& library, Owned<rdma_event_channel, void> channel)
      : library_(library), channel_(std::move(channel)) {}

  [[nodiscard]] const Library& library() const { return library_; }
  // Readable when `poll` has something to do.
  [[nodiscard]] int fd() const { return channel_->fd; }
  // Hands each waiting event to its connection, and queues requests. Never blocks.
  void poll();

  Expected<Owned<rdma_cm_id>> create_id();
  bool has_device_at(const SocketAddress& local);

  // Returns the address with the port that was taken.
  Expected<SocketAddress> listen(const SocketAddress& address);
  [[nodiscard]] bool has_requests() const { return !requests_.empty(); }
  // The oldest, or the oldest that `filter` lets through.
  std::optional<Request> take_request(const RequestFilter& filter = {});
  void reject(Request request, std::span<const std::byte> private_data) const;

  // Any thread may call these two, with what it has of another manager. The first has the id's
  // events come here. After the second, `poll` queues the request, unless too many are waiting.
  Expected<> take_over(rdma_cm_id& id) const;
  void forward(Request request);

 private:
  const Library& library_;
  Owned<rdma_event_channel, void> channel_;
  Owned<rdma_cm_id> listener_;
  std::deque<Request> requests_;
  std::mutex mutex_;  // Guards the last.
  std::vector<Request> forwarded_;
};

// For EBUSY, with which the soft device refuses to listen or connect on the RoCE link.
constexpr std::string_view kRemedyForRocePort =
    "free UDP port 4791, which the kernel's Soft-RoCE, another user or another program has; or use "
    "another address or network namespace";

std::vector<std::byte> private_data_of(const rdma_cm_event& event);

}  // namespace verbena::rdma
