#include "device/roce/protocol/manager.hpp"

#include "device/roce/protocol/manager_messages.hpp"

namespace verbena::device::roce {
namespace {

using namespace std::chrono_literals;

constexpr Duration kFirstRepeat = 200ms;
constexpr Duration kSlowestRepeat = 2s;
// Linux repeats a REQ for about a minute.
constexpr Duration kTimeWait = 70s;
constexpr std::uint8_t kAMinute = 24;

// The sender's address may be forged, so answers to strangers are limited to 200 a second.
constexpr Duration kCostOfStranger = 5ms;
constexpr Duration kBurstOfStrangers = 1s;

// No kernel says goodbye for a Verbena process that is killed. So two Verbena ends ask whether the
// other is still there, by an MRA about no message, whose time-out says whether it asks or answers.
constexpr Duration kShortestKeepAlive = 1s;
constexpr int kMostSilentTicks = 6;
constexpr std::uint8_t kAsks = 1;

// Nobody will be left to repeat a last DREQ.
constexpr int kCopiesOfFarewell = 2;

constexpr std::uint16_t kRejectUnknownId = 6;

}  // namespace

Mad Manager::Exchange::message(Attribute attribute) const {
  return {.attribute = attribute,
          .transaction = request.transaction,
          .local_id = id,
          .remote_id = peer_id,
          .port_space = request.port_space,
          .port = request.port,
          .guid = guid_for(route.own)};
}

// ---- What the program does ----

Manager::Id Manager::connect(const cm::Request& request, cm::ExchangeHandler& handler, Time now) {
  Exchange& exchange =
      add({to_gid(request.source), to_gid(request.destination)}, State::kRequestSent);
  exchange.handler = &handler;
  exchange.request = request_message(request);
  exchange.request.local_id = exchange.id;
  exchange.request.transaction = std::uint64_t{owner_.random_id()} << 32 | ++requests_;
  send_until_answered(exchange, exchange.request, now);
  return exchange.id;
}

void Manager::open(Id id, cm::ExchangeHandler& handler) { exchanges_.at(id).handler = &handler; }

void Manager::set_deadline(Id id, Time deadline) {
  Exchange& exchange = exchanges_.at(id);
  exchange.deadline = deadline;
  set_alarm(exchange);
}

void Manager::keep_alive(Id id, Duration patience, Time now) {
  Exchange& exchange = exchanges_.at(id);
  if (exchange.state != State::kEstablished || !is_verbenas(exchange.peer_guid)) return;
  exchange.tick = std::max(patience / 4, kShortestKeepAlive);
  exchange.tick_at = now + exchange.tick;
  set_alarm(exchange);
}

void Manager::accept(Id id, const cm::ConnParams& own, Bytes private_data, Time now) {
  Exchange& exchange = exchanges_.at(id);
  Mad mad = exchange.message(exchange.is_lookup() ? Attribute::kLookupReply : Attribute::kReply);
  put_params(own, mad);
  put_private_data(private_data, mad);
  enter(exchange, exchange.is_lookup() ? State::kOver : State::kReplySent);
  exchange.is_lookup() ? send(exchange, mad) : send_until_answered(exchange, mad, now);
}

void Manager::reject(Id id, std::uint16_t reason, Bytes private_data, Time now) {
  Exchange& exchange = exchanges_.at(id);
  Mad mad = exchange.message(exchange.is_lookup() ? Attribute::kLookupReply : Attribute::kReject);
  mad.subject = exchange.state == State::kRequestReceived ? Subject::kRequest
                : exchange.state == State::kReplyReceived ? Subject::kReply
                                                          : Subject::kOther;
  mad.reason = reason;
  mad.status = status_for(reason);
  if (reason == cm::kRejectTimeout) {  // The peer may know no id of ours but by this.
    mad.info = mad.guid;
    mad.info_size = sizeof mad.guid;
  }
  put_private_data(private_data, mad);
  const bool is_to_stranger = exchange.state == State::kRequestReceived;
  enter(exchange, State::kOver);
  if (!is_to_stranger) return send(exchange, mad);
  if (exchange.handler == nullptr) mad.local_id = 0;  // No program has heard of the request.
  exchange.last_sent = mad;
  if (reason != cm::kRejectPortDown) answer_stranger(exchange.route, mad, now);
}

void Manager::confirm(Id id) {
  Exchange& exchange = exchanges_.at(id);
  enter(exchange, State::kEstablished);
  send(exchange, exchange.message(Attribute::kReadyToUse));
}

void Manager::disconnect(Id id, Time now) {
  Exchange& exchange = exchanges_.at(id);
  if (exchange.state == State::kOver) return;
  Mad mad = exchange.message(Attribute::kDisconnectRequest);
  mad.transaction = std::uint64_t{1} << 32 | id;
  mad.queue_pair = exchange.peer_queue_pair;
  enter(exchange, State::kDisconnecting);
  send_until_answered(exchange, mad, now);
}

void Manager::say_farewell(Exchange& exchange, Time now) {
  if (exchange.state == State::kEstablished) disconnect(exchange.id, now);
  if (exchange.state == State::kDisconnecting) {
    for (int i = 0; i < kCopiesOfFarewell; ++i) owner_.send(exchange.route, exchange.last_sent);
  } else if (exchange.state != State::kOver && !exchange.is_lookup()) {
    reject(exchange.id, cm::kRejectTimeout, {}, now);
  }
  enter(exchange, State::kOver);
}

void Manager::close(Id id, Time now) {
  Exchange& exchange = exchanges_.at(id);
  say_farewell(exchange, now);
  const auto passive = by_peers_id_.find({exchange.route, exchange.peer_id});
  if (passive != by_peers_id_.end() && passive->second == id) {
    by_peers_id_.erase(passive);
    if (exchange.handler != nullptr) remember(exchange, now);
  }
  alarms_.erase({exchange.alarm, id});
  exchanges_.erase(id);
}

void Manager::abandon_all(Time now) {
  for (auto& [id, exchange] : exchanges_) say_farewell(exchange, now);
}

// ---- What the peer does ----

Drop Manager::on_message(const Route& route, const Mad& mad, Time now) {
  if (mad.opens_exchange()) return on_request(route, mad, now);
  Exchange* exchange = find(route, mad);
  if (exchange == nullptr) return on_unknown(route, mad, now);
  if (exchange->is_lookup() != (mad.attribute == Attribute::kLookupReply)) {
    return "it mistakes a lookup for a connection, or the reverse";
  }
  exchange->silent_ticks = 0;

  switch (mad.attribute) {
    case Attribute::kLookupReply:
      if (exchange->state != State::kRequestSent) break;
      if (mad.status != LookupStatus::kFound) {
        return on_rejection(*exchange, reason_for(mad.status), mad);
      }
      enter(*exchange, State::kOver);
      exchange->handler->on_accept(params_in(mad, exchange->request, route.peer), mad.private_data);
      return nullptr;
    case Attribute::kReply:
      return on_reply(*exchange, mad, now);
    case Attribute::kReadyToUse:
      if (exchange->state != State::kReplySent) break;
      enter(*exchange, State::kEstablished);
      exchange->handler->on_confirm();
      return nullptr;
    case Attribute::kReject:
      return on_rejection(*exchange, mad.reason, mad);
    case Attribute::kReceipt:
      return on_receipt(*exchange, mad, now);
    case Attribute::kDisconnectRequest:
      return on_disconnect_request(*exchange, mad);
    default:
      if (exchange->state != State::kDisconnecting) break;
      end(*exchange, 0);
      return nullptr;
  }
  return "it is a copy, or comes out of turn";
}

Manager::Exchange* Manager::find(const Route& route, const Mad& mad) {
  Id id = mad.remote_id;
  // A peer that gives up its request may not have learnt our id.
  if (const auto passive = by_peers_id_.find({route, mad.local_id});
      id == 0 && mad.attribute == Attribute::kReject && passive != by_peers_id_.end()) {
    id = passive->second;
  }
  const auto found = exchanges_.find(id);
  if (found == exchanges_.end() || found->second.route != route) return nullptr;
  Exchange& exchange = found->second;
  return exchange.state == State::kRequestSent || exchange.peer_id == mad.local_id ? &exchange
                                                                                   : nullptr;
}

bool Manager::knows(const Route& route, const Mad& mad) const {
  const auto passive = by_peers_id_.find({route, mad.local_id});
  return (passive != by_peers_id_.end() &&
          (!mad.opens_exchange() ||
           exchanges_.at(passive->second).request.transaction == mad.transaction)) ||
         time_wait_.contains({{route, mad.local_id}, mad.transaction});
}

bool Manager::is_with_verbena(Id id) const { return is_verbenas(exchanges_.at(id).peer_guid); }

Drop Manager::on_request(const Route& route, const Mad& mad, Time now) {
  while (!time_wait_order_.empty() && time_wait_.at(time_wait_order_.front()).until <= now) {
    time_wait_.erase(time_wait_order_.front());
    time_wait_order_.pop_front();
  }
  if (knows(route, mad)) return on_repeated_request(route, mad, now);

  Exchange& exchange = add(route, State::kRequestReceived);
  const Id id = exchange.id;
  exchange.request = mad;
  exchange.peer_id = mad.local_id;
  exchange.peer_guid = mad.guid;
  by_peers_id_[{route, mad.local_id}] = id;
  if (claim_queue_pair(exchange, mad.queue_pair, now)) {
    owner_.on_request(id, route, request_in(mad, route));
  }
  const auto left = exchanges_.find(id);
  if (left != exchanges_.end() && left->second.handler == nullptr) close(id, now);
  return nullptr;
}

Drop Manager::on_repeated_request(const Route& route, const Mad& mad, Time now) {
  const auto ended = time_wait_.find({{route, mad.local_id}, mad.transaction});
  if (ended != time_wait_.end()) {
    if (ended->second.answer) answer_stranger(route, *ended->second.answer, now);
    return "it repeats the request of a connection that has ended";
  }
  const Exchange& exchange = exchanges_.at(by_peers_id_.at({route, mad.local_id}));
  if (exchange.state == State::kReplySent) {
    answer_stranger(route, exchange.last_sent, now);
  } else if (exchange.state == State::kRequestReceived && !exchange.is_lookup()) {
    Mad receipt = exchange.message(Attribute::kReceipt);
    receipt.answer_timeout = kAMinute;
    answer_stranger(route, receipt, now);
  } else {
    return "it repeats a request";
  }
  return nullptr;
}

// A peer that names a queue pair again has forgotten its old connection, perhaps in a restart. Both
// connections must then end, since packets of the old one may still be about. XRC is exempt,
// because libfabric names one queue pair in many connections.
bool Manager::claim_queue_pair(Exchange& exchange, std::uint32_t number, Time now) {
  exchange.peer_queue_pair = number;
  if (number == 0 || exchange.request.transport == TransportType::kExtended) return true;
  const auto [claim, is_new] =
      by_peers_queue_pair_.try_emplace({exchange.route, number}, exchange.id);
  if (is_new) return true;

  Exchange& stale = exchanges_.at(claim->second);
  reject(exchange.id, cm::kRejectStale, {}, now);
  say_farewell(stale, now);
  stale.handler->on_ended(ECONNRESET);
  return false;
}

Drop Manager::on_unknown(const Route& route, const Mad& mad, Time now) {
  Mad answer{.transaction = mad.transaction, .local_id = mad.remote_id, .remote_id = mad.local_id};
  if (mad.attribute == Attribute::kDisconnectRequest) {  // Our first DREP may have been lost.
    answer.attribute = Attribute::kDisconnectReply;
    answer_stranger(route, answer, now);
    return nullptr;
  }
  if (mad.attribute == Attribute::kDisconnectReply) return nullptr;  // To a farewell.
  if (mad.attribute == Attribute::kReply) {
    answer.attribute = Attribute::kReject;
    answer.subject = Subject::kReply;
    answer.reason = kRejectUnknownId;
    answer_stranger(route, answer, now);
  }
  return "it is about a connection that this process does not have";
}

Drop Manager::on_reply(Exchange& exchange, const Mad& mad, Time now) {
  if (exchange.request.local_id != exchange.id) return "it answers a request that was not sent";
  if (exchange.state == State::kEstablished || exchange.state == State::kDisconnecting) {
    owner_.send(exchange.route, exchange.message(Attribute::kReadyToUse));
    return nullptr;
  }
  if (exchange.state == State::kReplyReceived) {
    Mad receipt = exchange.message(Attribute::kReceipt);
    receipt.subject = Subject::kReply;
    receipt.answer_timeout = kAMinute;
    owner_.send(exchange.route, receipt);
    return nullptr;
  }
  if (exchange.state != State::kRequestSent) return "it comes after the connection has ended";

  const Id id = exchange.id;
  exchange.peer_id = mad.local_id;
  exchange.peer_guid = mad.guid;
  enter(exchange, State::kReplyReceived);
  if (!claim_queue_pair(exchange, mad.queue_pair, now)) {
    exchange.handler->on_reject(cm::kRejectStale, {});
    return nullptr;
  }
  exchange.handler->on_accept(params_in(mad, exchange.request, exchange.route.peer),
                              mad.private_data);
  // The program's next REQ will follow the RTU on the same path.
  const auto left = exchanges_.find(id);
  if (left != exchanges_.end() && left->second.state == State::kEstablished) {
    left->second.handler->on_confirm();
  }
  return nullptr;
}

Drop Manager::on_rejection(Exchange& exchange, std::uint16_t reason, const Mad& mad) {
  if (exchange.state == State::kOver) return "it comes after the connection has ended";
  if (reason == 0) return "it rejects without a reason";
  cm::ExchangeHandler& handler = *exchange.handler;
  enter(exchange, State::kOver);
  if (!handler.on_reject(reason, mad.private_data)) handler.on_ended(ECONNRESET);
  return nullptr;
}

Drop Manager::on_receipt(Exchange& exchange, const Mad& mad, Time now) {
  if (exchange.state == State::kRequestSent || exchange.state == State::kReplySent) {
    // It goes on repeating, in case the answer itself is lost.
    exchange.tick_at = now + (exchange.tick = kSlowestRepeat);
    set_alarm(exchange);
  }
  if (mad.subject == Subject::kOther && mad.answer_timeout == kAsks &&
      exchange.state != State::kRequestSent) {
    Mad answer = exchange.message(Attribute::kReceipt);
    answer.subject = Subject::kOther;
    owner_.send(exchange.route, answer);
  }
  return nullptr;
}

Drop Manager::on_disconnect_request(Exchange& exchange, const Mad& mad) {
  if (exchange.state == State::kRequestSent || exchange.state == State::kRequestReceived) {
    return "it ends a connection that was never made";
  }
  Mad reply = exchange.message(Attribute::kDisconnectReply);
  reply.transaction = mad.transaction;
  owner_.send(exchange.route, reply);
  if (exchange.state == State::kOver) return nullptr;
  if (exchange.state == State::kReplySent) exchange.handler->on_confirm();  // The RTU was lost.
  exchange.handler->on_disconnect();
  end(exchange, 0);
  return nullptr;
}

// ---- Time ----

void Manager::on_timer(Time now) {
  while (alarm() <= now) {
    Exchange& exchange = exchanges_.at(alarms_.begin()->second);
    if (now < exchange.deadline && exchange.silent_ticks < kMostSilentTicks) {
      on_tick(exchange, now);
    } else {
      say_farewell(exchange, now);
      end(exchange, ETIMEDOUT);
    }
  }
}

// Silence is counted in ticks and not in time, so that our own stall is not held against the peer.
void Manager::on_tick(Exchange& exchange, Time now) {
  if (exchange.state != State::kEstablished) {
    owner_.send(exchange.route, exchange.last_sent);
    exchange.tick = std::min(2 * exchange.tick, kSlowestRepeat);
  } else if (exchange.silent_ticks++ != 0) {
    Mad question = exchange.message(Attribute::kReceipt);
    question.subject = Subject::kOther;
    question.answer_timeout = kAsks;
    owner_.send(exchange.route, question);
  }
  exchange.tick_at = now + exchange.tick;
  set_alarm(exchange);
}

void Manager::set_alarm(Exchange& exchange) {
  alarms_.erase({exchange.alarm, exchange.id});
  exchange.alarm = std::min(exchange.deadline, exchange.tick_at);
  if (exchange.alarm != Time::max()) alarms_.emplace(exchange.alarm, exchange.id);
}

// ---- Bookkeeping ----

Manager::Exchange& Manager::add(const Route& route, State state) {
  Id id = owner_.random_id();
  while (exchanges_.contains(id)) id = owner_.random_id();
  return exchanges_[id] = {id, route, state};
}

void Manager::enter(Exchange& exchange, State state) {
  exchange.state = state;
  exchange.tick_at = exchange.deadline = Time::max();
  exchange.silent_ticks = 0;
  set_alarm(exchange);
  // The peer may connect its queue pair again as soon as it has heard of the end.
  const auto claim = by_peers_queue_pair_.find({exchange.route, exchange.peer_queue_pair});
  if (state >= State::kDisconnecting && claim != by_peers_queue_pair_.end() &&
      claim->second == exchange.id) {
    by_peers_queue_pair_.erase(claim);
  }
}

void Manager::end(Exchange& exchange, int error) {
  enter(exchange, State::kOver);
  exchange.handler->on_ended(error);
}

void Manager::send(Exchange& exchange, const Mad& mad) {
  exchange.last_sent = mad;
  owner_.send(exchange.route, mad);
}

void Manager::send_until_answered(Exchange& exchange, const Mad& mad, Time now) {
  exchange.tick_at = now + (exchange.tick = kFirstRepeat);
  set_alarm(exchange);
  send(exchange, mad);
}

void Manager::answer_stranger(const Route& route, const Mad& mad, Time now) {
  if (strangers_served_until_ > now + kBurstOfStrangers) return;
  strangers_served_until_ = std::max(strangers_served_until_, now) + kCostOfStranger;
  owner_.send(route, mad);
}

void Manager::remember(const Exchange& exchange, Time now) {
  if (time_wait_order_.size() == kMostInTimeWait) {
    time_wait_.erase(time_wait_order_.front());
    time_wait_order_.pop_front();
  }
  const Attribute last = exchange.last_sent.attribute;
  const bool has_answer = last == Attribute::kReject || last == Attribute::kLookupReply;
  time_wait_order_.emplace_back(PeersNumber{exchange.route, exchange.peer_id},
                                exchange.request.transaction);
  time_wait_[time_wait_order_.back()] = {
      now + kTimeWait, has_answer ? std::make_unique<Mad>(exchange.last_sent) : nullptr};
}

}  // namespace verbena::device::roce
