// The connection manager on links. Each exchange has a link of its own, which
// the two queue pairs then use too. The manager's lock guards both classes.

#include "device/stream/bound_port.hpp"
#include "device/stream/provider.hpp"

namespace verbena::device {
namespace {

wire::ConnParams to_wire(const cm::ConnParams& from) {
  return {from.queue_pair,       from.qkey,         from.queue_pair_type, from.responder_resources,
          from.initiator_depth,  from.flow_control, from.retry_count,     from.rnr_retry_count,
          from.has_shared_queue, from.gid};
}

cm::ConnParams from_wire(const wire::ConnParams& from) {
  return {
      from.queue_pair.value(), from.qkey.value(), from.queue_pair_type, from.responder_resources,
      from.initiator_depth,    from.flow_control, from.retry_count,     from.rnr_retry_count,
      from.has_shared_queue,   from.gid};
}

class LinkExchange final : public cm::Exchange,
                           public LinkHandler,
                           public std::enable_shared_from_this<LinkExchange> {
 public:
  explicit LinkExchange(std::shared_ptr<Link> link) : link_(std::move(link)) {}

  void open(cm::ExchangeHandler& handler) override {
    handler_ = &handler;
    link_->set_handler(Link::Role::kControl, shared_from_this());
  }

  [[nodiscard]] cm::Medium medium() const override {
    return link_->is_local() ? cm::Medium::kSharedMemory : cm::Medium::kTcp;
  }
  void set_deadline(Clock::time_point deadline) override { link_->close_at(deadline); }
  void keep_alive(Clock::duration patience) override { link_->keep_alive(patience); }

  // Requests come only after kReady, but a datagram may follow the answer at once.
  void accept(const cm::ConnParams& own, Bytes data, const cm::Ends& ends) override {
    const bool is_datagram = ends.queue_pair && ends.queue_pair->setup().type == IBV_QPT_UD;
    if (is_datagram) attach(ends);
    link_->queue(wire::Kind::kAccept, wire::bytes_of(to_wire(own)),
                 std::array{iovec{const_cast<std::byte*>(data.data()), data.size()}});
    if (!is_datagram) attach(ends);
    has_accepted_ = true;
    link_->flush();
  }

  void attach(const cm::Ends& ends) override {
    if (ends.peer_number == 0) return;
    const auto takes_link = [&](StreamTransport& to) {
      return !ends.queue_pair->has_ended() &&
             to.attach(link_, {ends.peer_number, ends.peer_gid, ends.own_gid});
    };
    if (ends.queue_pair && with_stream(*ends.queue_pair, takes_link)) attached_ = ends.queue_pair;
  }

  void reject(std::uint16_t reason, Bytes data) override {
    link_->send(wire::Kind::kReject, wire::bytes_of(wire::Reject{reason}), data);
  }
  void confirm() override { link_->send(wire::Kind::kReady); }
  void disconnect() override {
    is_disconnecting_ = true;
    keeps_link_ = attached_ && with_stream(*attached_, [this](StreamTransport&) {
                    return attached_->can_receive();
                  });
    link_->send(wire::Kind::kDisconnect, wire::bytes_of(wire::Disconnect{keeps_link_}));
  }

  // The link reaches where the listener was bound, which the queue pair's own number may not.
  void finish_lookup() override {
    leave_link();
    if (!std::exchange(attached_, nullptr)) link_->drop();
  }

  void close(bool was_announced) override {
    leave_link();
    if (const auto queue_pair = std::exchange(attached_, nullptr)) {
      const auto adopts = [this](StreamTransport& to) { return to.adopt(*link_); };
      if (keeps_link_ && with_stream(*queue_pair, adopts)) return;
      with_stream(*queue_pair, [&](StreamTransport& to) {
        to.on_closed(*link_);
        if (!was_announced && queue_pair->can_receive()) queue_pair->enter_error();
      });
    }
    link_->drop();
  }

  bool on_frame(Link& /*link*/, wire::Kind kind, Bytes body) override {
    const auto lock = cm::lock_manager();
    return handler_ == nullptr || dispatch(kind, body) || is_disconnecting_;
  }

  void on_closed(Link& /*link*/, int error) override {
    const auto lock = cm::lock_manager();
    if (error == ECONNREFUSED || error == EPIPE) error = ECONNRESET;
    if (handler_ == nullptr) return;
    if (error != EPROTONOSUPPORT || !handler_->on_reject(cm::kRejectWrongVersion, {}))
      handler_->on_ended(error);
  }

 private:
  void leave_link() {
    handler_ = nullptr;
    link_->close_at(kNever);
    link_->set_handler(Link::Role::kControl, nullptr);
    link_->flush();
  }

  bool dispatch(wire::Kind kind, Bytes body) {
    if (kind == wire::Kind::kAccept) {
      const auto peer = wire::take<wire::ConnParams>(body);
      return peer && handler_->on_accept(from_wire(*peer), body);
    }
    if (kind == wire::Kind::kReject) {
      const std::uint16_t reason =
          wire::take<wire::Reject>(body).value_or(wire::Reject()).reason.value();
      return reason != 0 && handler_->on_reject(reason, body);
    }
    if (kind == wire::Kind::kReady && handler_->on_confirm()) {
      if (has_accepted_) confirm();  // Links keep no order among themselves, so the peer waits.
      return true;
    }
    if (kind != wire::Kind::kDisconnect || !handler_->on_disconnect()) return false;
    const bool peer_keeps_link =
        wire::take<wire::Disconnect>(body).value_or(wire::Disconnect()).keeps_queue_pair != 0;
    if (peer_keeps_link && !is_disconnecting_) disconnect();
    keeps_link_ = keeps_link_ && peer_keeps_link;
    if (keeps_link_) {
      handler_->on_ended(0);
    } else {
      link_->close();
    }
    return true;
  }

  const std::shared_ptr<Link> link_;
  cm::ExchangeHandler* handler_ = nullptr;  // Null once the exchange is over.
  std::shared_ptr<QueuePair> attached_;
  bool has_accepted_ = false;
  bool keeps_link_ = false;        // For queue pairs that outlive the connection.
  bool is_disconnecting_ = false;  // What the peer sent before it knew is then no error.
};

bool take_request(const cm::Endpoint::RequestHandler& handler, const std::shared_ptr<Link>& link,
                  wire::Kind kind, Bytes body) {
  const auto frame = wire::take<wire::Connect>(body);
  if (kind != wire::Kind::kConnect || !frame) return false;
  const auto lock = cm::lock_manager();
  const SocketAddress peer = link->tcp_peer().value_or(to_address(frame->params.gid));
  return handler({.port_space = frame->port_space.value(),
                  .source = peer.with_port(frame->source_port.value()),
                  .destination = to_address(frame->destination),
                  .params = from_wire(frame->params),
                  .private_data = body,
                  .shortage = reserve_shortage()},
                 std::make_shared<LinkExchange>(link));
}

class StreamEndpoint final : public cm::Endpoint {
 public:
  StreamEndpoint(const SocketAddress& address, bool ipv6_only) : port_(address, ipv6_only) {}

  [[nodiscard]] const SocketAddress& address() const override { return port_.address(); }

  void listen(const RequestHandler& handler) override {
    port_.listen(std::bind_front(take_request, handler));
  }

  void stop_listening() override { port_.stop_listening(); }

  std::shared_ptr<cm::Exchange> connect(const cm::Request& request, bool is_shared,
                                        cm::ExchangeHandler& handler) override {
    const PendingSetup setup;
    const auto link = dial(tcp_address_of(request.destination), port_.socket_to_dial(is_shared));
    const wire::Connect frame{.port_space = request.port_space,
                              .source_port = request.source.port(),
                              .destination = to_gid(request.destination),
                              .params = to_wire(request.params)};
    auto exchange = std::make_shared<LinkExchange>(link);
    exchange->open(handler);
    try {
      link->open(wire::Kind::kConnect, wire::bytes_of(frame), request.private_data);
      link->start();
    } catch (...) {
      exchange->close(true);
      throw;
    }
    return exchange;
  }

 private:
  BoundPort port_;
};

}  // namespace

std::unique_ptr<cm::Endpoint> StreamProvider::bind(const SocketAddress& address, bool ipv6_only) {
  return std::make_unique<StreamEndpoint>(address, ipv6_only);
}

}  // namespace verbena::device
