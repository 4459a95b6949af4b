#pragma once

// The two ends of a migration in QEMU's protocol.

#include <functional>
#include <optional>

#include "rdma/connection_manager.hpp"
#include "rdma/waiter.hpp"
#include "verbena/destination.hpp"

namespace verbena::qemu {

bool is_qemu(const rdma::Request& request);

// Takes the migration that `request` begins; nothing if it never begins one. Other requests stay
// with the manager until then, and afterwards are left to `turn_others_away`.
std::optional<Report> save(rdma::ConnectionManager& manager, const rdma::Waiter& waiter,
                           rdma::Request request, const Destination& destination,
                           const Options& options, const std::function<void()>& turn_others_away);

class HeldConnections;
class SavedGuest;

// Where a restore gets its guest, which outlives the restore.
struct GuestLoader {
  // It is called at most once, and its waits end when `waiter` is cancelled.
  std::function<Expected<const SavedGuest*>(const rdma::Waiter& waiter)> load;
  // Then it is called only when QEMU has been reached. Otherwise it is called before QEMU is
  // disturbed, since a QEMU that gets no whole guest exits.
  bool consumes_input = false;
};

// `address` is that of RDMA, or unix:PATH. A caller that can stay for as long as QEMU needs gives
// `held`. It is set after a success that leaving could still undo.
Report restore(const GuestLoader& loader, std::string_view address, const SendOptions& options,
               std::optional<HeldConnections>* held = nullptr);
Report restore(int fd, std::string_view address, const SendOptions& options);

}  // namespace verbena::qemu
