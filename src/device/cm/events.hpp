#pragma once

#include <array>
#include <bit>
#include <memory>

#include <rdma/rdma_cma.h>

#include "device/memory/pieces.hpp"
#include "device/os/event_queue.hpp"
#include "device/verbs/objects.hpp"

namespace verbena::device::cm {

class CmId;

// Newer than the headers of rdma-core 44.
inline const auto kAddrinfoResolved = std::bit_cast<rdma_cm_event_type>(16U);
inline const auto kAddrinfoError = std::bit_cast<rdma_cm_event_type>(17U);
inline const auto kUserEvent = std::bit_cast<rdma_cm_event_type>(18U);

// The program owns it from rdma_get_cm_event to rdma_ack_cm_event.
struct Event : rdma_cm_event {
  explicit Event(rdma_cm_event_type type, int its_status = 0)
      : rdma_cm_event{.event = type, .status = its_status} {}

  // An adapter delivers the whole field, however little of it the peer filled.
  void set_private_data(Bytes data, std::uint8_t field_size) {
    std::ranges::copy(data.first(std::min<std::size_t>(data.size(), field_size)), storage.begin());
    param.conn.private_data = storage.data();
    param.conn.private_data_len = field_size;
  }

  alignas(std::max_align_t) std::array<std::byte, 256> storage{};
  std::shared_ptr<CmId> subject;
  // Whose destruction waits for it: the subject, or for a request its listener.
  std::shared_ptr<CmId> holder;
};

class EventChannel final : public Object {
 public:
  static constexpr Kind kKind{"rdma_event_channel"};

  rdma_event_channel* c() { return &channel_; }
  EventQueue<std::unique_ptr<Event>>& events() { return events_; }

 private:
  EventQueue<std::unique_ptr<Event>> events_;
  rdma_event_channel channel_{events_.fd()};
};

}  // namespace verbena::device::cm
