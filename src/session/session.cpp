#include "session/session.hpp"

#include "base/text.hpp"

namespace verbena::session {

std::uint64_t Session::bytes_carried() const {
  return bytes_carried_ + (connections_ ? connections_->bytes_carried() : 0);
}

void Session::disconnect(const Failure& cause, bool have_advanced) {
  reconnection_.handle_break(
      cause.is_break() ? connections_->describe_break() : Reconnection::Break{Clock::now()},
      have_advanced, Clock::now());
  close_connections();
  note_outage(cause);
  if (cause.code == ErrorCode::kSystem)
    std::this_thread::sleep_for(Reconnection::kRestAfterShortage);
}

void Session::close_connections() {
  bytes_carried_ = bytes_carried();
  connections_.reset();
}

void Session::note_outage(const Failure& cause) {
  outage_ = cause;
  log(printable(cause.problem()) + "; reconnecting");
}

void Session::note_reconnected() {
  ++reconnections_;
  log("the link is back");
}

void Session::note_failed_try(const Failure& failure) {
  if (failure.code != ErrorCode::kUnreachable) reconnection_.handle_doubt_of_death();
  if (failure.code == ErrorCode::kSystem && outage_.code != ErrorCode::kSystem)
    note_outage(failure);
}

bool Session::extend_wait(const std::function<Expected<>(const std::string&)>& move_to) {
  const std::optional<std::string> address = patience_.on_outage(outage_);
  if (!address) return false;
  if (!address->empty()) {
    if (const Expected<> moved = move_to(*address); !moved) log(moved.error().message);
  }
  reconnection_.handle_extension(Clock::now());
  return true;
}

void Session::log(const std::string& text) const {
  if (options_.on_log) options_.on_log(text);
}

}  // namespace verbena::session
