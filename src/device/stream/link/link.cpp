#include "device/stream/link/link.hpp"

#include "device/cm/provider.hpp"
#include "device/os/diagnostics.hpp"

namespace verbena::device {
namespace {

// Input can wait twice this long when a program stops polling without asking for an event.
constexpr auto kPollingReview = std::chrono::milliseconds(1);
// Holding a WRITE's acknowledgement also saves a wake-up, which costs as much as these packets.
constexpr int kPacketsPerWakeUp = 6;

}  // namespace

Link::Link(std::unique_ptr<ByteStream> stream)
    : is_local_(stream->direct_access() != nullptr), stream_(std::move(stream)), input_(*stream_) {}

bool Link::set_handler(Role role, std::shared_ptr<LinkHandler> handler) {
  const std::scoped_lock lock(mutex_);
  if (is_closed_) return false;
  handlers_[static_cast<std::size_t>(role)].swap(handler);
  handlers_changed_ = true;
  return true;
}

LinkHandler* Link::handler(Role role) {
  if (handlers_changed_) {
    const auto replaced = std::move(served_handlers_);  // Outlives the lock.
    const std::scoped_lock lock(mutex_);
    served_handlers_ = handlers_;
    handlers_changed_ = false;
  }
  return served_handlers_[static_cast<std::size_t>(role)].get();
}

void Link::open(wire::Kind kind, Bytes message, Bytes more) {
  is_dialler_ = true;
  queue(wire::Kind::kPadding, wire::bytes_of(wire::Offer()));
  send(kind, message, more);
}

// Our answer leaves with the next frame, so agreeing costs no packet.
void Link::take_offer(Bytes padding) {
  const auto offer = wire::take<wire::Offer>(padding);
  if (has_agreed_ || !offer || offer->magic != wire::kMagic) return;
  if (!is_dialler_) queue(wire::Kind::kPadding, wire::bytes_of(wire::Offer()));
  agree_with(*offer);
}

bool Link::agree_with(const wire::Offer& peer) {
  if (std::exchange(has_agreed_, true)) return true;
  if (const auto agreed = wire::agree({}, peer)) {
    protocol_ = *agreed;
    return true;
  }
  explain("a link is refused: the peer's device speaks versions ", peer.oldest.value(), " to ",
          peer.newest.value(), " of the link protocol, and this one ", wire::kOldestVersion, " to ",
          wire::kNewestVersion, "; upgrade the older Verbena");
  if (!is_dialler_)
    send(wire::Kind::kReject, wire::bytes_of(wire::Reject{cm::kRejectWrongVersion}));
  close(EPROTONOSUPPORT);
  return false;
}

void Link::start() {
  const std::scoped_lock lock(mutex_);
  if (stream_) watch(stream_->fd(), stream_->events(false));
}

// Handlers are told by a worker, since the caller may hold their locks. The stream is released
// here if possible, so that a destroyed object has freed its descriptor.
void Link::close(int error) {
  std::unique_lock lock(mutex_);
  if (is_closed_) return;
  write_output();
  close_error_ = error;
  is_closed_ = true;
  const bool has_handlers = handlers_[0] || handlers_[1];
  lock.unlock();

  if (has_handlers) {
    wake_soon();
  } else {
    on_wake();
  }
}

void Link::drop() {
  decltype(handlers_) handlers;
  {
    const std::scoped_lock lock(mutex_);
    handlers.swap(handlers_);
    handlers_changed_ = true;
  }
  close();
  on_wake();
}

void Link::finish() {
  std::unique_ptr<ByteStream> stream;
  decltype(handlers_) handlers;
  {
    const std::scoped_lock lock(mutex_);
    stream.swap(stream_);
    handlers.swap(handlers_);
    output_ = {};
  }
  input_.reset();
  setup_.reset();
  stream.reset();
  served_handlers_ = {};
  for (const auto& handler : handlers) {
    if (handler) handler->on_closed(*this, close_error_);
  }
}

void Link::close_at(Clock::time_point deadline) {
  deadline_ = deadline;
  wake_at(deadline);
}

void Link::keep_alive(Clock::duration patience) {
  const std::scoped_lock lock(mutex_);
  if (stream_) stream_->keep_alive(patience);
}

std::shared_ptr<DirectAccess> Link::direct_access() const {
  const std::scoped_lock lock(mutex_);
  return stream_ ? stream_->direct_access() : nullptr;
}

std::optional<SocketAddress> Link::tcp_peer() const {
  const std::scoped_lock lock(mutex_);
  return stream_ ? SocketAddress::remote_end_of(stream_->fd()) : std::nullopt;
}

void Link::queue(wire::Kind kind, Bytes message, Pieces payload) {
  const std::scoped_lock lock(mutex_);
  if (is_closed_) return;
  const std::size_t size = message.size() + size_of(payload);
  if (output_.is_empty() && stream_->has_room_for(sizeof(wire::Header) + size)) {
    stream_->append(wire::bytes_of(wire::Header::of(kind, size)));
    stream_->append(message);
    for (const iovec& piece : payload) {
      stream_->append({static_cast<const std::byte*>(piece.iov_base), piece.iov_len});
    }
    has_appended_ = true;
    return note_output();
  }
  const std::span body = output_.add(kind, size);
  if (!message.empty()) std::memcpy(body.data(), message.data(), message.size());
  gather(payload, body.subspan(message.size()));
  note_output();
}

void Link::queue_data(wire::Kind kind, SgeList sges, const Access& access, std::uint64_t offset,
                      std::size_t size) {
  const std::scoped_lock lock(mutex_);
  if (is_closed_) return;
  output_.add_data(kind, sges, access, offset, size);
  note_output();
}

void Link::flush() {
  if (!has_output_) return;
  const std::scoped_lock lock(mutex_);
  if (is_closed_) return;
  write_output();
  held_.store(Held::kNothing, std::memory_order_relaxed);
  note_output();
}

void Link::write_output() {
  if (std::exchange(has_appended_, false)) stream_->push();
  if (output_.flush(*stream_)) ++output_progress_;
}

void Link::flush_lazily(bool will_be_pushed) {
  if (!is_local_) {
    const std::scoped_lock lock(mutex_);
    const int chances = will_be_pushed ? 1 + kPacketsPerWakeUp : 1;
    if (holding_budget_.allows(chances) && (is_polled_ || will_be_pushed) && !is_closed_) {
      output_.flush_held(*stream_);
      held_since_ = Clock::now();
      held_ = Held::kForReply;
      note_output();
    }
  }
  flush();
}

bool Link::overtake_held() {
  if (held_ != Held::kForReply) return false;
  const std::scoped_lock lock(mutex_);
  if (held_ != Held::kForReply) return false;
  held_ = Held::kOvertaken;
  return true;
}

void Link::push_held() {
  if (held_ == Held::kNothing) return;
  const std::scoped_lock lock(mutex_);
  if (is_closed_ || held_ == Held::kNothing) return;
  stream_->push();
  if (held_.exchange(Held::kNothing) == Held::kForReply) {
    holding_budget_.on_miss(Clock::now() - held_since_);
  }
}

void Link::send(wire::Kind kind, Bytes message, Bytes more) {
  const iovec payload{const_cast<std::byte*>(more.data()), more.size()};
  queue(kind, message, {&payload, 1});
  flush();
}

bool Link::has_room() {
  if (is_congested_) flush();
  return !is_congested_ && !is_closed_;
}

void Link::let_go(wire::Kind kind) {
  const std::scoped_lock lock(mutex_);
  output_.let_go(kind);
  note_output();
}

bool Link::take_fault(wire::Kind kind) {
  const std::scoped_lock lock(mutex_);
  return output_.take_fault(kind);
}

void Link::note_output() {
  has_output_.store(has_appended_ || !output_.is_empty(), std::memory_order_release);
  is_backed_up_.store(output_.is_backed_up(), std::memory_order_release);
  is_congested_.store(!output_.has_room(), std::memory_order_release);
}

void Link::pause_input(bool paused) {
  if (is_paused_.exchange(paused) && !paused) wake_soon();
}

void Link::on_wake() {
  if ((service_.fetch_or(kBusy | kAgain) & kBusy) == 0) serve_until_done(Cause::kWake);
}

bool Link::poll() {
  if (is_closed_ || is_inherited()) return false;
  unsigned idle = 0;
  if (service_.compare_exchange_strong(idle, kBusy)) serve_until_done(Cause::kPoll);
  return true;
}

bool Link::stop_polling() {
  if (is_closed_ || is_inherited()) return false;
  if (is_polled_) on_wake();
  return true;
}

// A closed link stays busy for good.
void Link::serve_until_done(Cause cause) {
  for (;; cause = Cause::kWake) {
    if (cause == Cause::kWake) service_ = kBusy;
    try {
      if (!is_closed_) serve(cause);
    } catch (const VerbsError& failure) {
      explain("a link closes with ", error_name(failure.error), ": ", describe(failure));
      close(failure.error);
    } catch (const std::bad_alloc&) {
      close(ENOMEM);
    }
    if (is_closed_) return finish();
    unsigned done = kBusy;
    if (service_.compare_exchange_strong(done, 0)) return;
  }
}

void Link::serve(Cause cause) {
  if (cause == Cause::kPoll) {
    was_polled_lately_ = true;
    push_held();
    if (input_->has_buffered() || stream_->may_have_input()) read_batch();
    if (is_polled_ && has_output_) resume_output();
    // What the batch left in the buffer, or in a stream that has signalled already, wakes nobody.
    if (!is_polled_ && (input_->has_buffered() || !input_->is_dry())) service_ |= kAgain;
    const LinkHandler* traffic = handler(Role::kTraffic);
    const auto wants_polling = [traffic] { return traffic && !traffic->needs_wake_ups(); };
    if (!is_polled_ && wants_polling()) set_polled(true);
    if (is_polled_ && !wants_polling()) service_ |= kAgain;
    return;
  }

  stream_->on_wake();
  review_polling();
  flush();
  const std::uint64_t turn_ends = bytes_taken() + kBytesPerTurn;
  for (bool is_first = true; !is_closed_ && !is_paused_; is_first = false) {
    if (bytes_taken() >= turn_ends) {
      wake_soon();
      break;
    }
    if (!read_batch()) {
      if (is_polled_ || stream_->ask_for_wake_up()) break;
    } else if (is_first) {
      linger();
    }
  }
  if (LinkHandler* traffic = handler(Role::kTraffic)) traffic->on_idle();

  if (const Clock::time_point deadline = deadline_; deadline != kNever) {
    if (Clock::now() >= deadline) close(ETIMEDOUT);
    wake_at(deadline);
  }
}

void Link::linger() {
  const auto must_leave = [this] {
    const LinkHandler* traffic = handler(Role::kTraffic);
    return is_closed_ || is_paused_ || has_output_ || traffic == nullptr || !traffic->is_passive();
  };
  if (is_polled_ || must_leave()) return;
  lingering_.run(
      [this](bool is_quiet) { set_quiet(is_quiet); },
      [this] { return (input_->has_buffered() || stream_->may_have_input()) && read_batch(); },
      must_leave);
  flush();
}

void Link::resume_output() {
  flush();
  LinkHandler* traffic = handler(Role::kTraffic);
  if (traffic != nullptr && !is_congested_) traffic->on_idle();
}

// Reads once and hands over what is then at hand, for a turn at most. False if there was nothing.
bool Link::read_batch() {
  const std::uint64_t before = input_->bytes_read();
  const std::uint64_t turn_ends = bytes_fetched_ + kBytesPerTurn;
  bool handled_any = false;
  bool may_fill = true;
  while (!is_closed_ && !is_paused_ && bytes_fetched_ < turn_ends) {
    const auto frame = input_->next();
    if (!frame) {
      if (std::exchange(may_fill, false) && input_->fill()) continue;
      break;
    }
    if (frame->kind == wire::Kind::kPadding) {
      if (setup_ && !handled_any) take_offer(frame->body);
      continue;
    }
    const std::size_t data_before = input_->data_left();
    LinkHandler* taker =
        handler(frame->kind < wire::Kind::kFirstOfTraffic ? Role::kControl : Role::kTraffic);
    bool is_sound = true;
    if (taker != nullptr) {
      is_sound = data_before != 0 ? taker->on_data(frame->kind, *input_)
                                  : taker->on_frame(*this, frame->kind, frame->body);
    } else if (data_before != 0) {  // Its queue pair has gone.
      input_->take_buffered_data();
    }
    if (!is_sound) close(EPROTO);
    if (data_before != 0 && input_->data_left() == data_before) break;
    handled_any = true;
  }

  input_->give_back();
  input_progress_.store(input_->bytes_read(), std::memory_order_relaxed);
  const bool found_any = handled_any || input_->bytes_read() != before;
  if (LinkHandler* traffic = found_any ? handler(Role::kTraffic) : nullptr) traffic->on_idle();
  if (handled_any) setup_.reset();
  if (input_->error() != 0) close(input_->error());
  return found_any;
}

void Link::set_quiet(bool is_quiet) {
  if (stream_->events(true) != stream_->events(false)) {
    watch(stream_->fd(), stream_->events(is_quiet));
  }
  stream_->set_quiet(is_quiet);
}

void Link::set_polled(bool is_polled) {
  is_polled_ = is_polled;
  set_quiet(is_polled);
  if (!is_polled) return push_held();
  next_review_ = Clock::now() + kPollingReview;
  wake_at(next_review_);
}

void Link::review_polling() {
  if (!is_polled_) return;
  const LinkHandler* traffic = handler(Role::kTraffic);
  if (traffic == nullptr || traffic->needs_wake_ups()) return set_polled(false);
  if (const auto now = Clock::now(); now >= next_review_) {
    if (!std::exchange(was_polled_lately_, false)) {
      if (traffic->is_passive()) {  // A WRITE may have waited all this time.
        const std::scoped_lock lock(mutex_);
        holding_budget_.on_miss(kLongestDeferral);
      }
      return set_polled(false);
    }
    next_review_ = now + kPollingReview;
  }
  wake_at(next_review_);
}

}  // namespace verbena::device
