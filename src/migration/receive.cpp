// The destination's side of a migration, from the sender's arrival to the outcome.

#include <fmt/format.h>

#include "base/try.hpp"
#include "migration/arguments.hpp"
#include "migration/door.hpp"
#include "migration/guarded.hpp"
#include "migration/inflow.hpp"
#include "rdma/reader.hpp"
#include "verbena/destination.hpp"

namespace verbena {
namespace migration {
namespace {

// With the workload running here, a source in doubt is only untidy: it is not waited for long.
constexpr std::chrono::milliseconds kLingerAfterCommit(2000);

class Arrival {
 public:
  Arrival(Door& door, const Destination& destination) : door_(door), destination_(destination) {}

  Report run() {
    Result<> outcome = guarded([&] { return migrate(); });
    const bool is_committed = handover_ != nullptr && handover_->is_committed();
    meter_.stop();
    if (session_ && handover_ != nullptr) {
      if (!is_committed) {
        handover_->give_up();
        outcome = tl::unexpected(session_->fail_with(outcome.error(), abort_reason_));
      }
      std::ignore = guarded([&] { return linger(); });
      meter_.report().bytes.control = session_->bytes_carried();
    }
    return meter_.conclude(is_committed ? Status::kCompleted : Status::kFailed, outcome);
  }

 private:
  Result<> migrate() {
    if (!destination_.place) {
      return fail(ErrorCode::kInvalidArgument, "Destination::place is not set");
    }
    waiter_ = VERBENA_TRY(rdma::Waiter::create(options_.cancel));
    Caller sender = VERBENA_TRY(door_.await_sender(*waiter_));
    migration_ = sender.migration;
    handover_ = &door_.open_record(migration_);
    session_.emplace(door_.manager(), *waiter_, std::move(sender.control), "sender",
                     options_.timeout);
    meter_.report().page_size = sender.hello->page_size;
    meter_.connected(session_->control(), sender.since);

    abort_reason_ = Abort::Reason::kRefused;
    VERBENA_TRY(place(sender));
    abort_reason_ = Abort::Reason::kFailed;
    VERBENA_TRY(welcome(options_.pin_all || sender.hello->pin_all));
    const std::uint32_t attempt = VERBENA_TRY(take_everything());
    if (destination_.load_state) VERBENA_TRY(destination_.load_state(state_));
    VERBENA_TRY(waiter_->check_cancelled());
    return take_over(attempt);
  }

  Result<> place(const Caller& sender) {
    std::vector<RegionInfo> wanted;
    wanted.reserve(sender.regions.size());
    for (const RegionEntry& entry : sender.regions) wanted.push_back({entry.name, entry.size});
    const std::vector<DestinationRegion> places = VERBENA_TRY(destination_.place(wanted));
    auto regions =
        VERBENA_TRY(destination_regions(places, sender.regions, sender.hello->page_size));
    inflow_.emplace(*session_, *waiter_, meter_, std::move(regions), places);
    return {};
  }

  Result<> welcome(bool pin_all) {
    lanes_wanted_ = Lanes::suitable_count();
    session_->send(Welcome{lanes_wanted_, pin_all});
    const Time deadline = Clock::now() + options_.timeout;
    // The source may be sending before this end has seen its last connection complete.
    while (!session_->has_return_path() || session_->lanes().size() < lanes_wanted_ ||
           !session_->is_established()) {
      if (Clock::now() >= deadline) {
        return fail(ErrorCode::kTimedOut, "timed out: the sender did not open its connections");
      }
      VERBENA_TRY(waiter_->check_cancelled());
      VERBENA_TRY(session_->await_event(deadline));
      VERBENA_TRY(serve_door());
    }
    return inflow_->start(pin_all, options_.timeout);
  }

  // A connection that the migration has no place for is dropped.
  Result<> serve_door() {
    while (std::optional<Door::Addition> addition = door_.serve(migration_)) {
      rdma::Connection& connection = *addition->connection;
      if (addition->purpose == Greeting::Purpose::kReturnPath && !session_->has_return_path()) {
        session_->add_return_path(VERBENA_TRY(
            rdma::MessageChannel::create(std::move(addition->connection), session_->domain())));
      } else if (addition->purpose == Greeting::Purpose::kLane &&
                 session_->lanes().size() < lanes_wanted_) {
        VERBENA_TRY(connection.create_queues(session_->domain(), rdma::Reader::kDepth, 1));
        session_->add_lane(std::move(addition->connection));
      } else {
        continue;
      }
      VERBENA_TRY(connection.accept(encode(Answer::kAccepted)));
    }
    return {};
  }

  Result<std::optional<Message>> next_message() {
    const Time next_progress = meter_.show_progress();
    VERBENA_TRY(serve_door());
    VERBENA_TRY(waiter_->check_cancelled());
    if (handover_->was_asked()) {
      return fail(ErrorCode::kPeerFailed, "the link broke before the handover was committed");
    }
    return session_->receive(next_progress);
  }

  // Returns the number of the attempt, once its memory and state are all here.
  Result<std::uint32_t> take_everything() {
    while (!finish_ || !inflow_->is_idle()) {
      const std::optional<Message> message = VERBENA_TRY(next_message());
      if (message) VERBENA_TRY(take(*message));
      VERBENA_TRY(inflow_->acknowledge_landed());
    }
    if (finish_->state_size != state_.size() || !inflow_->is_whole()) {
      return violation("only part of the workload");
    }
    return finish_->attempt;
  }

  Result<> take(const Message& message) {
    if (const auto* offer = std::get_if<Offer>(&message); offer != nullptr && !finish_) {
      return inflow_->take(*offer);
    }
    if (const auto* round = std::get_if<Round>(&message); round != nullptr && !is_paused_) {
      is_paused_ = round->is_paused;
      VERBENA_TRY(inflow_->take(*round));
      if (is_paused_) meter_.paused();
      return {};
    }
    if (is_paused_ && !finish_) {
      if (const auto* part = std::get_if<StatePart>(&message)) return take_state(*part);
      if (const auto* finish = std::get_if<Finish>(&message)) {
        finish_ = *finish;
        return {};
      }
    }
    return tl::unexpected(session_->error_for(message));
  }

  Result<> take_state(const StatePart& part) {
    if (part.bytes.size() > destination_.max_state_size - state_.size()) {
      abort_reason_ = Abort::Reason::kRefused;
      return fail(ErrorCode::kRefused,
                  fmt::format("the state is longer than the {} bytes that the receiver takes",
                              destination_.max_state_size));
    }
    state_.insert(state_.end(), part.bytes.begin(), part.bytes.end());
    return {};
  }

  Result<> take_over(std::uint32_t attempt) {
    // A sender that left during the load can never commit. Once Ready is said, it must be awaited.
    if (const std::optional<Message> early = VERBENA_TRY(session_->receive(Clock::now()))) {
      return tl::unexpected(session_->error_for(*early));
    }
    if (!handover_->handle_loaded(attempt)) return violation("an attempt that is over");
    session_->send(Ready{attempt});
    std::optional<Message> message;
    while (!message) message = VERBENA_TRY(next_message());
    const auto* commit = std::get_if<Commit>(&*message);
    if (commit == nullptr || !handover_->handle_commit(commit->attempt)) {
      return tl::unexpected(session_->error_for(*message));
    }
    const Time committed = Clock::now();
    call_resume(destination_.resume, options_);
    meter_.stop();
    const std::chrono::microseconds paused_there(
        std::min<std::uint64_t>(commit->paused_microseconds, std::uint64_t{1} << 50));
    meter_.report().downtime = paused_there + (Clock::now() - committed);
    session_->send_last(Confirm{attempt});
    return {};
  }

  // A source that has sent its commit and heard nothing will come back to ask. Whatever it says on
  // the old link shows that it knows the outcome.
  Result<> linger() {
    const bool is_committed = handover_->is_committed();
    const Time deadline =
        Clock::now() +
        (is_committed ? std::min(options_.timeout, kLingerAfterCommit) : options_.timeout);
    bool is_linked = true;
    while (handover_->may_be_asked() && !session_->has_peer_aborted() && Clock::now() < deadline) {
      if (!is_committed) VERBENA_TRY(waiter_->check_cancelled());
      if (is_linked) {
        const Result<std::optional<Message>> message = session_->receive(deadline);
        if (message && *message && !std::holds_alternative<Commit>(**message)) break;
        is_linked = message.has_value();
      } else {
        waiter_->wait(std::array{door_.manager().fd()}, deadline);
        door_.manager().poll();
      }
      VERBENA_TRY(serve_door());
    }
    return {};
  }

  Door& door_;
  const Destination& destination_;
  const Options& options_ = door_.options();
  Meter meter_{options_};
  MigrationId migration_{};
  DestinationHandover* handover_ = nullptr;  // The door's record; set before `session_`.
  Abort::Reason abort_reason_ = Abort::Reason::kFailed;
  std::uint8_t lanes_wanted_ = 0;
  bool is_paused_ = false;
  std::vector<std::byte> state_;
  std::optional<Finish> finish_;

  // Made in this order as the migration gets that far, and destroyed in reverse.
  std::unique_ptr<rdma::Waiter> waiter_;
  std::optional<Session> session_;
  std::optional<Inflow> inflow_;
};

}  // namespace
}  // namespace migration

class Receiver::Listener : public migration::Door {
  using Door::Door;
};

Result<Receiver> Receiver::listen(std::string_view address, Options options) {
  VERBENA_TRY(migration::check_options(options));
  auto listener = std::make_unique<Listener>(migration::with_bounded_timeout(std::move(options)));
  VERBENA_TRY(listener->open(address));
  return Receiver(std::move(listener));
}

Receiver::Receiver(std::unique_ptr<Listener> listener) : listener_(std::move(listener)) {}
Receiver::Receiver(Receiver&&) noexcept = default;
Receiver& Receiver::operator=(Receiver&&) noexcept = default;
Receiver::~Receiver() = default;

std::string Receiver::address() const { return listener_->address().text(); }

Report Receiver::receive(const Destination& destination) {
  return migration::Arrival(*listener_, destination).run();
}

}  // namespace verbena
