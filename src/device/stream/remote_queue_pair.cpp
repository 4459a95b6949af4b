#include "device/stream/remote_queue_pair.hpp"

#include <condition_variable>

#include "device/stream/qpn_table.hpp"

namespace verbena::device {
namespace {

constexpr auto kAnswerTime = std::chrono::seconds(5);

// The body of kQueuePairCall. It never leaves the host, so the attributes travel as they are.
struct Call {
  enum class Type : std::uint8_t { kModify = 1, kQuery, kLeave, kAnswer, kEvent };

  Type type;
  Be32 value;  // The mask, the error or the event.
  std::array<std::byte, sizeof(ibv_qp_attr)> attributes;
};

void send_call(Link& link, Call::Type type, int value, const ibv_qp_attr& attributes = {}) {
  Call call{type, static_cast<std::uint32_t>(value)};
  std::memcpy(call.attributes.data(), &attributes, sizeof attributes);
  link.send(wire::Kind::kQueuePairCall, wire::bytes_of(call));
}

class RemoteUser final : public LinkHandler, public QueuePairUser {
 public:
  RemoteUser(std::shared_ptr<QueuePair> queue_pair, std::shared_ptr<Link> link)
      : queue_pair_(std::move(queue_pair)), link_(std::move(link)) {}

  bool on_frame(Link& link, wire::Kind kind, Bytes body) override {
    const auto call = wire::take<Call>(body);
    if (kind != wire::Kind::kQueuePairCall || !call || link.is_backed_up()) return false;
    int error = 0;
    try {
      if (call->type == Call::Type::kLeave) queue_pair_->leave(*this);
      if (call->type == Call::Type::kModify) {
        queue_pair_->modify(std::bit_cast<ibv_qp_attr>(call->attributes),
                            static_cast<int>(call->value.value()));
      }
    } catch (const VerbsError& failure) {
      error = failure.error;
    }
    send_call(link, Call::Type::kAnswer, error, queue_pair_->query());
    return true;
  }

  void on_closed(Link& /*link*/, int /*error*/) override { queue_pair_->leave(*this); }
  void on_event(ibv_event_type event) override { send_call(*link_, Call::Type::kEvent, event); }
  void on_shut_down() override { std::shared_ptr(link_)->drop(); }

 private:
  std::shared_ptr<QueuePair> queue_pair_;
  std::shared_ptr<Link> link_;
};

class RemoteQueuePair final : public LinkHandler, public QueuePairControl {
 public:
  RemoteQueuePair(std::shared_ptr<Link> link, QueuePairUser& user)
      : link_(std::move(link)), user_(&user) {}

  void modify(const ibv_qp_attr& wish, int mask) override {
    const auto answer = ask(Call::Type::kModify, mask, wish);
    require(answer.has_value(), EIO, "the queue pair's process has gone, or does not answer");
    const auto error = static_cast<int>(answer->value.value());
    require(error == 0, error, "the queue pair's process refused the change");
  }

  ibv_qp_attr query() override {
    const auto answer = ask(Call::Type::kQuery);
    if (!answer) return {.qp_state = IBV_QPS_ERR, .cur_qp_state = IBV_QPS_ERR};
    return std::bit_cast<ibv_qp_attr>(answer->attributes);
  }

  void leave(const QueuePairUser& /*user*/) override {
    {
      const std::scoped_lock lock(mutex_);
      user_ = nullptr;
    }
    ask(Call::Type::kLeave);
    link_->drop();
  }

  std::optional<Call> ask(Call::Type type, int value = 0, const ibv_qp_attr& attributes = {}) {
    if (link_->is_inherited()) return std::nullopt;
    const std::scoped_lock turn(call_mutex_);
    std::unique_lock lock(mutex_);
    send_call(*link_, type, value, attributes);
    if (!changed_.wait_for(lock, kAnswerTime, [this] { return answer_ || has_closed_; })) {
      link_->close(ETIMEDOUT);
    }
    return std::exchange(answer_, std::nullopt);
  }

  bool on_frame(Link& /*link*/, wire::Kind kind, Bytes body) override {
    const auto call = wire::take<Call>(body);
    if (kind != wire::Kind::kQueuePairCall || !call) return false;
    const std::scoped_lock lock(mutex_);
    if (call->type == Call::Type::kAnswer) {
      answer_ = call;
      changed_.notify_all();
    } else if (const auto event = static_cast<ibv_event_type>(call->value.value() % 32);
               user_ != nullptr && is_about_queue_pair(event)) {
      user_->on_event(event);
    }
    return true;
  }

  void on_closed(Link& /*link*/, int /*error*/) override {
    const std::scoped_lock lock(mutex_);
    has_closed_ = true;
    changed_.notify_all();
    if (user_ != nullptr) user_->on_event(IBV_EVENT_QP_FATAL);
  }

 private:
  const std::shared_ptr<Link> link_;
  std::mutex call_mutex_;  // One call at a time.
  std::mutex mutex_;       // Guards the rest.
  std::condition_variable changed_;
  QueuePairUser* user_;
  std::optional<Call> answer_;
  bool has_closed_ = false;
};

}  // namespace

std::shared_ptr<QueuePairControl> open_remote_queue_pair(std::uint32_t number,
                                                         const XrcDomainId& domain,
                                                         QueuePairUser& user) {
  const auto link = QpnTable::dial_sibling(
      {.target = number, .queue_pair_type = IBV_QPT_XRC_RECV, .domain = to_wire(domain)});
  require(link != nullptr, EINVAL, "the domain has no queue pair of that number");
  auto remote = std::make_shared<RemoteQueuePair>(link, user);
  link->start();
  link->set_handler(Link::Role::kTraffic, remote);
  if (link->is_closed() || !remote->ask(Call::Type::kQuery)) {
    remote->leave(user);
    refuse(EINVAL, "the domain has no queue pair of that number");
  }
  return remote;
}

bool serve_remote_user(const std::shared_ptr<QueuePair>& queue_pair,
                       const std::shared_ptr<Link>& link) {
  const auto user = std::make_shared<RemoteUser>(queue_pair, link);
  return link->set_handler(Link::Role::kTraffic, user) && queue_pair->join(*user);
}

}  // namespace verbena::device
