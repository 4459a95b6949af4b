#pragma once

// The connection manager's protocol on queue pair 1. It does no I/O.
//
//   active end                     passive end
//   kRequestSent    REQ  ->        kRequestReceived   MRA for each further copy of the REQ
//   kReplyReceived       <-  REP   kReplySent         or REJ, from either end
//   kEstablished    RTU  ->        kEstablished
//   kDisconnecting  DREQ ->        kOver              either end may begin this
//   kOver                <-  DREP
//
// Any of these can be lost. An end repeats a REQ, REP or DREQ until it is answered, and answers a
// copy as it did the original. A lookup for UD is one SIDR_REQ and its SIDR_REP. What the messages
// mean for an id and its queue pair is in cm/connection.cpp.

#include <deque>
#include <map>
#include <set>

#include "device/cm/provider.hpp"
#include "device/roce/protocol/congestion.hpp"
#include "device/roce/protocol/wire.hpp"

namespace verbena::device::roce {

struct Route {
  Gid own;
  Gid peer;
  friend auto operator<=>(const Route&, const Route&) = default;
};

// Handlers may call back into it.
class Manager {
 public:
  using Id = std::uint32_t;

  class Owner {
   public:
    virtual ~Owner() = default;
    virtual void send(const Route& route, const Mad& mad) = 0;
    // Hard to guess, and not zero.
    virtual Id random_id() = 0;
    // Calls `open`, or else `reject`.
    virtual void on_request(Id id, const Route& route, const cm::Request& request) = 0;
  };

  static constexpr std::size_t kMostInTimeWait = 1024;

  explicit Manager(Owner& owner) : owner_(owner) {}

  // These do what cm::Exchange says.
  Id connect(const cm::Request& request, cm::ExchangeHandler& handler, Time now);
  void open(Id id, cm::ExchangeHandler& handler);
  void set_deadline(Id id, Time deadline);
  void keep_alive(Id id, Duration patience, Time now);
  void accept(Id id, const cm::ConnParams& own, Bytes private_data, Time now);
  void reject(Id id, std::uint16_t reason, Bytes private_data, Time now);
  void confirm(Id id);
  void disconnect(Id id, Time now);
  void close(Id id, Time now);
  // Tells every peer, as a kernel does when a process ends.
  void abandon_all(Time now);

  Drop on_message(const Route& route, const Mad& mad, Time now);
  void on_timer(Time now);
  [[nodiscard]] Time alarm() const {
    return alarms_.empty() ? Time::max() : alarms_.begin()->first;
  }

  // Whether the message's sender has named an exchange of ours by that id.
  [[nodiscard]] bool knows(const Route& route, const Mad& mad) const;
  [[nodiscard]] bool is_with_verbena(Id id) const;

 private:
  enum class State {
    kRequestSent,
    kReplyReceived,
    kRequestReceived,
    kReplySent,
    kEstablished,
    kDisconnecting,
    kOver,
  };

  // A number that a peer has chosen: its id for an exchange, or its queue pair.
  using PeersNumber = std::pair<Route, std::uint32_t>;

  struct Exchange {
    Id id;
    Route route;
    State state;
    Mad request;  // Whichever end sent it.
    cm::ExchangeHandler* handler = nullptr;
    Id peer_id = 0;
    std::uint32_t peer_queue_pair = 0;
    std::uint64_t peer_guid = 0;
    Mad last_sent;

    Time deadline = Time::max();
    Time tick_at = Time::max();  // To repeat `last_sent`, or to look whether the peer lives.
    Duration tick{};
    int silent_ticks = 0;
    Time alarm = Time::max();  // Its place in `alarms_`.

    [[nodiscard]] bool is_lookup() const { return request.attribute == Attribute::kLookupRequest; }
    [[nodiscard]] Mad message(Attribute attribute) const;
  };

  // A peer uses its ids again, so only the transaction tells a copy of a request from a new one.
  using Transaction = std::pair<PeersNumber, std::uint64_t>;

  // An exchange that is over. A late copy of its request must not begin it again.
  struct Ended {
    Time until;
    std::unique_ptr<Mad> answer;
  };

  Exchange& add(const Route& route, State state);
  Exchange* find(const Route& route, const Mad& mad);
  void send(Exchange& exchange, const Mad& mad);
  void send_until_answered(Exchange& exchange, const Mad& mad, Time now);
  void answer_stranger(const Route& route, const Mad& mad, Time now);
  void enter(Exchange& exchange, State state);
  void end(Exchange& exchange, int error);
  void set_alarm(Exchange& exchange);
  void say_farewell(Exchange& exchange, Time now);
  bool claim_queue_pair(Exchange& exchange, std::uint32_t number, Time now);
  void remember(const Exchange& exchange, Time now);

  Drop on_request(const Route& route, const Mad& mad, Time now);
  Drop on_repeated_request(const Route& route, const Mad& mad, Time now);
  Drop on_unknown(const Route& route, const Mad& mad, Time now);
  Drop on_reply(Exchange& exchange, const Mad& mad, Time now);
  Drop on_rejection(Exchange& exchange, std::uint16_t reason, const Mad& mad);
  Drop on_receipt(Exchange& exchange, const Mad& mad, Time now);
  Drop on_disconnect_request(Exchange& exchange, const Mad& mad);
  void on_tick(Exchange& exchange, Time now);

  Owner& owner_;
  std::map<Id, Exchange> exchanges_;
  std::map<PeersNumber, Id> by_peers_id_;  // The passive ones.
  std::map<PeersNumber, Id> by_peers_queue_pair_;
  std::set<std::pair<Time, Id>> alarms_;
  std::map<Transaction, Ended> time_wait_;
  std::deque<Transaction> time_wait_order_;
  Time strangers_served_until_;
  std::uint32_t requests_ = 0;
};

}  // namespace verbena::device::roce
