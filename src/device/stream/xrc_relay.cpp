#include "device/stream/xrc_relay.hpp"

namespace verbena::device {

void XrcRelay::pass(Link& from, Link& to, wire::Kind kind, Bytes bytes) {
  if (bytes.empty()) return;
  to.queue(kind, bytes);
  if (!to.has_room() && !to.is_closed()) from.pause_input(true);
}

bool XrcRelay::forward_request(const std::shared_ptr<Link>& from, const wire::Request& request,
                               Bytes body) {
  if (owner_.setup().is_proxy || request.has(wire::Request::kByReference)) return false;
  const Peer peer{request.shared_queue.value()};
  auto found = siblings_.find(peer.number);
  if (found == siblings_.end()) {
    wire::Hello hello = hello_to(peer, owner_);
    hello.queue_pair_type = IBV_QPT_XRC_SEND;
    hello.domain = to_wire(owner_.setup().xrc_domain);
    const auto link = QpnTable::dial_sibling(hello);
    const auto qp_link = link ? QpLink::start(owner_, link, peer) : nullptr;
    if (!qp_link) return false;
    found = siblings_.emplace(peer.number, qp_link).first;
  }
  if (sibling_ != found->second->link || request.has(wire::Request::kRestart)) {
    if (sibling_) sibling_->flush();
    if (sibling_) sibling_->pause_input(false);
    unanswered_ = 0;
  }
  requester_ = from;
  sibling_ = found->second->link;
  ++unanswered_;
  forward_payload(wire::Kind::kRequest, body);
  return true;
}

void XrcRelay::forward_payload(wire::Kind kind, Bytes bytes) {
  if (sibling_) pass(*requester_, *sibling_, kind, bytes);
}

bool XrcRelay::owns(const Link& link) const {
  return std::ranges::any_of(
      siblings_, [&link](const auto& entry) { return entry.second->link.get() == &link; });
}

bool XrcRelay::forward_response(const Link& from, wire::Kind kind, Bytes bytes) {
  if (&from != sibling_.get() || kind == wire::Kind::kWelcome) return true;
  Bytes rest = bytes;
  if (kind == wire::Kind::kAck) {
    const auto ack = wire::take<wire::Ack>(rest);
    if (!ack) return false;
    unanswered_ -= std::min(unanswered_, ack->requests.value());
  } else if (kind == wire::Kind::kNak) {
    auto nak = wire::take<wire::Nak>(rest);
    if (!nak) return false;
    nak->rnr_timer = responder_.rnr_timer();
    unanswered_ = 0;
    requester_->send(kind, wire::bytes_of(*nak));
    if (nak->code >= wire::NakCode::kInvalidRequest)
      owner_.fail_request(nak->code == wire::NakCode::kAccess);
    return true;
  } else if (kind != wire::Kind::kReadData && kind != wire::Kind::kAtomicResult) {
    return false;
  }
  pass(*sibling_, *requester_, kind, bytes);
  return true;
}

void XrcRelay::on_idle() {
  if (!sibling_) return;
  requester_->flush();
  sibling_->flush();
  if (sibling_->has_room()) requester_->pause_input(false);
  if (requester_->has_room()) sibling_->pause_input(false);
}

bool XrcRelay::on_closed(const Link& link) {
  const bool was_in_use = sibling_.get() == &link;
  if (was_in_use) {
    requester_->pause_input(false);
    sibling_.reset();
  }
  std::erase_if(siblings_,
                [&link](const auto& entry) { return entry.second->link.get() == &link; });
  return was_in_use && std::exchange(unanswered_, 0) != 0;
}

bool XrcRelay::release_links() {
  if (requester_) std::exchange(requester_, nullptr)->pause_input(false);
  sibling_.reset();
  for (const auto& [number, qp_link] : std::exchange(siblings_, {})) qp_link->release();
  return std::exchange(unanswered_, 0) != 0;
}

}  // namespace verbena::device
