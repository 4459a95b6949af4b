#include "device/stream/transport.hpp"

#include "base/system_error.hpp"

namespace verbena::device {
namespace {

// So many messages in a row show that the peer no longer counts on an unattended target.
constexpr int kPassiveCredit = 16;
// Some milliseconds' worth, well within the shortest retry time.
constexpr std::uint64_t kLongestSilentCopy = 16 << 20;

}  // namespace

bool has_descriptor_for(const QueuePair& owner, std::uint32_t peer) {
  const int error = reserve_shortage();
  if (error != 0) {
    explain(owner.name(), " refuses a link from queue pair ", Hex{peer}, ": ", error_text(error));
  }
  return error == 0;
}

wire::Hello hello_to(const Peer& peer, const QueuePair& from) {
  return {.target = peer.number,
          .source = from.number(),
          .source_gid = peer.own_gid,
          .target_gid = peer.gid,
          .queue_pair_type = static_cast<std::uint8_t>(from.setup().type)};
}

std::shared_ptr<QpLink> QpLink::on(QueuePair& owner, std::shared_ptr<Link> link, const Peer& peer) {
  auto qp_link = std::make_shared<QpLink>(owner.shared(), std::move(link), peer);
  return qp_link->link->set_handler(Link::Role::kTraffic, qp_link) ? qp_link : nullptr;
}

std::shared_ptr<QpLink> QpLink::start(QueuePair& owner, const std::shared_ptr<Link>& link,
                                      const Peer& peer) {
  auto qp_link = on(owner, link, peer);
  try {
    link->start();
  } catch (...) {
    link->drop();
    throw;
  }
  return qp_link;
}

QpLink::QpLink(std::shared_ptr<QueuePair> owner, std::shared_ptr<Link> its_link,
               const Peer& its_peer)
    : link(std::move(its_link)),
      peer(its_peer),
      direct(link->direct_access()),
      owner_(std::move(owner)) {}

void QpLink::release() {
  if (direct) direct->expose({});
  direct.reset();
  if (is_managed) {
    link->pause_input(false);
  } else {
    link->drop();
  }
}

void QpLink::offer_for_polling() const {
  for (const auto* queue : {&owner_->setup().send_cq, &owner_->setup().receive_cq}) {
    if (*queue) (*queue)->note_source(link, link->is_local());
  }
}

void QpLink::note_request(bool is_one_sided) {
  const int credit = passive_credit_.load(std::memory_order_relaxed);
  passive_credit_.store(is_one_sided ? kPassiveCredit : std::max(credit - 1, 0),
                        std::memory_order_relaxed);
}

void QpLink::note_direct_copy(std::uint64_t bytes) {
  copied_in_silence_ += bytes;
  if (copied_in_silence_ < kLongestSilentCopy) return;
  copied_in_silence_ = 0;
  if (!link->is_backed_up()) link->send(wire::Kind::kAck, wire::bytes_of(wire::Ack{}));
}

bool QpLink::needs_wake_ups() const {
  const QueuePair::Setup& setup = owner_->setup();
  if ((is_passive() && !is_in_dialogue_) || !setup.send_cq) return true;
  const auto either_queue = [&setup](auto is_so) {
    return (*setup.send_cq.*is_so)() || (setup.receive_cq && (*setup.receive_cq.*is_so)());
  };
  return either_queue(&CompletionQueue::is_armed) && !either_queue(&CompletionQueue::is_watched);
}

bool QpLink::on_frame(Link& /*from*/, wire::Kind kind, Bytes body) {
  return with_stream(*owner_, [&](StreamTransport& to) { return to.on_frame(*this, kind, body); });
}

bool QpLink::on_data(wire::Kind kind, Input& input) {
  return with_stream(*owner_, [&](StreamTransport& to) { return to.on_data(*this, kind, input); });
}

void QpLink::on_idle() {
  with_stream(*owner_, [](StreamTransport& to) { to.on_idle(); });
}

void QpLink::on_closed(Link& closed, int /*error*/) {
  with_stream(*owner_, [&closed](StreamTransport& to) { to.on_closed(closed); });
}

}  // namespace verbena::device
