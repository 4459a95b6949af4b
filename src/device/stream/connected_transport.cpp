// RC, UC and XRC. The connection manager's link carries both directions. Queue pairs that were
// connected by hand each dial the other's number, and so have a link for each.

#include <deque>

#include "device/stream/requester.hpp"
#include "device/stream/responder.hpp"
#include "device/stream/xrc_relay.hpp"

namespace verbena::device {
namespace {

constexpr std::size_t kMaxEarlyLinks = 8;

bool is_response(wire::Kind kind) {
  using enum wire::Kind;
  return kind != kRequest && kind != kRequestData && kind != kRequestEnd;
}

class ConnectedTransport final : public StreamTransport {
 public:
  ConnectedTransport(QueuePair& owner, QpnTable& numbers)
      : owner_(owner),
        responder_(owner, numbers),
        requester_(owner, responder_),
        relay_(owner, responder_) {}

  void advance() override {
    requester_.advance();
    responder_.push_held();
  }
  void on_timer() override { requester_.on_timer(); }
  [[nodiscard]] bool is_sending() const override { return requester_.is_sending(); }

  void prepare_for(const ibv_qp_attr& next) override {
    if (managed_ && managed_->peer.number == next.dest_qp_num) return;
    const ibv_qp_type type = owner_.setup().type;
    if (next.qp_state == IBV_QPS_RTR && type != IBV_QPT_XRC_SEND) {
      incoming_link_ = DescriptorReservation(1);
    }
    if (next.qp_state == IBV_QPS_RTS && owner_.state() == IBV_QPS_RTR && type != IBV_QPT_XRC_RECV) {
      requester_.reserve_link(DescriptorReservation(1));
    }
  }

  void on_modified() override {
    if (!owner_.can_receive()) return;
    if (managed_ && !is_our_peer(managed_->peer)) release_links();
    for (const auto& incoming : std::exchange(early_links_, {})) {
      if (!admit(incoming)) incoming->release();
    }
    expose();
  }

  void halt() override {
    expose();
    end_reservations();
    requester_.halt();
    if (relay_.release_links()) responder_.refuse_request(wire::NakCode::kGone);
    is_relaying_ = false;
    responder_.halt();
  }

  void reset() override {
    release_links();
    responder_.reset();
    requester_.set_cut(false);
  }

  void cut() override {
    requester_.set_cut(true);
    for (const auto& qp_link : {requester_.qp_link(), responder_.qp_link()}) {
      if (qp_link) qp_link->link->close(ECONNRESET);
    }
    expose();
  }

  void set_paused(bool is_paused) override {
    is_paused_ = is_paused;
    expose();
  }

  // One that comes before we know our peer gets no answer yet, as if its packets were dropped.
  bool accept_link(const std::shared_ptr<Link>& link, const Peer& peer) override {
    const auto incoming =
        managed_ || requester_.is_cut() ? nullptr : QpLink::on(owner_, link, peer);
    if (!incoming) return false;
    if (owner_.can_receive()) return admit(incoming);
    if (!has_descriptor_for(owner_, peer.number)) return false;
    if (early_links_.size() == kMaxEarlyLinks) {
      early_links_.front()->release();
      early_links_.pop_front();
    }
    early_links_.push_back(incoming);
    return true;
  }

  bool attach(const std::shared_ptr<Link>& link, const Peer& peer) override {
    if (owner_.can_receive() && !is_our_peer(peer)) return false;
    // libfabric names one XRC queue pair in many connections. It stays on the link of the first.
    if (owner_.can_receive() && managed_ && !managed_->link->is_closed() &&
        managed_ == requester_.qp_link()) {
      return false;
    }
    const auto qp_link = QpLink::on(owner_, link, peer);
    if (!qp_link) return false;
    requester_.on_link_lost();
    release_links();
    end_reservations();
    managed_ = qp_link;
    qp_link->is_managed = true;
    requester_.set_qp_link(qp_link);
    responder_.set_qp_link(qp_link);
    expose();
    return true;
  }

  bool adopt(const Link& link) override {
    if (!managed_ || managed_->link.get() != &link || link.is_closed()) return false;
    managed_->is_managed = false;
    return true;
  }

  bool on_frame(QpLink& qp_link, wire::Kind kind, Bytes body) override {
    if (relay_.owns(*qp_link.link)) return relay_.forward_response(*qp_link.link, kind, body);
    if (is_response(kind)) {
      if (&qp_link == responder_.qp_link().get()) {
        requester_.on_sign_of_life();
        if (kind == wire::Kind::kAckAcross) {
          qp_link.offer_for_polling();
          return requester_.on_ack_across(body);
        }
      }
      if (&qp_link != requester_.qp_link().get()) return true;
      const bool is_sound = requester_.on_response(kind, body);
      if (kind == wire::Kind::kWelcome) expose();
      return is_sound;
    }
    if (&qp_link != responder_.qp_link().get()) return turn_away(qp_link, kind);
    if (kind == wire::Kind::kRequest) return on_request(qp_link, body);
    if (is_relaying_) relay_.forward_payload(kind, body);
    return is_relaying_ || responder_.on_request_end(body);
  }

  bool on_data(QpLink& qp_link, wire::Kind kind, Input& input) override {
    if (relay_.owns(*qp_link.link)) {
      return relay_.forward_response(*qp_link.link, kind, input.take_buffered_data());
    }
    if (&qp_link != (is_response(kind) ? requester_.qp_link() : responder_.qp_link()).get()) {
      input.take_buffered_data();
      return true;
    }
    if (is_response(kind)) return requester_.on_read_data(input);
    requester_.on_peer_data();
    if (is_relaying_) relay_.forward_payload(kind, input.take_buffered_data());
    return is_relaying_ || responder_.on_request_data(input);
  }

  void on_idle() override {
    relay_.on_idle();
    // On a full link, whoever is first takes all the room, so requests and responses take turns.
    requester_is_first_ = responder_.has_responses_waiting() && !requester_is_first_;
    if (requester_is_first_) requester_.advance();
    responder_.settle();
    requester_.advance();
  }

  void on_closed(const Link& link) override {
    const auto is_on_it = [&link](const auto& qp_link) {
      return qp_link && qp_link->link.get() == &link;
    };
    std::erase_if(early_links_, is_on_it);
    if (relay_.on_closed(link)) {
      responder_.refuse_request(wire::NakCode::kInvalidRequest);
      responder_.settle();
    }
    // The peer may be reset and connected again, and then the same links are needed.
    const bool may_reconnect = !managed_ && owner_.can_receive() && !owner_.setup().is_proxy;
    if (is_on_it(responder_.qp_link())) {
      if (may_reconnect) incoming_link_ = DescriptorReservation::replacing_one();
      responder_.qp_link()->release();
      responder_.set_qp_link(nullptr);
      relay_.release_links();
      if (owner_.setup().is_proxy) owner_.enter_error();
    }
    if (is_on_it(requester_.qp_link())) {
      if (may_reconnect) requester_.reserve_link(DescriptorReservation::replacing_one());
      requester_.qp_link()->release();
      requester_.on_link_lost();
    }
  }

 private:
  [[nodiscard]] bool is_our_peer(const Peer& peer) const {
    return peer.number == owner_.attributes().dest_qp_num;
  }

  void release_links() {
    for (const auto& qp_link : {requester_.qp_link(), responder_.qp_link()}) {
      if (qp_link) qp_link->release();
    }
    for (const auto& incoming : std::exchange(early_links_, {})) incoming->release();
    requester_.set_qp_link(nullptr);
    responder_.set_qp_link(nullptr);
    managed_.reset();
  }

  void end_reservations() {
    incoming_link_.reset();
    requester_.reserve_link({});
  }

  bool admit(const std::shared_ptr<QpLink>& incoming) {
    if (!is_our_peer(incoming->peer)) return false;
    incoming_link_.reset();
    if (responder_.qp_link()) responder_.qp_link()->release();
    responder_.set_qp_link(incoming);
    expose();
    incoming->link->send(wire::Kind::kWelcome, wire::bytes_of(responder_.ack_total()));
    return true;
  }

  // A peer may reach what its requests could, and fetch the payloads of ours.
  void expose() {
    const ibv_qp_type type = owner_.setup().type;
    for (const auto& qp_link : {requester_.qp_link(), responder_.qp_link()}) {
      if (qp_link && owner_.is_gated()) qp_link->link->pause_input(is_paused_);
      if (!qp_link || !qp_link->direct || type == IBV_QPT_XRC_SEND || type == IBV_QPT_XRC_RECV)
        continue;
      Access access{.domain = owner_.setup().domain, .queue_pair = owner_.number()};
      if (qp_link == responder_.qp_link()) access.rights |= responder_.rights();
      if (qp_link == requester_.qp_link() && owner_.can_receive()) access.rights |= kLocalRead;
      qp_link->direct->expose(is_paused_ || qp_link->link->is_closed() ? Access() : access);
    }
  }

  // The manager's link can outlive its queue pair.
  [[nodiscard]] bool turn_away(const QpLink& qp_link, wire::Kind kind) const {
    if (!qp_link.is_managed || qp_link.link->is_backed_up()) return false;
    if (kind != wire::Kind::kRequest) return true;
    if (owner_.setup().type == IBV_QPT_UC) return false;
    qp_link.link->send(wire::Kind::kNak, wire::bytes_of(wire::Nak{wire::NakCode::kGone}));
    return true;
  }

  bool on_request(const QpLink& qp_link, Bytes body) {
    Bytes rest = body;
    const auto request = wire::take<wire::Request>(rest);
    if (!request) return false;
    const Responder::Verdict verdict = responder_.on_request(*request, rest);
    is_relaying_ = verdict == Responder::Verdict::kForAnotherProcess;
    if (is_relaying_ && !relay_.forward_request(qp_link.link, *request, body)) {
      is_relaying_ = false;
      responder_.refuse_request(wire::NakCode::kInvalidRequest);
    }
    return verdict != Responder::Verdict::kMalformed;
  }

  QueuePair& owner_;
  Responder responder_;
  Requester requester_;
  XrcRelay relay_;
  bool is_relaying_ = false;  // The current request.
  bool is_paused_ = false;
  bool requester_is_first_ = false;
  std::shared_ptr<QpLink> managed_;
  std::deque<std::shared_ptr<QpLink>> early_links_;
  DescriptorReservation incoming_link_;  // Until the peer has dialled.
};

}  // namespace

std::unique_ptr<Transport> make_connected_transport(QueuePair& owner, QpnTable& numbers) {
  return std::make_unique<ConnectedTransport>(owner, numbers);
}

}  // namespace verbena::device
