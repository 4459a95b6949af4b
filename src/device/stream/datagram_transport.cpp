// UD. Datagrams travel on a link to each peer, made on first use by either end and used by both.
// A peer can thus answer a sender that it could not have dialled.

#include <map>

#include "device/stream/multicast.hpp"
#include "device/stream/qpn_table.hpp"
#include "device/stream/transport.hpp"

namespace verbena::device {
namespace {

// A datagram waits this long for its link. Then it is lost, and so are later ones while that lasts.
constexpr auto kLongestWait = std::chrono::seconds(1);
constexpr auto kDialTime = std::chrono::seconds(10);
constexpr std::size_t kMaxLinks = 4096;
constexpr std::uint32_t kOwnQkey = 1U << 31;

class DatagramTransport final : public StreamTransport {
 public:
  explicit DatagramTransport(QueuePair& owner) : owner_(owner) {}

  std::optional<ibv_wc_status> send_datagram(const SendRequest& request) override {
    const std::optional<ibv_wc_status> status = send(request);
    if (status) waiting_since_.reset();
    return status;
  }

  void advance() override {
    if (unflushed_) std::exchange(unflushed_, nullptr)->flush();
  }

  void on_timer() override {
    owner_.advance();
    advance();  // A queue pair that has stopped does not call it, but a delayed datagram may wait.
  }

  // Nobody knows yet how many peers there will be. Both ends of the first exchange may dial.
  void prepare_for(const ibv_qp_attr& next) override {
    if (next.qp_state != IBV_QPS_RTR) return;
    first_links_ = {DescriptorReservation(1), DescriptorReservation(1)};
  }

  void halt() override {
    first_links_ = {};
    waiting_since_.reset();
  }

  void reset() override {
    routes_.clear();
    for (const auto& [link, qp_link] : std::exchange(qp_links_, {})) qp_link->release();
    multicast_ = {};
  }

  bool accept_link(const std::shared_ptr<Link>& link, const Peer& peer) override {
    if (qp_links_.size() >= kMaxLinks) return false;
    if (!take_reservation() && !has_descriptor_for(owner_, peer.number)) return false;
    if (!add_route(QpLink::on(owner_, link, peer))) return false;
    link->send(wire::Kind::kWelcome);
    return true;
  }

  bool attach(const std::shared_ptr<Link>& link, const Peer& peer) override {
    first_links_ = {};
    const auto known = routes_.find(Key(peer.gid, peer.number));
    if (known != routes_.end() && !known->second.qp_link->is_welcome) routes_.erase(known);
    return qp_links_.size() < kMaxLinks && add_route(QpLink::on(owner_, link, peer)) != nullptr;
  }

  bool on_frame(QpLink& qp_link, wire::Kind kind, Bytes body) override {
    if (kind == wire::Kind::kWelcome) {
      qp_link.link->close_at(kNever);
      return qp_link.is_welcome = true;
    }
    const auto header = wire::take<wire::Datagram>(body);
    if (kind != wire::Kind::kDatagram || !header) return false;
    owner_.receive_datagram(from_wire(*header), body);
    qp_link.offer_for_polling();
    return true;
  }

  void on_idle() override { owner_.advance(); }

  void on_closed(const Link& link) override {
    const auto closed = qp_links_.extract(&link);
    if (!closed) return;
    const auto& qp_link = closed.mapped();
    const auto route = routes_.find(Key(qp_link->peer.gid, qp_link->peer.number));
    if (route != routes_.end() && route->second.qp_link == qp_link) {
      route->second.is_stalled = true;
      owner_.advance();
      routes_.erase(Key(qp_link->peer.gid, qp_link->peer.number));
    }
    qp_link->release();
  }

 private:
  using Key = std::pair<Gid, std::uint32_t>;
  struct Route {
    std::shared_ptr<QpLink> qp_link;
    bool is_stalled = false;
  };

  // Empty once they are used up.
  DescriptorReservation take_reservation() {
    return std::move(first_links_[0] ? first_links_[0] : first_links_[1]);
  }

  Route* add_route(const std::shared_ptr<QpLink>& qp_link) {
    if (!qp_link) return nullptr;
    qp_links_.emplace(qp_link->link.get(), qp_link);
    return &routes_.try_emplace(Key(qp_link->peer.gid, qp_link->peer.number), Route{qp_link})
                .first->second;
  }

  Route* route_for(const SendRequest& request) {
    const auto known = routes_.find(Key(request.path.target, request.target));
    if (known != routes_.end()) return &known->second;
    if (qp_links_.size() >= kMaxLinks) return nullptr;
    const Peer peer{request.target, request.path.target, request.path.source};
    DescriptorReservation descriptor = take_reservation();
    if (!descriptor) descriptor = DescriptorReservation(1);
    Route* route =
        add_route(QpLink::start(owner_, QpnTable::dial_number(hello_to(peer, owner_)), peer));
    if (route == nullptr) return nullptr;
    route->qp_link->is_welcome = false;
    route->qp_link->link->close_at(Clock::now() + kDialTime);
    return route;
  }

  // Nothing, if it has to wait. One that is lost has succeeded.
  std::optional<ibv_wc_status> send(const SendRequest& request) {
    if (request.length > limits::kDatagram) return IBV_WC_LOC_LEN_ERR;
    const bool is_multicast = to_address(request.path.target).is_multicast();
    Route* route = nullptr;
    try {
      if (!is_multicast) route = route_for(request);
      if (route != nullptr && must_wait_for(*route)) return std::nullopt;
      KeyRefs refs;
      if (!request.add_to(refs, owner_.setup().domain)) return IBV_WC_LOC_PROT_ERR;
      if (is_multicast && request.target == kMulticastQueuePair) {
        multicast_.send(header_of(request, request.path.source), refs.pieces());
      } else if (route != nullptr && !route->is_stalled) {
        queue_on(*route->qp_link, request, refs.pieces());
      }
    } catch (const VerbsError& failure) {
      owner_.note_cause(describe(failure));
      return IBV_WC_GENERAL_ERR;
    }
    return IBV_WC_SUCCESS;
  }

  bool must_wait_for(Route& route) {
    Link& link = *route.qp_link->link;
    const bool is_connecting = !route.qp_link->is_welcome && link.has_output();
    if (!is_connecting && link.has_room()) {
      route.is_stalled = false;
      return false;
    }
    if (!waiting_since_) waiting_since_ = Clock::now();
    route.is_stalled = route.is_stalled || Clock::now() >= *waiting_since_ + kLongestWait;
    if (!route.is_stalled) owner_.wake_at(*waiting_since_ + kLongestWait);
    return !route.is_stalled;
  }

  void queue_on(const QpLink& qp_link, const SendRequest& request, Pieces payload) {
    if (unflushed_ != qp_link.link) {
      if (unflushed_) unflushed_->flush();
      unflushed_ = qp_link.link;
    }
    qp_link.link->queue(wire::Kind::kDatagram,
                        wire::bytes_of(header_of(request, qp_link.peer.own_gid)), payload);
    qp_link.offer_for_polling();
  }

  [[nodiscard]] wire::Datagram header_of(const SendRequest& request, const Gid& from) const {
    const bool takes_own_key = (request.rkey & kOwnQkey) != 0;
    return {.source = owner_.number(),
            .qkey = takes_own_key ? owner_.attributes().qkey : request.rkey,
            .immediate = request.immediate,
            .source_gid = from,
            .target_gid = request.path.target,
            .flow_label = request.path.flow_label,
            .traffic_class = request.path.traffic_class,
            .hop_limit = request.path.hop_limit,
            .flags = wire_flags(request)};
  }

  QueuePair& owner_;
  std::map<const Link*, std::shared_ptr<QpLink>> qp_links_;
  std::map<Key, Route> routes_;
  std::shared_ptr<Link> unflushed_;
  std::optional<Clock::time_point> waiting_since_;
  MulticastSender multicast_;
  std::array<DescriptorReservation, 2> first_links_;
};

}  // namespace

Datagram from_wire(const wire::Datagram& header) {
  const bool has_immediate = (header.flags & wire::Request::kImmediate) != 0;
  return {.path = {header.source_gid, header.target_gid, header.flow_label.value(),
                   header.traffic_class, header.hop_limit},
          .source = header.source.value(),
          .qkey = header.qkey.value(),
          .immediate = has_immediate ? std::optional(header.immediate.value()) : std::nullopt,
          .is_solicited = (header.flags & wire::Request::kSolicited) != 0};
}

std::unique_ptr<Transport> make_datagram_transport(QueuePair& owner) {
  return std::make_unique<DatagramTransport>(owner);
}

}  // namespace verbena::device
