// The source's side of a migration, from the arguments to the outcome.

#include <fmt/format.h>

#include "base/text.hpp"
#include "base/try.hpp"
#include "errors/guarded.hpp"
#include "migration/arguments.hpp"
#include "migration/protocol/handover.hpp"
#include "migration/roles.hpp"
#include "migration/source/postcopy_sender.hpp"
#include "migration/source/precopy_rounds.hpp"
#include "migration/source/switchover.hpp"
#include "migration/transfer/tallies.hpp"
#include "session/outgoing_session.hpp"
#include "session/reconnection.hpp"
#include "verbena/source.hpp"

namespace verbena::migration {
namespace {

class SourceRole {
 public:
  SourceRole(const Source& source, SendOptions options)
      : source_(source), options_(std::move(options)) {}

  Report run(std::string_view address) {
    return conclude(guarded([&] { return migrate(address); }));
  }

 private:
  using State = SourceHandover::State;

  Result<> migrate(std::string_view address) {
    VERBENA_TRY(connect(address));
    introduce();
    while (handover_.state() != State::kReleased) {
      const Result<> outcome = guarded([&] { return work_on_link(); });
      if (!outcome) VERBENA_TRY(recover(connections_->cause_of(outcome.error())));
    }
    return {};
  }

  // What can fail without the receiver does so before it is disturbed.
  Result<> connect(std::string_view address) {
    stats_.report().page_size = memory::page_size();
    regions_ = VERBENA_TRY(source_regions(source_.regions));
    if (const Result<> able = check_postcopy_source(regions_); !able && mode_ != Mode::kPrecopy) {
      if (mode_ == Mode::kPostcopy) {
        return fail(able.error().code, "postcopy is not possible: " + able.error().message);
      }
      keep_to_precopy(able.error().message);
    }
    is_switching_ = mode_ == Mode::kPostcopy;
    tracker_.emplace(VERBENA_TRY(memory::Tracker::create(
        source_, regions_, is_switching_ ? Tracking::kNone : source_.tracking)));
    stats_.report().tracker = tracker_->name();
    precopy_.emplace(*tracker_, regions_, stats_, source_, options_);
    // Now, while an adapter has pinned nothing for this migration that could hide a small pin.
    VERBENA_TRY(precopy_->look_for_pins());
    waiter_ = VERBENA_TRY(rdma::Waiter::create(options_.cancel));
    past_cancel_ = VERBENA_TRY(rdma::Waiter::create({}));
    VERBENA_TRY(waiter_->check_cancelled());
    session_.emplace(*waiter_, options_);
    connections_ = VERBENA_TRY(session_->open(address));
    stats_.report().security = session_->security();
    stats_.connected(connections_->control(), session_->opened());
    return {};
  }

  void keep_to_precopy(std::string_view why) {
    mode_ = Mode::kPrecopy;
    stats_.notice(fmt::format("keeping to precopy: {}", printable(why)));
  }

  void introduce() {
    using enum Hello::Postcopy;
    connections_->send(Hello{.page_size = static_cast<std::uint32_t>(memory::page_size()),
                             .region_count = static_cast<std::uint32_t>(regions_.size()),
                             .pin_all = options_.pin_all,
                             .postcopy = mode_ == Mode::kPrecopy ? kNever
                                         : mode_ == Mode::kAuto  ? kIfNeeded
                                                                 : kAtOnce});
    Regions list;
    for (std::size_t i = 0; i < regions_.size(); ++i) {
      const memory::PageGrid& grid = regions_[i].grid;
      list.entries.push_back({source_.regions[i].name, grid.size,
                              static_cast<std::uint32_t>(grid.skew),
                              static_cast<std::uint32_t>(regions_[i].granule_pages())});
      if (list.entries.size() == kMaxRegionsPerMessage || i + 1 == regions_.size()) {
        connections_->send(std::exchange(list, {}));
      }
    }
  }

  Result<> work_on_link() {
    const Welcome welcome = VERBENA_TRY(await_welcome());
    if (mode_ == Mode::kAuto && !welcome.allows_postcopy) keep_to_precopy(welcome.obstacle);
    VERBENA_TRY(connections_->blame_link(session_->widen(*connections_, welcome.lanes)));
    const bool pin_all = options_.pin_all || welcome.pin_all;
    if (handover_.state() == State::kOwner) VERBENA_TRY(hand_over(pin_all));
    return handover_.state() == State::kServing ? supply(pin_all) : Result<>();
  }

  Result<Welcome> await_welcome() {
    std::optional<Message> answer;
    while (!answer) {
      if (!handover_.is_waiting()) VERBENA_TRY(waiter_->check_cancelled());
      answer = VERBENA_TRY(connections_->receive());
    }
    if (const auto* welcome = std::get_if<Welcome>(&*answer)) return *welcome;
    return tl::unexpected(connections_->error_for(*answer));
  }

  Result<> hand_over(bool pin_all) {
    if (pin_all) VERBENA_TRY(check_pin_all(*connections_, regions_));
    precopy_sender_.emplace(*connections_, *waiter_, stats_, *tracker_, regions_,
                            options_.max_bandwidth);
    if (mode_ != Mode::kPostcopy) VERBENA_TRY(tracker_->collect());
    if (!is_switching_) {
      VERBENA_TRY(precopy_sender_->prepare(pin_all));
      is_switching_ = !VERBENA_TRY(precopy_->converge(*precopy_sender_, mode_ == Mode::kAuto));
    }
    std::optional<Switchover> switchover;
    if (is_switching_) {
      stats_.report().mode = Mode::kPostcopy;
      // A new one, so that a device that pins has its locked memory back.
      precopy_sender_.emplace(*connections_, *waiter_, stats_, *tracker_, regions_,
                              options_.max_bandwidth);
      VERBENA_TRY(make_postcopy_sender());
      VERBENA_TRY(
          switchover.emplace(*connections_, *precopy_sender_, *tracker_, regions_).before_pause());
    }

    VERBENA_TRY(pause());
    // The state is saved first, in case saving it writes to a region.
    std::vector<std::byte> state;
    if (source_.save_state) state = VERBENA_TRY(source_.save_state());
    VERBENA_TRY(switchover ? switchover->during_pause() : precopy_->offer_rest(*precopy_sender_));
    VERBENA_TRY(precopy_sender_->send_state(state));
    connections_->send(Finish{handover_.attempt(), state.size()});
    VERBENA_TRY(commit());
    return await_confirmation();
  }

  Result<> pause() {
    VERBENA_TRY(waiter_->check_cancelled());
    stats_.paused();
    if (source_.pause) VERBENA_TRY(source_.pause());
    is_paused_ = true;
    handover_.handle_paused();
    return {};
  }

  void resume() {
    if (!std::exchange(is_paused_, false)) return;
    call_resume(source_.resume, options_);
    stats_.report().downtime = stats_.time_paused();
    stats_.resumed();
  }

  // From the end of the state on. The hooks at the destination may touch pages meanwhile.
  Result<std::optional<Message>> receive(Time until) {
    return postcopy_sender_ ? postcopy_sender_->serve(until) : connections_->receive(until);
  }

  // Heartbeats show only that the receiver lives. One that is stuck in its hook must not keep a
  // workload paused for ever; with nothing to pause, as when a file is synced, it may take its
  // time.
  Result<Message> await_load() {
    VERBENA_TRY(precopy_sender_->end_round());
    const Time deadline = source_.pause ? Clock::now() + options_.timeout : Time::max();
    for (bool is_last_look = false; !is_last_look;) {
      is_last_look = Clock::now() >= deadline;
      VERBENA_TRY(waiter_->check_cancelled());
      if (std::optional<Message> message = VERBENA_TRY(receive(deadline))) return *message;
    }
    return fail(ErrorCode::kTimedOut,
                fmt::format("timed out: the receiver has not loaded the state after {}; see what "
                            "holds it up, or allow a longer time-out",
                            duration_text(options_.timeout)));
  }

  Result<> commit() {
    const Message message = VERBENA_TRY(await_load());
    VERBENA_TRY(waiter_->check_cancelled());
    const auto* ready = std::get_if<Ready>(&message);
    if (ready == nullptr || !handover_.handle_ready(ready->attempt)) {
      return tl::unexpected(connections_->error_for(message));
    }
    const auto paused = std::chrono::ceil<std::chrono::microseconds>(stats_.time_paused());
    connections_->send(Commit{ready->attempt, static_cast<std::uint64_t>(paused.count())});
    return {};
  }

  // A cancel can undo nothing now. In precopy it shortens the wait; postcopy must go on.
  Result<> await_confirmation() {
    Time deadline = Time::max();
    std::optional<Message> message;
    while (!message) {
      if (!postcopy_sender_ && !waiter_->check_cancelled()) {
        deadline = std::min(deadline, Clock::now() + Reconnection::kCancelGrace);
        if (Clock::now() >= deadline) return waiter_->check_cancelled();
      }
      message = VERBENA_TRY(receive(deadline));
    }
    if (const auto* confirm = std::get_if<Confirm>(&*message)) {
      handover_.handle_answer(confirm->attempt,
                              postcopy_sender_ ? Answer::kCommitted : Answer::kCompleted);
    } else if (std::holds_alternative<Abort>(*message)) {
      handover_.handle_answer(handover_.attempt(), Answer::kNotCommitted);
    }
    if (handover_.state() < State::kServing)
      return tl::unexpected(connections_->error_for(*message));
    note_downtime();
    return {};
  }

  void note_downtime() {
    if (std::exchange(is_paused_, false)) stats_.report().downtime = stats_.time_paused();
  }

  Result<> make_postcopy_sender() {
    return postcopy_sender_
        .emplace(*connections_, stats_, *tracker_, regions_, options_.max_bandwidth)
        .prepare();
  }

  Result<> supply(bool pin_all) {
    if (!postcopy_sender_) VERBENA_TRY(make_postcopy_sender());
    VERBENA_TRY(postcopy_sender_->start_streaming(pin_all, stats_.report().reconnections != 0));
    std::optional<Message> message;
    while (!message) message = VERBENA_TRY(postcopy_sender_->serve(Time::max()));
    const auto* complete = std::get_if<Complete>(&*message);
    if (complete == nullptr) return tl::unexpected(connections_->error_for(*message));
    take_summary(*complete, stats_.report());
    handover_.handle_answer(handover_.attempt(), Answer::kCompleted);
    return {};
  }

  // Fails unless the link is back, or the outcome is known without it. Once the workload is given
  // up, this end's own failures are treated as a break too: only the receiver can settle it, and a
  // shortage may pass.
  Result<> recover(Error cause) {
    const std::optional<Reconnection::Break> broken = connections_->find_break(cause);
    const bool must_ask = handover_.state() == State::kConfirming &&
                          !connections_->has_peer_aborted() && cause.code != ErrorCode::kCancelled;
    const bool is_short = handover_.state() == State::kServing && cause.code == ErrorCode::kSystem;
    if (!broken && !must_ask && !is_short) return tl::unexpected(cause);
    handover_.handle_break();
    if (handover_.state() == State::kOwner) resume();
    leave_link();
    reconnection_.handle_break(broken.value_or(Reconnection::Break{Clock::now()}), has_gained(),
                               Clock::now());
    stats_.link_broke(cause);

    if (is_short) waiter_->wait({}, Clock::now() + Reconnection::kRestAfterShortage);
    while (!connections_ && handover_.state() != State::kReleased) {
      const bool is_cancelled = !waiter_->check_cancelled();
      if (is_cancelled && !handover_.is_waiting()) return waiter_->check_cancelled();
      if (is_cancelled) reconnection_.handle_cancel(Clock::now());
      if (Clock::now() >= reconnection_.deadline() && (is_cancelled || !hold_on(cause))) {
        return tl::unexpected(cause);
      }
      if (!try_link(is_cancelled ? *past_cancel_ : *waiter_, cause)) return tl::unexpected(cause);
    }
    if (connections_) stats_.link_restored();
    link_began_ = Clock::now();
    return {};
  }

  // Pages that are dirtied again as fast as short-lived links move them are no progress.
  bool has_gained() {
    const std::uint64_t owed = tracker_->dirty_pages();
    const bool is_new_low = owed < std::exchange(least_owed_, std::min(least_owed_, owed));
    return stats_.take_advance() && (is_new_low || handover_.state() != State::kOwner ||
                                     Clock::now() - link_began_ > options_.timeout);
  }

  void leave_link() {
    if (precopy_sender_) stats_.report().bytes.resent += precopy_sender_->take_back();
    if (postcopy_sender_) stats_.report().bytes.resent += postcopy_sender_->take_back();
    postcopy_sender_.reset();
    precopy_sender_.reset();
    stats_.report().bytes.control += connections_->bytes_carried();
    connections_.reset();
  }

  // False if the receiver no longer knows the migration. A shortage here becomes the `cause`.
  bool try_link(const rdma::Waiter& waiter, Error& cause) {
    const Time end = reconnection_.end_of_try(Clock::now());
    const Result<Answer> answer = guarded([&] {
      return handover_.state() == State::kAsking ? session_->ask(handover_.attempt(), waiter, end)
                                                 : session_->reopen(connections_, waiter, end);
    });
    if (!answer && answer.error().code != ErrorCode::kUnreachable) {
      reconnection_.handle_doubt_of_death();
    }
    if (!answer && answer.error().code == ErrorCode::kSystem && cause.code != ErrorCode::kSystem) {
      stats_.link_broke(cause = answer.error());
    }
    if (!answer || answer == Answer::kBusy) {
      waiter.wait({}, reconnection_.handle_failed_try(Clock::now()));
      return true;
    }
    handover_.handle_answer(handover_.attempt(), *answer);
    if (handover_.state() == State::kOwner) resume();
    if (handover_.state() >= State::kServing) note_downtime();
    return answer != Answer::kUnknownMigration && answer != Answer::kOtherVersion;
  }

  // Only the application can tell whether a workload that may need us is worth waiting for.
  bool hold_on(const Error& cause) {
    if (!is_switching_ || !handover_.is_waiting()) return false;
    stats_.report().pages.missing = tracker_->dirty_pages();
    const std::optional<std::string> address = stats_.report_outage(cause);
    if (!address) return false;
    if (!address->empty()) {
      const Result<> turned = session_->turn_to(*address);
      if (!turned) stats_.notice(turned.error().message);
    }
    reconnection_.handle_extension(Clock::now());
    return true;
  }

  Report conclude(Result<> outcome) {
    const bool was_serving = handover_.state() == State::kServing;
    handover_.give_up();
    if (handover_.state() == State::kOwner) resume();
    if (precopy_) precopy_->lift_throttle();
    note_downtime();
    stats_.stop();
    if (tracker_) stats_.report().verification = tracker_->verified();

    Status status = Status::kCompleted;
    if (handover_.state() == State::kReleased) {
      stats_.report().pages.missing = 0;
      if (connections_) connections_->send_last(Close{});
      if (connections_) connections_->flush();
    } else if (handover_.state() == State::kOwner) {
      status = Status::kFailed;
      if (connections_) outcome = tl::unexpected(connections_->fail_with(outcome.error()));
    } else {
      status = Status::kInDoubt;
      outcome.error().message = fmt::format(
          was_serving
              ? fmt::runtime(
                    "in doubt: the workload began to run at the receiver, which may lack "
                    "pages ({}); it is paused here and whole as of the handover, so resume "
                    "it only if it does not run at the receiver")
              : fmt::runtime("in doubt: the handover was committed but not confirmed ({}); the "
                             "workload is paused and whole here, so resume it only if it does not "
                             "run at the receiver"),
          outcome.error().message);
    }
    if (connections_) stats_.report().bytes.control += connections_->bytes_carried();
    return stats_.conclude(status, outcome);
  }

  const Source& source_;
  const SendOptions options_;
  Stats stats_{options_};
  SourceHandover handover_;
  Reconnection reconnection_{options_.timeout};
  Time link_began_ = Clock::now();
  std::uint64_t least_owed_ = UINT64_MAX;  // At any break.
  Mode mode_ = options_.mode;
  bool is_switching_ = false;  // To postcopy; there is no way back.
  bool is_paused_ = false;     // And the outcome of the pause not yet known.

  // Made in this order as the migration gets that far, and destroyed in reverse.
  std::vector<memory::Region> regions_;
  std::optional<memory::Tracker> tracker_;
  std::optional<PrecopyRounds> precopy_;
  std::unique_ptr<rdma::Waiter> waiter_;
  std::unique_ptr<rdma::Waiter> past_cancel_;  // For asking after a cancel what the outcome was.
  std::optional<OutgoingSession> session_;
  // These last as long as one link.
  std::unique_ptr<ConnectionGroup> connections_;
  std::optional<PrecopySender> precopy_sender_;
  std::optional<PostcopySender> postcopy_sender_;
};

}  // namespace

Report send(const Source& source, std::string_view address, const SendOptions& options) {
  return SourceRole(source, options).run(address);
}

}  // namespace verbena::migration
