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
#include "migration/source/state_sender.hpp"
#include "migration/source/switchover.hpp"
#include "migration/transfer/tallies.hpp"
#include "session/outgoing_session.hpp"
#include "verbena/source.hpp"

namespace verbena::migration {
namespace {

class SourceRole {
 public:
  SourceRole(const Source& source, SendOptions options, std::string_view label)
      : source_(source), options_(std::move(options)), label_(label) {}

  Report run(std::string_view address) {
    return conclude(guarded([&] { return migrate(address); }));
  }

 private:
  using Handover = SourceHandover;
  // kAuto turns into kPrecopy if either end cannot do postcopy, or into kSwitch for good. In
  // Mode::kPrecopy, it is only for a Steering that asks for the switch.
  enum class Plan { kPrecopy, kAuto, kSwitch, kPostcopy };

  Expected<> migrate(std::string_view address) {
    VERBENA_TRY(connect(address));
    introduce();
    while (!handover_.is_over()) {
      const Expected<> outcome = guarded([&] { return work_on_connections(); });
      if (!outcome) VERBENA_TRY(recover(connections().diagnose(outcome.error())));
    }
    return {};
  }

  [[nodiscard]] session::ConnectionGroup& connections() const { return session_->connections(); }
  void tell(const Message& message) const { connections().send(encode(message)); }
  [[nodiscard]] bool knows_annexes() const {
    return (session_->terms().capabilities & session::kKnowsAnnexes) != 0;
  }
  [[nodiscard]] bool ends_in_postcopy() const { return plan_ >= Plan::kSwitch; }

  // What can fail without the receiver does so before it is disturbed.
  Expected<> connect(std::string_view address) {
    stats_.report().page_size = memory::page_size();
    regions_ = VERBENA_TRY(source_regions(source_.regions));
    if (const Expected<> able = check_postcopy_source(regions_); !able && plan_ != Plan::kPrecopy) {
      if (plan_ == Plan::kPostcopy) {
        return fail(able.error().code, "postcopy is not possible: " + able.error().message);
      }
      keep_to_precopy(able.error().message);
    }
    tracker_.emplace(VERBENA_TRY(memory::Tracker::create(
        source_, regions_, plan_ == Plan::kPostcopy ? Tracking::kNone : source_.tracking)));
    stats_.report().tracker = tracker_->name();
    rounds_.emplace(*tracker_, regions_, stats_, source_, options_);
    // Now, while an adapter has pinned nothing for this migration that could hide a small pin.
    VERBENA_TRY(rounds_->look_for_pins());
    waiter_ = VERBENA_TRY(rdma::Waiter::create(options_.cancel));
    VERBENA_TRY(waiter_->check_cancelled());
    session_.emplace(*waiter_, options_,
                     session::Patience{[this] { return handover_.awaits_outcome(); },
                                       std::bind_front(&SourceRole::report_outage, this)});
    VERBENA_TRY(session_->open(address));
    stats_.report().security = session_->security();
    stats_.connected(connections().control(), session_->opened());
    if (options_.compress && !knows_annexes()) {
      stats_.notice("nothing is compressed, since the receiver is too old; upgrade Verbena there");
    }
    return {};
  }

  void keep_to_precopy(std::string_view why) {
    plan_ = Plan::kPrecopy;
    postcopy_obstacle_ = printable(why);
    if (options_.mode == Mode::kAuto) stats_.notice("keeping to precopy: " + *postcopy_obstacle_);
  }

  void introduce() {
    using enum Hello::Postcopy;
    if (!label_.empty() && (session_->terms().capabilities & session::kKnowsLabels) != 0) {
      tell(Label{std::string(label_.substr(0, kMaxNameSize))});
    }
    tell(Hello{.page_size = static_cast<std::uint32_t>(memory::page_size()),
               .region_count = static_cast<std::uint32_t>(regions_.size()),
               .pin_all = options_.pin_all,
               .postcopy = plan_ == Plan::kPrecopy ? kNever
                           : plan_ == Plan::kAuto  ? kIfNeeded
                                                   : kAtOnce});
    Regions list;
    for (std::size_t i = 0; i < regions_.size(); ++i) {
      const memory::PageGrid& grid = regions_[i].grid;
      list.entries.push_back({source_.regions[i].name, grid.size,
                              static_cast<std::uint32_t>(grid.skew),
                              static_cast<std::uint32_t>(regions_[i].granule_pages())});
      if (list.entries.size() == kMaxRegionsPerMessage || i + 1 == regions_.size()) {
        tell(std::exchange(list, {}));
      }
    }
  }

  Expected<> work_on_connections() {
    if (knows_annexes()) {
      const Wishes wishes = VERBENA_TRY(await<Wishes>());
      terms_ = {.compresses = options_.compress || wishes.compress,
                .may_enclose = true,
                .pushes = std::min(wishes.pushes, session::kMaxLaneSends)};
    }
    const Welcome welcome = VERBENA_TRY(await<Welcome>());
    if (plan_ == Plan::kAuto && !welcome.allows_postcopy) keep_to_precopy(welcome.obstacle);
    VERBENA_TRY(session_->widen(welcome.lanes));
    const bool pin_all = options_.pin_all || welcome.pin_all;
    if (handover_.is<Handover::Running>()) VERBENA_TRY(hand_over(pin_all));
    return handover_.is<Handover::Serving>() ? serve(pin_all) : Expected<>();
  }

  template <class Wanted>
  Expected<Wanted> await() {
    std::optional<Message> answer;
    while (!answer) {
      if (!handover_.awaits_outcome()) VERBENA_TRY(waiter_->check_cancelled());
      answer = VERBENA_TRY(receive(Time::max()));
    }
    if (const auto* wanted = std::get_if<Wanted>(&*answer)) return *wanted;
    return out_of_turn();
  }

  // A postcopy sender serves meanwhile, since even the destination's hooks may touch pages.
  Expected<std::optional<Message>> receive(Time until) {
    if (postcopy_sender_) return postcopy_sender_->serve(until);
    return decode_received(connections().receive(until));
  }

  Expected<> hand_over(bool pin_all) {
    if (pin_all) VERBENA_TRY(check_pin_all(connections(), regions_));
    make_precopy_sender();
    if (plan_ != Plan::kPostcopy) VERBENA_TRY(tracker_->collect());
    if (!ends_in_postcopy()) {
      VERBENA_TRY(precopy_sender_->prepare(pin_all));
      if (!VERBENA_TRY(rounds_->converge(*precopy_sender_, postcopy_obstacle_)))
        plan_ = Plan::kSwitch;
    }
    std::optional<Switchover> switchover;
    if (ends_in_postcopy()) {
      stats_.report().mode = Mode::kPostcopy;
      make_precopy_sender();  // A new one, so that a device that pins has its locked memory back.
      VERBENA_TRY(make_postcopy_sender());
      VERBENA_TRY(
          switchover.emplace(connections(), *precopy_sender_, *tracker_, regions_).before_pause());
    }

    VERBENA_TRY(pause());
    // The state is saved first, in case saving it writes to a region.
    if (source_.save_state) state_ = VERBENA_TRY(source_.save_state());
    VERBENA_TRY(switchover ? switchover->during_pause() : rounds_->offer_rest(*precopy_sender_));
    OfferWindow& window = switchover ? postcopy_sender_->window() : precopy_sender_->window();
    // Offers would leave it as unprotected as the pages.
    const bool may_offer = knows_annexes() && session_->security() != Security::kAuthenticated;
    VERBENA_TRY(send_state(connections(), window, state_, may_offer));
    tell(Finish{handover_.attempt(), state_.size()});
    const Message ready = VERBENA_TRY(await_load());
    VERBENA_TRY(waiter_->check_cancelled());
    VERBENA_TRY(take(ready));
    return take(VERBENA_TRY(await_confirmation()));
  }

  void make_precopy_sender() {
    precopy_sender_.emplace(connections(), stats_, *tracker_, regions_, options_, terms_);
  }

  Expected<> make_postcopy_sender() {
    return postcopy_sender_.emplace(connections(), stats_, *tracker_, regions_, options_, terms_)
        .prepare();
  }

  Expected<> pause() {
    VERBENA_TRY(waiter_->check_cancelled());
    stats_.paused();
    if (source_.pause) VERBENA_TRY(source_.pause());
    handover_.handle_paused(ends_in_postcopy() ? Mode::kPostcopy : Mode::kPrecopy);
    return {};
  }

  Expected<> take(const Message& message) {
    act(VERBENA_TRY(handover_.handle_message(message)));
    return {};
  }

  void act(Handover::Action action) {
    using enum Handover::Action;
    if (action == kNone) return;
    if (action == kSendCommit) {
      const auto paused = std::chrono::ceil<std::chrono::microseconds>(stats_.time_paused());
      return tell(Commit{handover_.attempt(), static_cast<std::uint64_t>(paused.count())});
    }
    if (action == kResume) call_resume(source_.resume, options_);
    stats_.report().downtime = stats_.time_paused();
    if (action == kResume) stats_.resumed();
  }

  // Heartbeats show only that the receiver lives. One that is stuck in its hook must not keep a
  // workload paused for ever; with nothing to pause, as when a file is synced, it may take its
  // time.
  Expected<Message> await_load() {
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

  // A cancel can undo nothing now. In precopy it shortens the wait; postcopy must go on.
  Expected<Message> await_confirmation() {
    for (Time deadline = Time::max();;) {
      if (const Expected<> going = waiter_->check_cancelled(); !going && !ends_in_postcopy()) {
        deadline = std::min(deadline, Clock::now() + session::Reconnection::kCancelGrace);
        if (Clock::now() >= deadline) return tl::unexpected(going.error());
      }
      if (std::optional<Message> message = VERBENA_TRY(receive(deadline))) return *message;
    }
  }

  Expected<> serve(bool pin_all) {
    if (!postcopy_sender_) VERBENA_TRY(make_postcopy_sender());
    VERBENA_TRY(postcopy_sender_->start_streaming(pin_all, session_->reconnections() != 0));
    std::optional<Message> message;
    while (!message) message = VERBENA_TRY(receive(Time::max()));
    VERBENA_TRY(take(*message));
    take_summary(std::get<Complete>(*message), stats_.report());
    // The summary stands for the acknowledgements of the last offers.
    stats_.report().bytes.saved += postcopy_sender_->saved_in_flight();
    return {};
  }

  // Fails unless there are new connections, or the outcome is known without them.
  Expected<> recover(const Failure& cause) {
    act(handover_.handle_failure(cause));
    if (handover_.is_over()) return tl::unexpected(cause);
    if (precopy_sender_) stats_.report().bytes.resent += precopy_sender_->take_back();
    if (postcopy_sender_) stats_.report().bytes.resent += postcopy_sender_->take_back();
    postcopy_sender_.reset();
    precopy_sender_.reset();
    state_ = std::vector<std::byte>();
    session_->disconnect(cause, has_gained());
    while (!session_->is_connected() && !handover_.is_over()) {
      const bool asks = handover_.is<Handover::Asking>();
      act(handover_.handle_answer(
          VERBENA_TRY(asks ? session_->ask(handover_.attempt()) : session_->reconnect())));
    }
    last_connected_ = Clock::now();
    return {};
  }

  // Pages that are dirtied again as fast as short-lived connections move them are no progress.
  bool has_gained() {
    const std::uint64_t owed = tracker_->dirty_pages();
    const bool is_new_low = owed < std::exchange(least_owed_, std::min(least_owed_, owed));
    return stats_.take_advance() && (is_new_low || !handover_.is<Handover::Running>() ||
                                     Clock::now() - last_connected_ > options_.timeout);
  }

  // Only the application can tell whether a workload that may need us is worth waiting for.
  std::optional<std::string> report_outage(const Failure& cause) {
    if (!ends_in_postcopy() || !handover_.awaits_outcome()) return std::nullopt;
    stats_.report().pages.missing = tracker_->dirty_pages();
    return stats_.report_outage(cause);
  }

  Report conclude(Expected<> outcome) {
    act(handover_.give_up());
    if (rounds_) rounds_->lift_throttle();
    stats_.stop();
    if (tracker_) stats_.report().verification = tracker_->verified();

    Status status = Status::kFailed;
    if (const auto* doubt = std::get_if<Handover::InDoubt>(&handover_.phase())) {
      status = Status::kInDoubt;
      outcome.error().message = explain(*doubt, outcome.error());
    } else if (handover_.is<Handover::Completed>()) {
      status = Status::kCompleted;
      stats_.report().pages.missing = 0;
      session_->close();
    } else if (session_ && session_->is_connected()) {
      connections().abort(outcome.error());
    }
    if (session_) count_session(*session_, stats_.report());
    return stats_.conclude(status, outcome);
  }

  static std::string explain(const Handover::InDoubt& doubt, const Failure& cause) {
    if (doubt.has_run_there) {
      return fmt::format(
          "in doubt: the workload began to run at the receiver, which may lack pages ({}); it is "
          "paused here and whole as of the handover, so resume it only if it does not run at the "
          "receiver",
          cause.message);
    }
    return fmt::format(
        "in doubt: the handover was committed but not confirmed ({}); the workload is paused and "
        "whole here, so resume it only if it does not run at the receiver",
        cause.message);
  }

  const Source& source_;
  const SendOptions options_;
  const std::string_view label_;
  Stats stats_{options_};
  Handover handover_;
  Plan plan_ = options_.mode == Mode::kPostcopy                    ? Plan::kPostcopy
               : options_.mode == Mode::kAuto || options_.steering ? Plan::kAuto
                                                                   : Plan::kPrecopy;
  std::optional<std::string> postcopy_obstacle_;  // Why kAuto turned into kPrecopy.
  Time last_connected_ = Clock::now();
  std::uint64_t least_owed_ = UINT64_MAX;  // At any break.

  // Made in this order as the migration gets that far, and destroyed in reverse.
  std::vector<memory::Region> regions_;
  std::optional<memory::Tracker> tracker_;
  std::optional<PrecopyRounds> rounds_;
  std::unique_ptr<rdma::Waiter> waiter_;
  std::optional<session::OutgoingSession> session_;
  // These last as long as one group of connections.
  OfferWindow::Terms terms_;
  std::vector<std::byte> state_;
  std::optional<PrecopySender> precopy_sender_;
  std::optional<PostcopySender> postcopy_sender_;
};

}  // namespace

Report send(const Source& source, std::string_view address, const SendOptions& options,
            std::string_view label) {
  return SourceRole(source, options, label).run(address);
}

}  // namespace verbena::migration
