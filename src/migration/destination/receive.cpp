// The destination's side of a migration, from the sender's arrival to the outcome.

#include <fmt/format.h>

#include "base/try.hpp"
#include "errors/guarded.hpp"
#include "memory/postcopy/outage_fault_handler.hpp"
#include "migration/arguments.hpp"
#include "migration/destination/commit_refusal.hpp"
#include "migration/destination/fault_handler.hpp"
#include "migration/destination/postcopy_receiver.hpp"
#include "migration/destination/postcopy_thread.hpp"
#include "migration/destination/precopy_receiver.hpp"
#include "migration/destination/state_buffer.hpp"
#include "migration/roles.hpp"
#include "migration/transfer/tallies.hpp"
#include "session/incoming_session.hpp"

namespace verbena::migration {
namespace {

class DestinationRole {
 public:
  DestinationRole(Acceptor& acceptor, const rdma::Waiter& waiter, const Destination& destination)
      : acceptor_(acceptor), waiter_(waiter), destination_(destination) {}

  Report run(PendingConnection& sender) {
    Result<> outcome = guarded([&] { return migrate(sender); });
    stats_.stop();
    if (!link_) return stats_.conclude(Status::kFailed, outcome);

    const DestinationHandover& handover = link_->handover();
    if (!handover.is_complete()) {
      outcome = tl::unexpected(link_->fail_with(outcome.error(), abort_reason_));
    }
    leave_link();
    Status status = handover.is_complete() ? Status::kCompleted : Status::kFailed;
    if (handover.is_committed() && !handover.is_complete()) {
      status = Status::kIncomplete;
      outcome.error().message = explain_incomplete(outcome.error());
      if (postcopy_stats_->placer().missing_pages() != 0) postcopy_stats_->placer().abandon();
    }
    link_->linger();
    return stats_.conclude(status, outcome);
  }

 private:
  // What the source has sent for one attempt.
  struct Attempt {
    bool has_switched = false;
    bool is_paused = false;
    std::optional<Finish> finish;
  };

  std::string explain_incomplete(const Error& cause) {
    std::uint64_t& missing = stats_.report().pages.missing;
    if (missing == 0) {
      missing = postcopy_stats_->placer().damage().pages;
      return cause.message;
    }
    const bool is_ours = cause.code == ErrorCode::kSystem || cause.code == ErrorCode::kApplication;
    return fmt::format("{} {} pages missing that only {} has ({}); the workload cannot go on here",
                       is_ours ? "this host has failed, with" : "the source is lost, with", missing,
                       is_ours ? "the source" : "it", cause.message);
  }

  Result<> migrate(PendingConnection& sender) {
    VERBENA_TRY(meet(sender));
    VERBENA_TRY(across_breaks([this] { return reach_commit(); }));
    if (!attempt_.has_switched) {
      const auto downtime = resume(options_);
      if (refusal_) {
        link_->handover().handle_refusal();
        return tl::unexpected(*refusal_);
      }
      link_->handover().handle_complete();
      stats_.report().downtime = downtime;
      stats_.stop();
      link_->connections().send_last(Confirm{attempt_.finish->attempt});
      return {};
    }
    // From here on an Abort must not pass for a refusal of the commit, so this goes first. And the
    // hook may wait for pages, so another thread sees to them.
    link_->connections().send(Confirm{attempt_.finish->attempt});
    stats_.begin_postcopy(postcopy_stats_->placer().missing_pages() * memory::page_size());
    signals_blocked_.reset();
    postcopy_thread_->begin();
    std::string complaint;  // The meter and the other hooks are that thread's meanwhile.
    const auto downtime = resume({.on_log = [&](const std::string& text) { complaint = text; }});
    Result<> outcome = postcopy_thread_->finish();
    stats_.report().downtime = downtime;
    if (!complaint.empty()) stats_.notice(complaint);
    return outcome;
  }

  Result<> across_breaks(const std::function<Result<>()>& work_on_link) {
    for (Result<> outcome = guarded(work_on_link); !outcome; outcome = guarded(work_on_link)) {
      VERBENA_TRY(link_->rejoin(outcome.error(), [this] { return leave_link(); }));
    }
    return {};
  }

  // Returns the payload that was in flight.
  std::uint64_t leave_link() {
    const std::uint64_t in_flight =
        (precopy_receiver_ ? precopy_receiver_->payload_in_flight() : 0) +
        (postcopy_receiver_ ? postcopy_receiver_->payload_in_flight() : 0);
    precopy_receiver_.reset();
    postcopy_receiver_.reset();
    fault_handler_.reset();
    if (postcopy_stats_) {
      count_arrivals();
      stats_.report().faults = postcopy_stats_->placer().faults();
    }
    if (!link_->handover().is_committed()) {
      postcopy_thread_.reset();
      outage_handler_.reset();
      postcopy_stats_.reset();
      signals_blocked_.reset();
      stats_.resumed();
    } else if (!link_->handover().is_complete()) {
      outage_handler_->set_active(true);
    }
    return in_flight;
  }

  Result<> meet(PendingConnection& sender) {
    hello_ = *sender.hello;
    link_.emplace(acceptor_, waiter_, stats_, sender);
    stats_.report().page_size = hello_.page_size;
    stats_.connected(link_->connections().control(), sender.since);

    abort_reason_ = Abort::Reason::kRefused;
    if (!destination_.place) return fail(ErrorCode::kRefused, "it takes only a QEMU's migration");
    VERBENA_TRY(check_size(sender.total_size, destination_.max_size));
    std::vector<RegionInfo> wanted;
    wanted.reserve(sender.regions.size());
    for (const RegionEntry& entry : sender.regions) wanted.push_back({entry.name, entry.size});
    const std::vector<DestinationRegion> places = VERBENA_TRY(destination_.place(wanted));
    received_.emplace(VERBENA_TRY(destination_regions(places, sender.regions, hello_.page_size)),
                      places);
    welcome_ = {LanePool::suitable_count(hello_.postcopy == Hello::Postcopy::kAtOnce),
                options_.pin_all || hello_.pin_all};
    if (welcome_.pin_all && hello_.postcopy != Hello::Postcopy::kAtOnce) {
      VERBENA_TRY(check_pin_all(link_->connections(), received_->regions()));
    }
    if (hello_.postcopy != Hello::Postcopy::kNever) {
      const Result<> able = check_postcopy_destination(received_->regions(), sender.regions,
                                                       destination_, options_.mode);
      if (!able && hello_.postcopy == Hello::Postcopy::kAtOnce) {
        return fail(able.error().code, "postcopy is not possible: " + able.error().message);
      }
      welcome_.allows_postcopy = able.has_value();
      if (!able) welcome_.obstacle = able.error().message.substr(0, kMaxErrorText);
    }
    abort_reason_ = Abort::Reason::kFailed;
    return {};
  }

  Result<> reach_commit() {
    attempt_ = {};
    state_.emplace();
    VERBENA_TRY(link_->welcome(welcome_));
    if (hello_.postcopy != Hello::Postcopy::kAtOnce) {
      precopy_receiver_.emplace(link_->connections(), waiter_, stats_, *received_);
      VERBENA_TRY(precopy_receiver_->start(welcome_.pin_all, options_.timeout));
    }
    while (!attempt_.finish || (precopy_receiver_ && !precopy_receiver_->is_idle())) {
      const std::optional<Message> message = VERBENA_TRY(link_->next_message());
      if (message) VERBENA_TRY(take(*message));
      if (precopy_receiver_) VERBENA_TRY(precopy_receiver_->acknowledge_landed());
    }
    if (attempt_.finish->state_size != state_->bytes().size() ||
        (!attempt_.has_switched && !received_->is_whole())) {
      return violation("only part of the workload");
    }
    VERBENA_TRY(load());
    return await_commit(attempt_.finish->attempt);
  }

  Result<> take(const Message& message) {
    if (const auto* offer = std::get_if<Offer>(&message);
        offer && precopy_receiver_ && !attempt_.finish) {
      return precopy_receiver_->take(*offer);
    }
    if (const auto* round = std::get_if<Round>(&message); round != nullptr && !attempt_.is_paused) {
      attempt_.is_paused = round->is_paused;
      if (precopy_receiver_) VERBENA_TRY(precopy_receiver_->take(*round));
      if (attempt_.is_paused) stats_.paused();
      return {};
    }
    const bool may_switch = welcome_.allows_postcopy &&
                            (!precopy_receiver_ || precopy_receiver_->is_idle()) &&
                            attempt_.is_paused == attempt_.has_switched && !attempt_.finish;
    if (const auto* stale = std::get_if<Stale>(&message); stale != nullptr && may_switch) {
      precopy_receiver_
          .reset();  // A device that pins must let go of the pages before they are dropped.
      return received_->forget(*stale);
    }
    if (std::holds_alternative<Switch>(message) && may_switch && !attempt_.has_switched) {
      precopy_receiver_.reset();
      VERBENA_TRY(received_->drop_missing());
      VERBENA_TRY(prepare_postcopy());
      attempt_.has_switched = true;
      link_->connections().send(Switched{});
      return {};
    }
    if (attempt_.is_paused && !attempt_.finish) {
      if (const auto* part = std::get_if<StatePart>(&message)) return take_state(*part);
      if (const auto* finish = std::get_if<Finish>(&message)) {
        attempt_.finish = *finish;
        return {};
      }
    }
    return tl::unexpected(link_->connections().error_for(message));
  }

  Result<> take_state(const StatePart& part) {
    if (part.bytes.size() > destination_.max_state_size - state_->bytes().size()) {
      abort_reason_ = Abort::Reason::kRefused;
      return fail(ErrorCode::kRefused,
                  fmt::format("the state is longer than the {} bytes that the receiver takes",
                              destination_.max_state_size));
    }
    return state_->append(part.bytes);
  }

  // Gets every thread, descriptor and buffer that postcopy needs, while the workload still runs at
  // the source.
  Result<> prepare_postcopy() {
    postcopy_stats_.emplace(VERBENA_TRY(memory::Placer::create(received_->regions())));
    outage_handler_ = VERBENA_TRY(memory::OutageFaultHandler::create(postcopy_stats_->placer()));
    postcopy_thread_.emplace([this] { return see_postcopy_through(); });
    return start_fetching();
  }

  Result<> start_fetching() {
    outage_handler_->set_active(false);
    fault_handler_ = VERBENA_TRY(
        FaultHandler::start(link_->connections(), waiter_, received_->regions(), *postcopy_stats_,
                            options_.timeout, link_->handover().is_committed()));
    postcopy_receiver_.emplace(link_->connections(), waiter_, received_->regions(),
                               *postcopy_stats_);
    return postcopy_receiver_->start(options_.timeout);
  }

  Result<> load() {
    if (attempt_.has_switched) {
      const SignalsBlocked blocked;
      VERBENA_TRY(received_->watch(postcopy_stats_->placer()));
    } else {
      received_->huge_pages().finish();
    }
    const Result<> loaded = destination_.load_state
                                ? guarded([&] { return destination_.load_state(state_->bytes()); })
                                : Result<>();
    if (attempt_.has_switched) signals_blocked_.emplace();
    // If the pager has failed, the hook may have met zeros, and its verdict is worth nothing.
    if (fault_handler_) VERBENA_TRY(link_->connections().blame_link(fault_handler_->health()));
    VERBENA_TRY(loaded);
    return waiter_.check_cancelled();
  }

  Result<> await_commit(std::uint32_t attempt) {
    ConnectionGroup& connections = link_->connections();
    // A sender that gave up during the load can never commit. Once Ready is said, it is awaited.
    if (const std::optional<Message> early = VERBENA_TRY(link_->next_message(Time()))) {
      return tl::unexpected(connections.error_for(*early));
    }
    if (!link_->handover().handle_loaded(attempt)) return violation("an attempt that is over");
    connections.send(Ready{attempt});
    std::optional<Message> message;
    while (!message) message = VERBENA_TRY(link_->next_message());
    const auto* commit = std::get_if<Commit>(&*message);
    if (commit == nullptr) return tl::unexpected(connections.error_for(*message));
    if (fault_handler_ && !fault_handler_->commit())
      return connections.blame_link(fault_handler_->health());
    if (!link_->handover().handle_commit(commit->attempt)) {
      return connections.lost(
          "it has left this link");  // And has asked, or the commit would count.
    }
    committed_ = Clock::now();
    paused_at_source_ = std::chrono::microseconds(
        std::min<std::uint64_t>(commit->paused_microseconds, std::uint64_t{1} << 50));
    return {};
  }

  // Returns the downtime.
  [[nodiscard]] Clock::duration resume(const Options& options) {
    const auto hook = [this] {
      try {
        if (destination_.resume) destination_.resume();
      } catch (const CommitRefusal& refusal) {
        refusal_ = refusal.error;
      }
    };
    call_resume(hook, options);
    return paused_at_source_ + (Clock::now() - committed_);
  }

  Result<> see_postcopy_through() {
    Result<> outcome = across_breaks([this] { return fetch_rest(); });
    // The caller's thread may be waiting for one of them, and would then never get the report.
    if (const std::uint64_t missing = outcome ? 0 : postcopy_stats_->placer().missing_pages()) {
      stats_.notice(fmt::format(
          "giving up on {} missing pages; a thread that touches one will wait for ever", missing));
    }
    return outcome;
  }

  Result<> fetch_rest() {
    if (!fault_handler_) {
      VERBENA_TRY(link_->welcome(welcome_));
      VERBENA_TRY(start_fetching());
    }
    ConnectionGroup& connections = link_->connections();
    for (Time deadline = Clock::now() + options_.timeout;
         postcopy_stats_->placer().missing_pages() != 0;) {
      const std::optional<Message> message = VERBENA_TRY(link_->next_message(deadline));
      if (const Offer* offer = message ? std::get_if<Offer>(&*message) : nullptr) {
        VERBENA_TRY(postcopy_receiver_->take(*offer));
      } else if (message) {
        return tl::unexpected(connections.error_for(*message));
      }
      VERBENA_TRY(postcopy_receiver_->acknowledge_landed());
      VERBENA_TRY(connections.blame_link(fault_handler_->health()));
      if (count_arrivals() || message) deadline = Clock::now() + options_.timeout;
      if (Clock::now() >= deadline) return connections.lost("no page came within the time-out");
    }
    if (const memory::Placer::Damage damage = postcopy_stats_->placer().damage();
        damage.pages != 0) {
      return fail(ErrorCode::kApplication,
                  fmt::format("the workload cannot go on at the receiver: {} of its pages {}",
                              damage.pages, damage.cause));
    }
    stats_.stop();
    link_->handover().handle_complete();
    leave_link();
    outage_handler_.reset();
    postcopy_stats_.reset();
    connections.send_last(summary_of(stats_.report()));
    return {};
  }

  // True if there were any.
  bool count_arrivals() {
    const Tally tally = postcopy_stats_->take_tally();
    if (tally.covered != 0) stats_.landed(tally);
    if (link_->handover().is_committed()) {
      stats_.report().pages.missing = postcopy_stats_->placer().missing_pages();
    }
    return tally.covered != 0;
  }

  Acceptor& acceptor_;
  const rdma::Waiter& waiter_;
  const Destination& destination_;
  const Options& options_ = acceptor_.options();
  Stats stats_{options_};
  Abort::Reason abort_reason_ = Abort::Reason::kFailed;
  Hello hello_;
  Welcome welcome_;
  Attempt attempt_;
  std::optional<StateBuffer> state_;
  // While pages are missing and the caller's thread runs the protocol. A handler that touched one
  // could otherwise wait for it while holding a lock that the pager needs.
  std::optional<SignalsBlocked> signals_blocked_;
  Time committed_;
  std::optional<Error> refusal_;  // By the resume hook.
  std::chrono::microseconds paused_at_source_{};

  // Made in this order as the migration gets that far, and destroyed in reverse.
  std::optional<IncomingSession> link_;
  std::optional<ReceivedPages> received_;
  std::optional<PostcopyStats> postcopy_stats_;
  std::unique_ptr<memory::OutageFaultHandler>
      outage_handler_;  // Active between one link's pager and the next.
  std::optional<PostcopyThread> postcopy_thread_;
  // These last as long as one link.
  std::optional<PrecopyReceiver> precopy_receiver_;
  std::unique_ptr<FaultHandler> fault_handler_;
  std::optional<PostcopyReceiver> postcopy_receiver_;
};

}  // namespace

Report receive(Acceptor& acceptor, const rdma::Waiter& waiter, PendingConnection sender,
               const Destination& destination) {
  return DestinationRole(acceptor, waiter, destination).run(sender);
}

}  // namespace verbena::migration
