#include "session/connection_group.hpp"

#include <algorithm>

#include <fmt/format.h>

#include "base/thread.hpp"
#include "base/try.hpp"
#include "errors/guarded.hpp"

namespace verbena::migration {
namespace {

constexpr std::chrono::milliseconds kSlowestHeartbeat(100);
// After this much silence, or half the time-out, the rest of it is spent on reconnecting.
constexpr std::chrono::seconds kLongestSilence(5);
constexpr std::chrono::seconds kSudden(1);
constexpr std::chrono::milliseconds kLongestFlush(500);
// Connections are not ordered against each other: when another one fails, the message that explains
// it may still be on its way on the control connection.
constexpr std::chrono::milliseconds kLastWords(250);

bool takes_return_path(const Message& message) {
  return std::holds_alternative<Ack>(message) || std::holds_alternative<Ready>(message);
}

}  // namespace

ConnectionGroup::ConnectionGroup(rdma::ConnectionManager& manager, const rdma::Waiter& waiter,
                                 std::unique_ptr<rdma::MessageChannel> control,
                                 std::string_view peer_role, std::chrono::milliseconds timeout,
                                 std::optional<Key> page_key)
    : manager_(manager),
      waiter_(waiter),
      peer_name_(fmt::format("the {} at {}", peer_role, control->connection().peer().text())),
      longest_silence_(std::min<Clock::duration>(kLongestSilence, Clock::duration(timeout) / 2)),
      heartbeat_(std::min<Clock::duration>(kSlowestHeartbeat, Clock::duration(timeout) / 8)),
      page_key_(std::move(page_key)) {
  channels_.push_back(std::move(control));
  heartbeat_thread_ =
      start_thread("verbena-keeper", [this](const std::stop_token& stop) { keep_alive(stop); });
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

void ConnectionGroup::send(const Message& message) {
  const std::scoped_lock lock(mutex_);
  (takes_return_path(message) ? own_channels().back() : channels_.front())->send(encode(message));
}

void ConnectionGroup::send_on_return_path(const Message& message) {
  const std::scoped_lock lock(mutex_);
  channels_.back()->send(encode(message));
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

Result<std::optional<Message>> ConnectionGroup::receive(Time until) {
  const std::scoped_lock lock(mutex_);
  const std::size_t backlog_before = channels_.front()->backlog();
  auto bytes = take_message();
  if (!bytes) {
    exchange();
    bytes = take_message();
  }
  if (bytes) return VERBENA_TRY(decode(*bytes));
  VERBENA_TRY(check_link());
  if (channels_.front()->backlog() == backlog_before) sleep(until);
  return std::nullopt;
}

Result<> ConnectionGroup::await_event(Time until) {
  const std::scoped_lock lock(mutex_);
  exchange();
  VERBENA_TRY(check_link());
  sleep(until);
  return {};
}

std::optional<rdma::MessageChannel::Bytes> ConnectionGroup::take_message() {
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

tl::unexpected<Error> ConnectionGroup::lost(std::string_view how) {
  is_broken_ = true;
  return fail(ErrorCode::kPeerFailed,
              fmt::format("lost {}: {}; check that it still runs, and the link", peer_name_, how));
}

Result<> ConnectionGroup::blame_link(const Result<>& outcome) {
  const bool is_links = !outcome && (outcome.error().code == ErrorCode::kPeerFailed ||
                                     outcome.error().code == ErrorCode::kUnreachable ||
                                     outcome.error().code == ErrorCode::kTimedOut);
  return is_links ? lost(outcome.error().message) : outcome;
}

std::optional<Reconnection::Break> ConnectionGroup::find_break(const Error& cause) {
  const bool is_links = cause.code == ErrorCode::kPeerFailed || cause.code == ErrorCode::kTimedOut;
  if (!is_broken_ || has_peer_aborted_ || !is_links) return std::nullopt;
  const std::scoped_lock lock(mutex_);
  const Time last_heard = channels_.front()->last_heard();
  const bool was_sudden =
      is_control_down() && first_failure_.value_or(Clock::now()) - last_heard < kSudden;
  return Reconnection::Break{last_heard, was_sudden && control().link() == "local"};
}

bool ConnectionGroup::is_control_down() const {
  return control().is_closed() || !channels_.front()->health();
}

Result<> ConnectionGroup::check_link() {
  Result<> state;
  for (const auto& channel : own_channels()) {
    if (state && !channel->health()) state = lost(channel->health().error().message);
  }
  if (any_connection([](const rdma::Connection& it) { return it.is_closed(); })) {
    state = lost("the connection was closed");
  }
  if (!state) {
    if (!first_failure_) first_failure_ = last_exchange_;
    if (is_control_down() || last_exchange_ >= *first_failure_ + kLastWords) return state;
  }
  if (last_exchange_ - channels_.front()->last_heard() > longest_silence_) {
    is_broken_ = true;
    return fail(
        ErrorCode::kTimedOut,
        fmt::format("timed out: {} has fallen silent; check that it still runs, and the link",
                    peer_name_));
  }
  return {};
}

// Events are taken last, so that a closing is acted on only after one more look for messages.
void ConnectionGroup::sleep(Time until) {
  std::vector<int> descriptors{manager_.fd()};
  for (const auto& channel : own_channels())
    descriptors.push_back(channel->connection().completion_fd());
  waiter_.wait(descriptors, std::min(until, Clock::now() + heartbeat_));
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
    // Without memory it misses a beat, and the migrating thread finds out why.
    std::ignore = guarded([this] { return exchange(), Result<>(); });
    waiter_.wake();  // The migrating thread may be about to sleep on what it saw before this.
  }
}

void ConnectionGroup::send_last(const Message& message) {
  const std::scoped_lock lock(mutex_);
  channels_.front()->send_last(encode(message));
}

void ConnectionGroup::flush() {
  const std::scoped_lock lock(mutex_);
  const Time deadline = Clock::now() + kLongestFlush;
  while (true) {
    exchange();
    if (channels_.front()->is_flushed() || !check_link() || Clock::now() >= deadline) return;
    sleep(deadline);
  }
}

Error ConnectionGroup::fail_with(Error error, Abort::Reason reason) {
  error = cause_of(std::move(error));
  if (!has_peer_aborted_) {
    if (error.code == ErrorCode::kCancelled) reason = Abort::Reason::kCancelled;
    send_last(Abort{reason, error.message.substr(0, kMaxErrorText)});
    flush();
  }
  return error;
}

Error ConnectionGroup::error_for(const Message& message) {
  const auto* abort = std::get_if<Abort>(&message);
  if (abort == nullptr) return violation("a message out of turn").value();
  has_peer_aborted_ = true;
  const std::string text = printable(abort->text);
  switch (abort->reason) {
    case Abort::Reason::kCancelled:
      return {ErrorCode::kCancelled, peer_name_ + " cancelled the migration"};
    case Abort::Reason::kRefused:
      return {ErrorCode::kRefused, fmt::format("{} refused the migration: {}", peer_name_, text)};
    default:
      return {ErrorCode::kPeerFailed, fmt::format("{} failed: {}", peer_name_, text)};
  }
}

Error ConnectionGroup::cause_of(Error error) {
  if (has_peer_aborted_ || error.code != ErrorCode::kPeerFailed) return error;
  const std::scoped_lock lock(mutex_);
  if (!first_failure_) first_failure_ = Clock::now();
  const Time deadline = *first_failure_ + kLastWords;
  while (true) {
    exchange();
    while (const auto bytes = take_message()) {
      const Result<Message> message = decode(*bytes);
      if (message && std::holds_alternative<Abort>(*message)) return error_for(*message);
    }
    if (is_control_down() || Clock::now() >= deadline) return error;
    sleep(deadline);
  }
}

}  // namespace verbena::migration
