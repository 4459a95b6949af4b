#pragma once

#include <map>
#include <memory>
#include <optional>

#include "device/cm/address_info.hpp"
#include "device/cm/events.hpp"
#include "device/cm/port.hpp"
#include "device/cm/resources.hpp"

namespace verbena::device::cm {

class Connection;

// These numbers come from the program or the peer.
std::optional<ibv_qp_type> queue_pair_type(unsigned number);
rdma_port_space port_space(unsigned number);

// An rdma_cm_id: its addresses, its channel and its queue pair. Its Connection does the rest.
class CmId final : public Object, public std::enable_shared_from_this<CmId> {
 public:
  static constexpr Kind kKind{"rdma_cm_id"};

  struct Options {
    std::uint8_t type_of_service = 0;
    bool allows_reuse = false;
    bool is_ipv6_only = false;
    std::uint8_t ack_timeout = 17;  // 0.54 s a try, as the kernel sets on RoCE.
  };

  // Without a channel it is synchronous, and has one of its own. With a type, a listener takes
  // requests for that type only.
  static std::shared_ptr<CmId> create(rdma_event_channel* channel, void* context,
                                      rdma_port_space space, std::optional<ibv_qp_type> type = {});
  // Refuses one that belongs to the parent process.
  static std::shared_ptr<CmId> find(rdma_cm_id* id);
  // The caller has read a token from the channel. Null if its event was withdrawn.
  static std::unique_ptr<Event> take_event(EventChannel& channel);
  static void acknowledge(std::unique_ptr<Event> event);

  rdma_cm_id* c() { return &public_.id; }
  [[nodiscard]] bool is_synchronous() const { return public_.is_synchronous != 0; }
  [[nodiscard]] bool is_listening() const;

  // The manager's lock must be held for these.
  void set_option(int level, int name, Bytes value);
  void bind(const SocketAddress& address);
  void resolve_address(const std::optional<SocketAddress>& source, SocketAddress destination);
  void resolve_route();
  void listen();
  // Zero, or the reason to reject it.
  std::uint16_t take_request(const Request& request, const std::shared_ptr<Exchange>& exchange);
  void join_group(const SocketAddress& group, bool only_sends, void* context);
  void leave_group(const SocketAddress& group);
  Connection& connection();
  // For the Connection.
  [[nodiscard]] std::string ends() const;
  void post(std::unique_ptr<Event> event);
  [[nodiscard]] const Options& options() const { return options_; }
  [[nodiscard]] const SocketAddress& source() const { return source_; }
  [[nodiscard]] const SocketAddress& destination() const { return destination_; }
  [[nodiscard]] std::uint8_t path_mtu() const { return path_.mtu; }
  [[nodiscard]] std::shared_ptr<QueuePairHandle> queue_pair() const;
  [[nodiscard]] ibv_ah_attr path_to(const SocketAddress& address) const;
  std::shared_ptr<Exchange> send_request(const ConnParams& own, Bytes private_data);

  // And must not be for these.
  void acknowledge_own_event();  // The last that a synchronous call left in the id.
  void migrate(rdma_event_channel* channel);
  void make_queue_pair(ibv_qp_init_attr_ex& wish);
  void destroy_queue_pair();
  Resources& resources() { return resources_; }
  void retire() override;
  void wait_for_acknowledgements() override;

  // What rdma_get_request makes each new id's queue pair from.
  std::optional<ibv_qp_init_attr> queue_pair_pattern;
  // What rdma_resolve_addrinfo has found. The manager's lock guards it.
  AddressList resolved_addresses;

 private:
  enum class Stage { kNew, kBound, kAddressResolved, kRouteResolved, kListening, kRetired };

  // The real library's rsockets code runs on our ids. It reads a device pointer just behind the
  // public structure, which must be null, and this flag. Calls that a later release adds will
  // look further, and must find nothing of ours.
  struct PublicId {
    rdma_cm_id id;
    std::array<std::byte, 32> zeros;
    int is_synchronous;
    std::array<std::byte, 512> more_zeros;
  };

  void set_addresses(const SocketAddress& source, const SocketAddress& destination);
  void set_route();
  void use_device();
  void show_link(const Exchange& exchange);
  void move_to(std::shared_ptr<EventChannel> channel, bool is_own);
  std::vector<std::unique_ptr<Event>> withdraw_events();
  void on_taken(Event& event);

  PublicId public_{};
  const Origin origin_;
  std::optional<Reactor::Lease> lease_{std::in_place};
  Resources resources_{public_.id};
  UnacknowledgedEvents held_events_;

  std::shared_ptr<EventChannel> channel_;
  Stage stage_ = Stage::kNew;
  Options options_;
  bool has_fixed_type_ = false;
  std::shared_ptr<Port> port_;
  SocketAddress source_;
  SocketAddress destination_;
  ibv_sa_path_rec path_{};
  std::size_t untaken_requests_ = 0;
  std::shared_ptr<QueuePairHandle> queue_pair_;
  std::shared_ptr<Connection> connection_;
  std::map<Gid, bool> groups_;  // Whether it receives.
};

}  // namespace verbena::device::cm
