#include "device/roce/provider.hpp"

#include "device/roce/management.hpp"
#include "device/roce/multicast.hpp"
#include "device/verbs/device.hpp"

namespace verbena::device::roce {
namespace {

class RoceProvider final : public Provider, public Receiver::Sink {
 public:
  std::unique_ptr<Transport> make_transport(QueuePair& owner) override {
    return owner.setup().type == IBV_QPT_UD ? make_datagram_transport(owner, ports_)
                                            : make_connected_transport(owner, ports_, numbers_);
  }

  std::uint32_t assign_number(const std::shared_ptr<QueuePair>& queue_pair) override {
    return numbers_.add({.queue_pair = queue_pair, .slot = ports_.slot()});
  }
  std::uint32_t assign_number(const std::shared_ptr<SharedReceiveQueue>& xrc_queue) override {
    return numbers_.add({.xrc_queue = xrc_queue, .slot = ports_.slot()});
  }
  void release_number(std::uint32_t number) override { numbers_.release(number); }
  std::shared_ptr<QueuePair> find_queue_pair(std::uint32_t number) override {
    return numbers_.find_queue_pair(number);
  }
  std::shared_ptr<QueuePairControl> open_queue_pair(std::uint32_t number, const XrcDomainId&,
                                                    QueuePairUser&) override {
    require(number >> 16 != ports_.slot_number(), EINVAL,
            "the domain has no queue pair of that number");
    refuse(EOPNOTSUPP, "on the RoCE link, a process cannot open another's queue pair");
  }

  void attach_multicast(const Gid& group, const std::shared_ptr<QueuePair>& member) override {
    groups_.attach(group, member);
  }
  void detach_multicast(const Gid& group, const QueuePair& member) override {
    groups_.detach(group, member);
  }

  std::unique_ptr<cm::Endpoint> bind(const SocketAddress& address, bool ipv6_only) override {
    return management_->bind(address, ipv6_only);
  }

  [[nodiscard]] ibv_mtu port_mtu() const override {
    return interface_mtu(to_address(Device::instance().gid_at(1)));
  }
  [[nodiscard]] ibv_mtu path_mtu(const SocketAddress& destination) const override {
    return destination.is_multicast() ? port_mtu() : route_mtu(destination);
  }
  void on_exit() override { management_->say_farewell(); }

  bool take(std::span<const Arrival> arrivals, bool is_crowded) override {
    bool is_passive = false;
    while (!arrivals.empty()) {
      const std::uint32_t number = arrivals.front().packet.destination;
      const auto others = std::ranges::find_if(
          arrivals, [number](const Arrival& it) { return it.packet.destination != number; });
      is_passive = deliver({arrivals.begin(), others}, is_crowded, false) || is_passive;
      arrivals = {others, arrivals.end()};
    }
    return is_passive;
  }

  void on_overflow(std::uint32_t number) override {
    if (const auto queue_pair = numbers_.find_queue_pair(number)) {
      with_roce(*queue_pair, [](RoceTransport& to) { to.on_overflow(); });
    }
  }

 private:
  // They are all for one queue pair.
  bool deliver(std::span<const Arrival> arrivals, bool is_crowded, bool was_forwarded) {
    const std::uint32_t number = arrivals.front().packet.destination;
    if (const auto queue_pair = numbers_.find_queue_pair(number)) {
      return with_roce(*queue_pair,
                       [&](RoceTransport& to) { return to.take(arrivals, is_crowded); });
    }
    // The kernel steers a run of packets that it has joined by the first alone.
    const bool is_astray = !was_forwarded && number >> 16 != ports_.slot_number();
    for (const Arrival& arrival : arrivals) {
      if (number == kManagementQueuePair) {
        management_->take(arrival, was_forwarded);
      } else if (!is_astray || !forward(arrival, Slot::name_of(number >> 16))) {
        drop_packet(
            arrival,
            to_address(arrival.envelope.source).is_loopback()
                ? "there is no such queue pair here; between hosts, give each end its own --address"
                : "there is no such queue pair");
      }
    }
    return false;
  }

  void on_mail(Bytes mail) {
    if (const auto arrival = forwarded_in(mail)) deliver({&*arrival, 1}, false, true);
  }

  NumberTable numbers_;
  // A provider is never destroyed, so nothing needs to own it.
  Ports ports_{{std::shared_ptr<void>(), this}, std::bind_front(&RoceProvider::on_mail, this)};
  MulticastGroups groups_;
  const std::shared_ptr<Management> management_ = std::make_shared<Management>(ports_);
};

}  // namespace

std::unique_ptr<Provider> make_roce_provider() { return std::make_unique<RoceProvider>(); }

}  // namespace verbena::device::roce
