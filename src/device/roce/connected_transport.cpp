// RC, UC and XRC: joins a queue pair's requester and responder to its port and to the clock.

#include "device/roce/request_source.hpp"
#include "device/roce/request_target.hpp"
#include "device/verbs/qp_attributes.hpp"

namespace verbena::device::roce {
namespace {

constexpr auto kBetweenCongestionNotices = std::chrono::microseconds(500);
constexpr std::uint8_t kEcnCapable = 2;

Service service_of(ibv_qp_type type) {
  if (type == IBV_QPT_RC) return Service::kRc;
  return type == IBV_QPT_UC ? Service::kUc : Service::kXrc;
}

class ConnectedTransport final : public RoceTransport {
 public:
  ConnectedTransport(QueuePair& owner, Ports& ports, NumberTable& numbers)
      : owner_(owner), ports_(ports), numbers_(numbers), service_(service_of(owner.setup().type)) {}

  void advance() override { settle(); }
  void on_timer() override { settle(); }
  [[nodiscard]] bool is_sending() const override {
    return connection_ && connection_->requester && connection_->requester->is_sending();
  }

  void prepare_for(const ibv_qp_attr& next) override {
    if (next.qp_state != IBV_QPS_RTR && next.qp_state != IBV_QPS_SQD) return;
    const Path path = Path::from(next.ah_attr);
    const SocketAddress target = to_address(path.target);
    require(!target.is_multicast(), EINVAL,
            "a connected queue pair cannot have a group as its peer");
    if (const ibv_mtu most = route_mtu(target); next.path_mtu > most) {
      refuse(EINVAL,
             concat("a path MTU of ", bytes_in(next.path_mtu), " is too large for the route to ",
                    target.ip_text(), ", which takes ", bytes_in(most)));
    }
    if (acquaintance_ && acquaintance_->peer_number != next.dest_qp_num) acquaintance_.reset();
    const Gid source = acquaintance_ ? acquaintance_->own_address : source_for(path);
    std::shared_ptr<Port> port = ports_.open(source);
    flow_ = {source, path.target, path.traffic_class, path.hop_limit, is_on_this_host(target)};
    use_port(std::move(port));
  }

  void on_modified() override {
    if (!owner_.can_receive()) return;
    const ibv_qp_attr& attributes = owner_.attributes();
    const std::uint32_t mtu = bytes_in(attributes.path_mtu);
    const Responder::Settings responding{service_, mtu, attributes.max_dest_rd_atomic,
                                         attributes.min_rnr_timer};
    if (!connection_) connection_ = std::make_unique<Connection>(*this, responding);
    connection_->responder.change(responding);
    if (owner_.state() == IBV_QPS_RTR || owner_.setup().type == IBV_QPT_XRC_RECV) return;

    auto timeout = retry_time(attributes.timeout, attributes.retry_cnt);
    if (timeout) *timeout /= attributes.retry_cnt + 1;
    const Requester::Settings requesting{service_,
                                         mtu,
                                         attributes.max_rd_atomic,
                                         timeout,
                                         attributes.retry_cnt,
                                         attributes.rnr_retry};
    std::optional<Requester>& requester = connection_->requester;
    if (!requester) requester.emplace(connection_->source, requesting, attributes.sq_psn);
    requester->change(requesting);
  }

  // It may come from within the state machines, which therefore last until the reset.
  void halt() override {
    if (!connection_) return;
    connection_->outbox.flush();
    if (connection_->requester) connection_->requester->forget();
    connection_->target.halt();
    set_busy(false);
  }

  void reset() override {
    connection_.reset();
    acquaintance_.reset();
    port_.reset();
    is_cut_ = false;
  }

  void set_paused(bool is_paused) override { is_paused_ = is_paused; }
  void cut() override {
    is_cut_ = true;
    owner_.wake_soon();
  }

  void introduce(const Acquaintance& acquaintance) override {
    if (owner_.can_receive() && owner_.attributes().dest_qp_num != acquaintance.peer_number) return;
    acquaintance_ = acquaintance;
    if (!connection_) return;
    flow_.source = acquaintance.own_address;
    use_port(acquaintance.port);
  }

  bool take(std::span<const Arrival> arrivals, bool is_crowded) override {
    const Time now = Clock::now();
    bool is_passive = false;
    bool has_met_congestion = false;
    for (const Arrival& arrival : arrivals) {
      const Packet& packet = arrival.packet;
      Drop drop = why_not_ours(arrival);
      if (drop == nullptr) {
        // Soft-RoCE knows no such notice. Only a peer that asks for ECN, or Verbena, gets one.
        has_met_congestion =
            has_met_congestion || (packet.has_payload() && (arrival.envelope.has_met_congestion() ||
                                                            (is_crowded && flow_.is_to_verbena)));
        is_passive = is_passive || (packet.is_request() && packet.operation != Operation::kSend);
        drop = dispatch(packet, now);
      }
      if (drop != nullptr) drop_packet(arrival, drop);
    }
    if (has_met_congestion) on_congestion_met(now);
    settle(now);
    if (port_) offer_for_polling(owner_, *port_);
    return is_passive;
  }

  void on_overflow() override {
    if (!connection_) return;
    connection_->responder.on_overflow();
    if (connection_->requester) connection_->requester->on_overflow(Clock::now());
    settle();
  }

 private:
  // What exists from RTR until the reset.
  struct Connection {
    Connection(ConnectedTransport& transport, const Responder::Settings& settings)
        : outbox(transport.port_->sender(), transport.flow_,
                 transport.owner_.attributes().dest_qp_num),
          source(transport.owner_, outbox),
          target(transport.owner_, outbox, transport.numbers_),
          responder(target, settings, transport.owner_.attributes().rq_psn) {}

    Outbox outbox;
    RequestSource source;
    RequestTarget target;
    Responder responder;
    std::optional<Requester> requester;
    Time last_notice;
  };

  void use_port(std::shared_ptr<Port> port) {
    set_busy(false);
    if (connection_) connection_->outbox.send_through(port->sender());
    port_ = std::move(port);
    offer_for_polling(owner_, *port_);
    if (acquaintance_ && acquaintance_->is_verbena) flow_.is_to_verbena = true;
    if (flow_.is_to_verbena && flow_.traffic_class % 4 == 0) flow_.traffic_class |= kEcnCapable;
  }

  Drop why_not_ours(const Arrival& arrival) {
    if (!owner_.can_receive()) return "the queue pair is not in RTR or RTS";
    if (arrival.envelope.source != flow_.destination ||
        arrival.envelope.destination != flow_.source) {
      return "the queue pair is connected between other addresses";
    }
    const Packet& packet = arrival.packet;
    const bool is_expected = packet.is_request() ? owner_.setup().type != IBV_QPT_XRC_SEND
                                                 : connection_->requester.has_value();
    if (packet.service != Service::kCongestion && (packet.service != service_ || !is_expected)) {
      return "its opcode does not suit the queue pair's type and state";
    }
    const bool is_lost = is_cut_ || is_paused_ ||
                         owner_.gate_packet(PacketKind::kArrival, packet.payload_size).is_lost;
    return is_lost ? "a fault says so" : nullptr;
  }

  Drop dispatch(const Packet& packet, Time now) {
    if (packet.is_request()) return connection_->responder.on_request(packet);
    if (packet.service != Service::kCongestion)
      return connection_->requester->on_response(packet, now);
    connection_->responder.on_congestion();
    if (connection_->requester) connection_->requester->on_congestion();
    return nullptr;
  }

  // The sender must slow down. For READ responses, that means asking for less.
  void on_congestion_met(Time now) {
    if (!owner_.can_receive() || now < connection_->last_notice + kBetweenCongestionNotices) return;
    connection_->last_notice = now;
    if (connection_->requester) connection_->requester->on_congestion();
    connection_->target.send({{Operation::kCongestionNotice}, Service::kCongestion});
  }

  void settle(Time now = Clock::now()) {
    if (!connection_ || !owner_.can_receive()) return;
    Connection& connection = *connection_;
    connection.outbox.set_silent(is_cut_ || is_paused_);
    connection.responder.advance(now);
    connection.outbox.flush();
    connection.target.publish();
    if (!owner_.can_receive()) return;

    owner_.wake_at(connection.responder.alarm());
    if (!connection.requester) return;
    Requester& requester = *connection.requester;
    if (is_cut_ && requester.is_sending()) {
      owner_.note_cause("a fault has cut the link");
      return requester.fail(IBV_WC_RETRY_EXC_ERR);
    }
    set_busy(!owner_.sends().is_empty());
    requester.advance(now, port_->largest_window(bytes_in(owner_.attributes().path_mtu)));
    connection.outbox.flush();
    set_busy(requester.is_sending());
    if (!requester.is_sending()) owner_.note_drained();
    owner_.wake_at(requester.alarm());
  }

  void set_busy(bool is_busy) {
    if (std::exchange(is_busy_, is_busy) != is_busy) port_->count_busy(is_busy ? 1 : -1);
  }

  QueuePair& owner_;
  Ports& ports_;
  NumberTable& numbers_;
  const Service service_;
  std::optional<Acquaintance> acquaintance_;
  std::shared_ptr<Port> port_;
  Flow flow_{};
  std::unique_ptr<Connection> connection_;
  bool is_busy_ = false;
  bool is_paused_ = false;
  bool is_cut_ = false;
};

}  // namespace

std::unique_ptr<Transport> make_connected_transport(QueuePair& owner, Ports& ports,
                                                    NumberTable& numbers) {
  return std::make_unique<ConnectedTransport>(owner, ports, numbers);
}

}  // namespace verbena::device::roce
