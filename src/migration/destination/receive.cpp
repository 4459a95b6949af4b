// The destination's side of a migration, from the sender's arrival to the outcome.

#include <fmt/format.h>

#include "base/try.hpp"
#include "errors/guarded.hpp"
#include "migration/arguments.hpp"
#include "migration/destination/attempt.hpp"
#include "migration/destination/commit_refusal.hpp"
#include "migration/protocol/handover.hpp"
#include "migration/roles.hpp"
#include "migration/transfer/tallies.hpp"
#include "session/incoming_session.hpp"

namespace verbena::migration {
namespace {

class DestinationRole {
 public:
  DestinationRole(session::Acceptor& acceptor, const rdma::Waiter& waiter,
                  const Destination& destination)
      : acceptor_(acceptor), waiter_(waiter), destination_(destination) {}

  Report run(session::PendingConnection& sender) {
    Expected<> outcome = guarded([&] { return migrate(sender); });
    stats_.stop();
    if (!session_) return stats_.conclude(Status::kFailed, outcome);

    handover_->give_up();
    if (!handover_->is_complete() && session_->is_connected() &&
        handover_->may_abort(connections().backlog() != 0)) {
      connections().abort(outcome.error());
    }
    leave_connections();
    Status status = handover_->is_complete() ? Status::kCompleted : Status::kFailed;
    if (handover_->is_committed() && !handover_->is_complete()) {
      status = Status::kIncomplete;
      outcome.error().message = explain_incomplete(outcome.error());
      memory::Placer& placer = attempt_->postcopy()->placer();
      if (placer.missing_pages() != 0) placer.abandon();
    }
    session_->linger([this] { return handover_->may_be_asked(); });
    count_session(*session_, stats_.report());
    return stats_.conclude(status, outcome);
  }

 private:
  [[nodiscard]] session::ConnectionGroup& connections() const { return session_->connections(); }

  [[nodiscard]] bool knows_annexes() const {
    return (session_->terms().capabilities & session::kKnowsAnnexes) != 0;
  }

  Expected<std::optional<Message>> receive(Time until = Time::max()) {
    return decode_received(session_->receive(std::min(until, stats_.show_progress())));
  }

  std::string explain_incomplete(const Failure& cause) {
    std::uint64_t& missing = stats_.report().pages.missing;
    if (missing == 0) {
      missing = attempt_->postcopy()->placer().damage().pages;
      return cause.message;
    }
    const bool is_ours = cause.code == ErrorCode::kSystem || cause.code == ErrorCode::kApplication;
    return fmt::format("{} {} pages missing that only {} has ({}); the workload cannot go on here",
                       is_ours ? "this host has failed, with" : "the source is lost, with", missing,
                       is_ours ? "the source" : "it", cause.message);
  }

  Expected<> migrate(session::PendingConnection& sender) {
    open_session(sender);
    const Introduction& introduction = *sender.introduction.target<Introduction>();
    stats_.report().page_size = introduction.hello->page_size;
    if (Expected<> met = guarded([&] { return meet(introduction); }); !met) {
      met.error().cause = Cause::kRefusal;
      return met;
    }
    const bool has_precopy = introduction.hello->postcopy != Hello::Postcopy::kAtOnce;
    VERBENA_TRY(across_breaks([&] { return reach_commit(has_precopy); }));
    const Confirm confirm{attempt_->finished()->finish->attempt};
    Attempt::EndingInPostcopy* const ending = attempt_->ending_in_postcopy();
    return ending != nullptr ? run_in_postcopy(*ending, confirm) : run_whole(confirm);
  }

  void open_session(session::PendingConnection& sender) {
    const auto respond = [handover = handover_](const session::Greeting& greeting) {
      return handover->handle_greeting(greeting);
    };
    // Only the application can tell whether a workload that runs here should go on waiting.
    const auto report_outage = [this](const Failure& cause) {
      return handover_->is_committed() ? stats_.report_outage(cause) : std::nullopt;
    };
    session_.emplace(
        acceptor_, waiter_, sender, respond,
        session::Patience{[this] { return handover_->is_committed(); }, report_outage});
    stats_.report().security = session_->security();
    stats_.connected(connections().control(), sender.since);
  }

  Expected<> meet(const Introduction& sender) {
    const Hello& hello = *sender.hello;
    if (!destination_.place) return fail(ErrorCode::kRefused, "it takes only a QEMU's migration");
    VERBENA_TRY(check_size(sender.total_size, destination_.max_size));
    std::vector<RegionInfo> wanted;
    wanted.reserve(sender.regions.size());
    for (const RegionEntry& entry : sender.regions) wanted.push_back({entry.name, entry.size});
    const std::vector<DestinationRegion> places = VERBENA_TRY(destination_.place(wanted));
    received_.emplace(VERBENA_TRY(destination_regions(places, sender.regions, hello.page_size)),
                      places);
    const bool is_postcopy = hello.postcopy == Hello::Postcopy::kAtOnce;
    Welcome welcome{LanePool::suitable_count(is_postcopy), options_.pin_all || hello.pin_all};
    if (welcome.pin_all && !is_postcopy)
      VERBENA_TRY(check_pin_all(connections(), received_->regions()));
    if (hello.postcopy != Hello::Postcopy::kNever) {
      const Expected<> able = check_postcopy_destination(received_->regions(), sender.regions,
                                                         destination_, options_.mode);
      if (!able && is_postcopy) {
        return fail(able.error().code, "postcopy is not possible: " + able.error().message);
      }
      welcome.allows_postcopy = able.has_value();
      if (!able) welcome.obstacle = able.error().message.substr(0, kMaxErrorText);
    }
    const Wishes wishes{options_.compress, knows_annexes() && !is_postcopy
                                               ? LanePool::suitable_pushes(connections())
                                               : std::uint8_t{0}};
    if (options_.compress && !knows_annexes()) {
      stats_.notice("nothing is compressed, since the sender is too old; upgrade Verbena there");
    }
    setting_.emplace(*received_, stats_, wishes, std::move(welcome), destination_.max_state_size,
                     options_.timeout, [this] { return see_postcopy_through(); });
    return {};
  }

  Expected<> across_breaks(const std::function<Expected<>()>& work) {
    for (Expected<> outcome = guarded(work); !outcome; outcome = guarded(work)) {
      const Failure cause = session_->diagnose(outcome.error());
      if (!handover_->handle_failure(cause)) return tl::unexpected(cause);
      const bool has_advanced = stats_.take_advance();
      stats_.report().bytes.resent += leave_connections();
      session_->disconnect(cause, has_advanced);
      VERBENA_TRY(session_->reconnect());
    }
    return {};
  }

  // Returns the payload that was in flight. Only a committed postcopy outlasts this.
  std::uint64_t leave_connections() {
    if (!attempt_) return 0;
    PostcopyReceiver* const postcopy = attempt_->postcopy();
    std::uint64_t in_flight = postcopy != nullptr ? postcopy->detach() : 0;
    if (attempt_->precopy() != nullptr) in_flight = attempt_->precopy()->payload_in_flight();
    if (!handover_->is_committed()) stats_.resumed();
    if (postcopy != nullptr && handover_->is_committed() && !handover_->is_complete()) {
      stats_.report().pages.missing = postcopy->placer().missing_pages();
      postcopy->cover_outage();
    } else {
      attempt_.reset();
    }
    return in_flight;
  }

  Expected<> welcome() {
    std::vector<session::Bytes> messages;
    if (knows_annexes()) messages.push_back(encode(setting_->wishes));
    messages.push_back(encode(setting_->welcome));
    return session_->welcome(std::move(messages), setting_->welcome.lanes);
  }

  Expected<> reach_commit(bool has_precopy) {
    VERBENA_TRY(welcome());
    attempt_.emplace(*setting_, connections());
    if (has_precopy) VERBENA_TRY(attempt_->begin_precopy());
    while (attempt_->finished() == nullptr) {
      const std::optional<Message> message = VERBENA_TRY(receive());
      VERBENA_TRY(attempt_->advance(message));
    }
    const Attempt::Ending& ending = *attempt_->finished();
    Attempt::EndingInPostcopy* const in_postcopy = attempt_->ending_in_postcopy();
    if (ending.finish->state_size != ending.state.bytes().size() ||
        (in_postcopy == nullptr && !received_->is_whole())) {
      return violation("only part of the workload");
    }
    if (in_postcopy == nullptr) received_->huge_pages().finish();
    VERBENA_TRY(in_postcopy != nullptr ? load_in_postcopy(*in_postcopy) : load(ending));
    VERBENA_TRY(waiter_.check_cancelled());
    return await_commit(ending.finish->attempt);
  }

  Expected<> load(const Attempt::Ending& ending) {
    if (!destination_.load_state) return {};
    return to_expected(guarded([&] { return destination_.load_state(ending.state.bytes()); }));
  }

  Expected<> load_in_postcopy(Attempt::EndingInPostcopy& ending) {
    ending.signals_blocked.emplace();
    VERBENA_TRY(received_->watch(ending.receiver->placer()));
    ending.signals_blocked.reset();
    Expected<> loaded = load(ending);
    ending.signals_blocked.emplace();
    // If the fault handler has failed, the hook may have met zeros, and its verdict is worth
    // nothing.
    VERBENA_TRY(ending.receiver->fault_handler().health());
    return loaded;
  }

  Expected<> await_commit(std::uint32_t attempt) {
    // A sender that gave up during the load can never commit. Once Ready is said, it is awaited.
    if (VERBENA_TRY(receive(Time()))) return out_of_turn();
    if (!handover_->handle_loaded(attempt)) return violation("an attempt that is over");
    connections().send_on_return_path(encode(Ready{attempt}));
    std::optional<Message> message;
    while (!message) message = VERBENA_TRY(receive());
    const auto* commit = std::get_if<Commit>(&*message);
    if (commit == nullptr) return out_of_turn();
    if (PostcopyReceiver* postcopy = attempt_->postcopy())
      VERBENA_TRY(postcopy->fault_handler().commit());
    // It has asked on a new connection, or the commit would count.
    if (!handover_->handle_commit(commit->attempt))
      return connection_failure("it has left this link");
    pause_began_ = Clock::now() - std::chrono::microseconds(std::min<std::uint64_t>(
                                      commit->paused_microseconds, std::uint64_t{1} << 50));
    return {};
  }

  Expected<> run_whole(const Confirm& confirm) {
    std::optional<Error> refusal;
    const auto resume = [&] {
      try {
        if (destination_.resume) destination_.resume();
      } catch (const CommitRefusal& thrown) {
        refusal = thrown.error;
      }
    };
    call_resume(resume, options_);
    if (refusal) {
      handover_->handle_refusal(confirm.attempt);
      return tl::unexpected(*refusal);
    }
    handover_->handle_complete();
    stats_.report().downtime = Clock::now() - pause_began_;
    stats_.stop();
    connections().send_last(encode(confirm));
    return {};
  }

  Expected<> run_in_postcopy(Attempt::EndingInPostcopy& ending, const Confirm& confirm) {
    // From here on an Abort must not pass for a refusal of the commit, so this goes first. And the
    // hook may wait for pages, so another thread sees to them.
    connections().send(encode(confirm));
    stats_.begin_postcopy(ending.receiver->placer().missing_pages() * memory::page_size());
    ending.signals_blocked.reset();
    ending.receiver->thread().begin();
    std::string complaint;  // The statistics and the other hooks are that thread's meanwhile.
    call_resume(destination_.resume,
                {.on_log = [&](const std::string& text) { complaint = text; }});
    const Clock::duration downtime = Clock::now() - pause_began_;
    Expected<> outcome = ending.receiver->thread().finish();
    stats_.report().downtime = downtime;
    if (!complaint.empty()) stats_.notice(complaint);
    return outcome;
  }

  Expected<> see_postcopy_through() {
    PostcopyReceiver& postcopy = *attempt_->postcopy();
    Expected<> outcome = across_breaks([&] { return fetch_rest(postcopy); });
    // The caller's thread may be waiting for one of them, and would then never get the report.
    if (const std::uint64_t missing = outcome ? 0 : postcopy.placer().missing_pages()) {
      stats_.notice(fmt::format(
          "giving up on {} missing pages; a thread that touches one will wait for ever", missing));
    }
    if (!outcome) return outcome;
    stats_.stop();
    handover_->handle_complete();
    postcopy.release();
    stats_.report().pages.missing = 0;
    connections().send_last(encode(summary_of(stats_.report())));
    return {};
  }

  Expected<> fetch_rest(PostcopyReceiver& postcopy) {
    if (!postcopy.is_attached()) {
      VERBENA_TRY(welcome());
      VERBENA_TRY(postcopy.attach(connections(), true));
    }
    for (Time deadline = Clock::now() + options_.timeout; postcopy.placer().missing_pages() != 0;) {
      const std::optional<Message> message = VERBENA_TRY(receive(deadline));
      if (const Offer* offer = message ? std::get_if<Offer>(&*message) : nullptr) {
        VERBENA_TRY(postcopy.take(*offer));
      } else if (message) {
        return out_of_turn();
      }
      if (VERBENA_TRY(postcopy.poll()) || message) deadline = Clock::now() + options_.timeout;
      if (Clock::now() >= deadline) return connection_failure("no page came within the time-out");
    }
    const memory::Placer::Damage damage = postcopy.placer().damage();
    if (damage.pages == 0) return {};
    return fail(ErrorCode::kApplication,
                fmt::format("the workload cannot go on at the receiver: {} of its pages {}",
                            damage.pages, damage.cause));
  }

  session::Acceptor& acceptor_;
  const rdma::Waiter& waiter_;
  const Destination& destination_;
  const Options& options_ = acceptor_.options();
  Stats stats_{options_};
  // The acceptor keeps it after the end, to answer a source that asks late.
  const std::shared_ptr<DestinationHandover> handover_ = std::make_shared<DestinationHandover>();
  Time pause_began_;  // On this host's clock.

  // Made in this order as the migration gets that far, and destroyed in reverse.
  std::optional<session::IncomingSession> session_;
  std::optional<ReceivedPages> received_;
  std::optional<Attempt::Setting> setting_;
  std::optional<Attempt> attempt_;
};

}  // namespace

Report receive(session::Acceptor& acceptor, const rdma::Waiter& waiter,
               session::PendingConnection sender, const Destination& destination) {
  return DestinationRole(acceptor, waiter, destination).run(sender);
}

}  // namespace verbena::migration
