// The source's side of a migration, from the arguments to the outcome.

#include <fmt/format.h>

#include "base/try.hpp"
#include "migration/arguments.hpp"
#include "migration/dialer.hpp"
#include "migration/guarded.hpp"
#include "migration/handover.hpp"
#include "migration/precopy.hpp"
#include "migration/text.hpp"
#include "verbena/source.hpp"

namespace verbena {
namespace migration {
namespace {

constexpr std::chrono::milliseconds kBetweenQuestions(100);

class Departure {
 public:
  Departure(const Source& source, SendOptions options)
      : source_(source), options_(with_bounded_timeout(std::move(options))) {}

  Report run(std::string_view address) {
    Result<> outcome = guarded([&] { return migrate(address); });
    if (!outcome && handover_.is_waiting()) {
      handover_.handle_break(Clock::now());
      std::ignore = guarded([&] { return ask_until_answered(); });
    }
    return conclude(std::move(outcome));
  }

 private:
  using State = SourceHandover::State;

  Result<> migrate(std::string_view address) {
    VERBENA_TRY(connect(address));
    const Welcome welcome = VERBENA_TRY(introduce());
    VERBENA_TRY(dialer_->widen(*session_, welcome.lanes));
    VERBENA_TRY(tracker_->collect());
    VERBENA_TRY(outflow_->prepare(options_.pin_all || welcome.pin_all));

    Precopy precopy(*outflow_, *tracker_, regions_, meter_, options_);
    VERBENA_TRY(precopy.converge());
    VERBENA_TRY(pause());
    // The state is saved first, in case saving it writes to a region.
    std::vector<std::byte> state;
    if (source_.save_state) state = VERBENA_TRY(source_.save_state());
    VERBENA_TRY(precopy.offer_rest());
    VERBENA_TRY(outflow_->send_state(state));
    session_->send(Finish{handover_.attempt(), state.size()});
    VERBENA_TRY(commit());
    return await_confirmation();
  }

  // What can fail without the receiver does so before it is disturbed.
  Result<> connect(std::string_view address) {
    meter_.report().page_size = memory::page_size();
    VERBENA_TRY(check_options(options_));
    regions_ = VERBENA_TRY(source_regions(source_.regions));
    tracker_.emplace(VERBENA_TRY(memory::Tracker::create(source_, regions_)));
    meter_.report().tracker = tracker_->name();
    waiter_ = VERBENA_TRY(rdma::Waiter::create(options_.cancel));
    VERBENA_TRY(waiter_->check_cancelled());
    dialer_.emplace(*waiter_, options_.timeout);
    session_ = VERBENA_TRY(dialer_->open(address, options_.device));
    outflow_.emplace(*session_, *waiter_, meter_, *tracker_, regions_, options_.max_bandwidth);
    meter_.connected(session_->control(), dialer_->opened());
    return {};
  }

  Result<Welcome> introduce() {
    session_->send(Hello{.page_size = static_cast<std::uint32_t>(memory::page_size()),
                         .region_count = static_cast<std::uint32_t>(regions_.size()),
                         .pin_all = options_.pin_all});
    Regions list;
    for (std::size_t i = 0; i < regions_.size(); ++i) {
      const memory::PageGrid& grid = regions_[i].grid;
      list.entries.push_back(
          {source_.regions[i].name, grid.size, static_cast<std::uint32_t>(grid.skew)});
      if (list.entries.size() == kMaxRegionsPerMessage || i + 1 == regions_.size()) {
        session_->send(std::exchange(list, {}));
      }
    }
    const Message answer = VERBENA_TRY(outflow_->receive()).value();
    if (const auto* welcome = std::get_if<Welcome>(&answer)) return *welcome;
    return tl::unexpected(session_->error_for(answer));
  }

  Result<> pause() {
    VERBENA_TRY(waiter_->check_cancelled());
    meter_.paused();
    if (source_.pause) VERBENA_TRY(source_.pause());
    is_paused_ = true;
    handover_.handle_paused();
    return {};
  }

  // Heartbeats show only that the receiver lives. One that is stuck in its hook must not keep a
  // workload paused for ever; with nothing to pause, as when a file is synced, it may take its
  // time.
  Result<Message> await_load() {
    VERBENA_TRY(outflow_->end_round());
    const Time deadline = source_.pause ? Clock::now() + options_.timeout : Time::max();
    std::optional<Message> message = VERBENA_TRY(outflow_->receive(deadline));
    if (message) return std::move(*message);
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
      return tl::unexpected(session_->error_for(message));
    }
    const auto paused = std::chrono::ceil<std::chrono::microseconds>(meter_.time_paused());
    session_->send(Commit{ready->attempt, static_cast<std::uint64_t>(paused.count())});
    return {};
  }

  // After the commit a cancel cannot undo anything; it only shortens the wait.
  void pass_time() {
    if (!waiter_->check_cancelled()) handover_.handle_cancel(Clock::now());
    handover_.handle_tick(Clock::now());
  }

  Result<> await_confirmation() {
    for (pass_time(); handover_.is_waiting(); pass_time()) {
      const std::optional<Message> message = VERBENA_TRY(session_->receive(handover_.deadline()));
      if (!message) continue;
      if (const auto* confirm = std::get_if<Confirm>(&*message)) {
        handover_.handle_answer(confirm->attempt, Answer::kCommitted);
      } else if (std::holds_alternative<Abort>(*message)) {
        handover_.handle_answer(handover_.attempt(), Answer::kNotCommitted);
      }
      if (handover_.state() == State::kReleased) return {};
      return tl::unexpected(session_->error_for(*message));
    }
    return waiter_->check_cancelled();
  }

  Result<> ask_until_answered() {
    const auto past_cancel = VERBENA_TRY(rdma::Waiter::create({}));
    for (pass_time(); handover_.is_waiting(); pass_time()) {
      const rdma::Waiter& waiter = waiter_->check_cancelled() ? *waiter_ : *past_cancel;
      if (const auto answer = dialer_->ask(handover_.attempt(), waiter, handover_.deadline())) {
        handover_.handle_answer(handover_.attempt(), *answer);
      }
      if (!handover_.is_waiting()) break;
      waiter.wait({}, std::min(handover_.deadline(), Clock::now() + kBetweenQuestions));
    }
    return {};
  }

  Report conclude(Result<> outcome) {
    handover_.handle_break(Clock::now());
    const bool is_owner = handover_.state() == State::kOwner;
    if (is_owner && is_paused_) call_resume(source_.resume, options_);
    if (is_paused_) meter_.report().downtime = meter_.time_paused();
    meter_.stop();

    Status status = Status::kCompleted;
    if (handover_.state() == State::kReleased) {
      session_->send_last(Close{});
      session_->flush();
    } else if (is_owner) {
      status = Status::kFailed;
      if (session_) outcome = tl::unexpected(session_->fail_with(outcome.error()));
    } else {
      status = Status::kInDoubt;
      outcome.error().message = fmt::format(
          "in doubt: the handover was committed but not confirmed ({}); the workload is paused and "
          "whole here, so resume it only if it does not run at the receiver",
          outcome.error().message);
    }
    if (session_) meter_.report().bytes.control = session_->bytes_carried();
    return meter_.conclude(status, outcome);
  }

  const Source& source_;
  const SendOptions options_;
  Meter meter_{options_};
  SourceHandover handover_{options_.timeout};
  bool is_paused_ = false;

  // Made in this order as the migration gets that far, and destroyed in reverse.
  std::vector<memory::Region> regions_;
  std::optional<memory::Tracker> tracker_;
  std::unique_ptr<rdma::Waiter> waiter_;
  std::optional<Dialer> dialer_;
  std::unique_ptr<Session> session_;
  std::optional<Outflow> outflow_;
};

}  // namespace
}  // namespace migration

Report send(const Source& source, std::string_view address, const SendOptions& options) {
  return migration::Departure(source, options).run(address);
}

}  // namespace verbena
