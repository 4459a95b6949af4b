#include "session/connection_group.hpp"

#include <algorithm>
#include <condition_variable>

#include <fmt/format.h>

#include "base/thread.hpp"
#include "base/try.hpp"
#include "errors/guarded.hpp"

namespace verbena::session {
namespace {

constexpr std::chrono::milliseconds kSlowestHeartbeat(100);
// After this much silence, or half the time-out, the rest of it is spent on reconnecting.
constexpr std::chrono::seconds kLongestSilence(5);
constexpr std::chrono::seconds kSudden(1);
constexpr std::chrono::milliseconds kLongestFlush(500);
// Connections are not ordered against each other: when another one fails, the message that explains
// it may still be on its way on the control connection.
constexpr std::chrono::milliseconds kLastWords(250);
constexpr std::string_view kRemedyForABreak = "check that it still runs, and the link";

}  // namespace

ConnectionGroup::ConnectionGroup(rdma::ConnectionManager& manager, const rdma::Waiter& waiter,
                                 std::unique_ptr<rdma::MessageChannel> control,
                                 std::string_view peer_role, std::chrono::milliseconds timeout,
                                 std::optional<DataKey> data_key)
    : manager_(manager),
      waiter_(waiter),
      peer_name_(fmt::format("the {} at {}", peer_role, control->connection().peer().text())),
      longest_silence_(std::min<Clock::duration>(kLongestSilence, Clock::duration(timeout) / 2)),
      heartbeat_(std::min<Clock::duration>(kSlowestHeartbeat, Clock::duration(timeout) / 8)),
      data_key_(std::move(data_key)) {
  channels_.push_back(std::move(control));
  heartbeat_thread_ =
      start_thread("verbena-beat", [this](const std::stop_token& stop) { keep_alive(stop); });
}

void ConnectionGroup::add_return_path(std::unique_ptr<rdma::MessageChannel> channel) {
  const std::scoped_lock lock(mutex_);
  channels_.push_back(std::move(channel));
}

bool ConnectionGroup::any_connection(bool (*test)(const rdma::Connection&)) const {
  return std::ranges::any_of(channels_, [&](const auto& it) { return test(it->connection()); }) ||
         std::ranges::any_of(lanes_, [&](const auto& lane) { return test(*lane); });
}

bool ConnectionGroup::is_established() const {
  return !any_connection([](const rdma::Connection& it) { return !it.is_established(); });
}

void ConnectionGroup::send(Bytes message) {
  const std::scoped_lock lock(mutex_);
  channels_.front()->send(std::move(message));
}

void ConnectionGroup::send_on_return_path(Bytes message, std::size_t payload) {
  const std::scoped_lock lock(mutex_);
  own_channels().back()->send(std::move(message));
  own_channels().back()->count_as_payload(payload);
}

// It is unsignalled: the peer's answer shows that it has arrived.
Expected<> ConnectionGroup::send_on_lane(std::span<std::byte> bytes, std::uint32_t lkey) {
  ibv_sge piece{reinterpret_cast<std::uintptr_t>(bytes.data()),
                static_cast<std::uint32_t>(bytes.size()), lkey};
  ibv_send_wr request{.sg_list = &piece, .num_sge = 1, .opcode = IBV_WR_SEND};
  return lanes_.front()->post(request);
}

rdma::MessageChannel& ConnectionGroup::lend_return_path() {
  const std::scoped_lock lock(mutex_);
  has_lent_return_path_ = true;
  return *channels_.back();
}

std::span<const std::unique_ptr<rdma::MessageChannel>> ConnectionGroup::own_channels() const {
  return std::span(channels_).first(has_lent_return_path_ ? 1 : channels_.size());
}

std::size_t ConnectionGroup::backlog() {
  const std::scoped_lock lock(mutex_);
  return channels_.front()->backlog();
}

std::uint64_t ConnectionGroup::bytes_carried() {
  const std::scoped_lock lock(mutex_);
  std::uint64_t bytes = 0;
  for (const auto& channel : channels_) bytes += channel->bytes_carried();
  return bytes;
}

Expected<std::optional<Bytes>> ConnectionGroup::receive(Time until) {
  const std::scoped_lock lock(mutex_);
  const std::size_t backlog_before = channels_.front()->backlog();
  auto bytes = take_message();
  if (!bytes) {
    exchange();
    bytes = take_message();
  }
  if (const std::optional<Abort> abort = bytes ? decode_abort(*bytes) : std::nullopt) {
    return tl::unexpected(failure_for(*abort, Cause::kPeerAborted));
  }
  if (bytes) return bytes;
  VERBENA_TRY(check_health());
  if (channels_.front()->backlog() == backlog_before &&
      channels_.front()->reads_done() == reads_reported_) {
    sleep(until);
  }
  return std::nullopt;
}

bool ConnectionGroup::has_message() {
  const std::scoped_lock lock(mutex_);
  return std::ranges::any_of(own_channels(), &rdma::MessageChannel::has_message);
}

void ConnectionGroup::read(std::span<std::byte> target, std::uint32_t lkey,
                           rdma::RemoteAddress source) {
  const std::scoped_lock lock(mutex_);
  channels_.front()->read(target, lkey, source);
}

std::uint64_t ConnectionGroup::reads_done() {
  const std::scoped_lock lock(mutex_);
  return reads_reported_ = channels_.front()->reads_done();
}

Expected<> ConnectionGroup::await_event(Time until) {
  const std::scoped_lock lock(mutex_);
  exchange();
  VERBENA_TRY(check_health());
  sleep(until);
  return {};
}

std::optional<Bytes> ConnectionGroup::take_message() {
  for (const auto& channel : own_channels()) {
    if (auto message = channel->receive()) return message;
  }
  return std::nullopt;
}

void ConnectionGroup::exchange() {
  last_exchange_ = Clock::now();
  for (const auto& channel : own_channels()) channel->poll_and_arm();
  channels_.front()->send_heartbeat(last_exchange_ - heartbeat_);
  if (!channels_.front()->health() && !first_failure_) first_failure_ = last_exchange_;
}

bool ConnectionGroup::is_control_down() const {
  return control().is_closed() || !channels_.front()->health();
}

Expected<> ConnectionGroup::check_health() {
  Expected<> state;
  for (const auto& channel : own_channels()) {
    if (const Expected<> health = channel->health(); state && !health) {
      // Whatever stops a channel, new connections may do better.
      state = health.error().cause == Cause::kOther ? connection_failure(health.error().message)
                                                    : health;
    }
  }
  if (any_connection([](const rdma::Connection& it) { return it.is_closed(); })) {
    state = connection_failure("the connection was closed");
  }
  if (!state) {
    if (!first_failure_) first_failure_ = last_exchange_;
    if (is_control_down() || last_exchange_ >= *first_failure_ + kLastWords) return state;
  }
  if (last_exchange_ - channels_.front()->last_heard() > longest_silence_) {
    return tl::unexpected(Failure(ErrorCode::kTimedOut,
                                  fmt::format("timed out: {} has fallen silent", peer_name_),
                                  Cause::kPeerSilent, kRemedyForABreak));
  }
  return {};
}

// Events are taken last, so that a closing is acted on only after one more look for messages.
void ConnectionGroup::sleep(Time until) {
  std::vector<int> descriptors{manager_.fd()};
  for (const auto& channel : own_channels())
    descriptors.push_back(channel->connection().completion_fd());
  waiter_.wait(descriptors, std::min(until, Clock::now() + heartbeat_), watched_);
  manager_.poll();
}

void ConnectionGroup::keep_alive(const std::stop_token& stop) {
  std::mutex sleeping;
  std::condition_variable_any never_notified;
  std::unique_lock asleep(sleeping);
  while (
      !never_notified.wait_for(asleep, stop, heartbeat_, [&] { return stop.stop_requested(); })) {
    const std::unique_lock lock(mutex_, std::try_to_lock);
    if (!lock || Clock::now() - last_exchange_ < heartbeat_ / 2) continue;
    // Without memory it misses a beat, and the owner finds out why.
    std::ignore = guarded([this] { return exchange(), Expected<>(); });
    waiter_.wake();  // The owner may be about to sleep on what it saw before this.
  }
}

void ConnectionGroup::send_last(Bytes message) {
  const std::scoped_lock lock(mutex_);
  channels_.front()->send_last(std::move(message));
}

void ConnectionGroup::flush() {
  const std::scoped_lock lock(mutex_);
  const Time deadline = Clock::now() + kLongestFlush;
  while (true) {
    exchange();
    if (channels_.front()->is_flushed() || !check_health() || Clock::now() >= deadline) return;
    sleep(deadline);
  }
}

void ConnectionGroup::abort(const Failure& failure) {
  if (has_peer_stopped_) return;
  auto reason = failure.cause == Cause::kRefusal ? Abort::Reason::kRefused : Abort::Reason::kFailed;
  if (failure.code == ErrorCode::kCancelled) reason = Abort::Reason::kCancelled;
  send_last(encode(Abort{reason, failure.message.substr(0, kMaxErrorText)}));
  flush();
}

Failure ConnectionGroup::failure_for(const Abort& abort, Cause cause) {
  has_peer_stopped_ = true;
  const std::string text = printable(abort.text);
  switch (abort.reason) {
    case Abort::Reason::kCancelled:
      return {ErrorCode::kCancelled, peer_name_ + " cancelled the migration", cause};
    case Abort::Reason::kRefused:
      return {ErrorCode::kRefused, fmt::format("{} refused the migration: {}", peer_name_, text),
              cause};
    default:
      return {ErrorCode::kPeerFailed, fmt::format("{} failed: {}", peer_name_, text), cause};
  }
}

Failure ConnectionGroup::diagnose(Failure failure) {
  if (failure.cause != Cause::kConnectionFailed && failure.cause != Cause::kProtocolViolation) {
    return failure;
  }
  const std::scoped_lock lock(mutex_);
  if (const auto abort = await_last_words()) return failure_for(*abort, Cause::kPeerLeft);
  return name_peer_in(std::move(failure));
}

Failure ConnectionGroup::name_peer_in(Failure failure) const {
  if (failure.cause != Cause::kConnectionFailed) return failure;
  return {ErrorCode::kPeerFailed, fmt::format("lost {}: {}", peer_name_, failure.problem()),
          failure.cause, kRemedyForABreak};
}

std::optional<Abort> ConnectionGroup::await_last_words() {
  if (!first_failure_) first_failure_ = Clock::now();
  const Time deadline = *first_failure_ + kLastWords;
  while (true) {
    exchange();
    while (const auto bytes = take_message()) {
      if (std::optional<Abort> abort = decode_abort(*bytes)) return abort;
    }
    if (is_control_down() || Clock::now() >= deadline) return std::nullopt;
    sleep(deadline);
  }
}

Reconnection::Break ConnectionGroup::describe_break() {
  const std::scoped_lock lock(mutex_);
  const Time last_heard = channels_.front()->last_heard();
  const bool was_sudden =
      is_control_down() && first_failure_.value_or(Clock::now()) - last_heard < kSudden;
  return {last_heard, was_sudden && control().is_local()};
}

}  // namespace verbena::session
