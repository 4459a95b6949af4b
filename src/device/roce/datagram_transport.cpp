// UD: each message is one packet, and nothing answers it.

#include "device/roce/transport.hpp"
#include "device/verbs/device.hpp"

namespace verbena::device::roce {
namespace {

constexpr std::size_t kMostRoutes = 4096;
constexpr std::uint32_t kOwnQkey = 0x8000'0000;  // In a request, this asks for the queue pair's.

class DatagramTransport final : public RoceTransport {
 public:
  DatagramTransport(QueuePair& owner, Ports& ports) : owner_(owner), ports_(ports) {}

  void advance() override {}
  void on_timer() override { owner_.advance(); }
  void halt() override {}
  void reset() override {
    routes_.clear();
    listening_.clear();
  }

  // A host may lack ::1, or 127.0.0.1.
  void prepare_for(const ibv_qp_attr& next) override {
    if (next.qp_state != IBV_QPS_RTR) return;
    for (int index = 0; index < kGidCount; ++index) {
      try {
        listen_on(ports_.open(Device::instance().gid_at(index)));
      } catch (const VerbsError& failure) {
        if (failure.error != EADDRNOTAVAIL && failure.error != EAFNOSUPPORT) throw;
      }
    }
  }

  void introduce(const Acquaintance& acquaintance) override { listen_on(acquaintance.port); }

  std::optional<ibv_wc_status> send_datagram(const SendRequest& request) override try {
    const Route& route = route_for(request.path);
    if (request.length > route.mtu) {
      owner_.note_cause("the longest message on its route is ", route.mtu);
      return IBV_WC_LOC_LEN_ERR;
    }
    Packet packet{{Operation::kSend}, Service::kUd, request.has(IBV_SEND_SOLICITED)};
    packet.extra = request.has_immediate() ? Extra::kImmediate : Extra::kNone;
    packet.psn = wrap(owner_.attributes().sq_psn + sent_++);
    packet.qkey = (request.rkey & kOwnQkey) != 0 ? owner_.attributes().qkey : request.rkey;
    packet.source = owner_.number();
    packet.immediate = request.immediate;
    packet.payload_size = static_cast<std::uint32_t>(request.length);

    const Path& path = request.path;
    const Flow flow{route.source, path.target, path.traffic_class, path.hop_limit};
    Outbox outbox(route.port->sender(), flow,
                  to_address(path.target).is_multicast() ? kMulticastQueuePair : request.target);
    const std::span payload = outbox.add(packet, fate_of(owner_, packet));
    {
      KeyRefs refs;
      if (!request.add_to(refs, owner_.setup().domain)) return IBV_WC_LOC_PROT_ERR;
      gather(refs.pieces(), payload);
    }
    outbox.flush();
    return IBV_WC_SUCCESS;
  } catch (const VerbsError& failure) {
    if (failure.error != ENETUNREACH) {
      owner_.note_cause(describe(failure));
      return IBV_WC_GENERAL_ERR;
    }
    explain(owner_.name(), " loses a datagram: ", failure.reason);
    return IBV_WC_SUCCESS;
  }

  bool take(std::span<const Arrival> arrivals, bool /*is_crowded*/) override {
    for (const Arrival& arrival : arrivals) {
      if (const Drop drop = receive(arrival)) drop_packet(arrival, drop);
    }
    return false;
  }

 private:
  struct Route {
    Gid source;
    Port* port;
    std::uint32_t mtu;
  };

  // Answers will come there.
  Port* listen_on(const std::shared_ptr<Port>& port) {
    if (std::ranges::find(listening_, port) == listening_.end()) listening_.push_back(port);
    offer_for_polling(owner_, *port);
    return port.get();
  }

  const Route& route_for(const Path& path) {
    const std::pair key(path.source, path.target);
    if (const auto found = routes_.find(key); found != routes_.end()) return found->second;
    if (routes_.size() == kMostRoutes) routes_.clear();
    const Gid source = source_for(path);
    const SocketAddress target = to_address(path.target);
    const ibv_mtu mtu =
        target.is_multicast() ? interface_mtu(to_address(source)) : route_mtu(target);
    return routes_[key] = Route{source, listen_on(ports_.open(source)), bytes_in(mtu)};
  }

  Drop receive(const Arrival& arrival) {
    const auto& [envelope, packet, bytes] = arrival;
    if (packet.service != Service::kUd) return "its opcode does not suit a UD queue pair";
    if (owner_.gate_packet(PacketKind::kArrival, packet.payload_size).is_lost)
      return "a fault says so";
    return owner_.receive_datagram(
        {.path = {envelope.source, envelope.destination, 0, envelope.traffic_class,
                  envelope.hop_limit},
         .source = packet.source,
         .qkey = packet.qkey,
         .immediate =
             packet.extra == Extra::kImmediate ? std::optional(packet.immediate) : std::nullopt,
         .is_solicited = packet.is_solicited},
        packet.bytes());
  }

  QueuePair& owner_;
  Ports& ports_;
  std::vector<std::shared_ptr<Port>> listening_;
  std::map<std::pair<Gid, Gid>, Route> routes_;
  std::uint32_t sent_ = 0;
};

}  // namespace

std::unique_ptr<Transport> make_datagram_transport(QueuePair& owner, Ports& ports) {
  return std::make_unique<DatagramTransport>(owner, ports);
}

}  // namespace verbena::device::roce
