#include "session/acceptor.hpp"

#include <sys/eventfd.h>

#include <algorithm>
#include <array>

#include <fmt/format.h>

#include "base/try.hpp"
#include "rdma/address.hpp"
#include "rdma/device_choice.hpp"
#include "rdma/exposure.hpp"

namespace verbena::session {
namespace {

constexpr std::size_t kMaxPending = 8;
constexpr std::size_t kMaxRecords = 256;

std::string_view complaint_for(Answer refusal) {
  switch (refusal) {
    case Answer::kBusy:
      return "a migration is under way";
    case Answer::kNeedsKey:
      return "it has no key; give it the same `key`";
    case Answer::kHasNoKey:
      return "it has a key, and this end has none; give the same `key` here";
    case Answer::kWrongKey:
      return "it holds another key";
    case Answer::kOtherEncryption:
      return "only one end encrypts pages; turn off `encrypt_pages` at both ends, or at neither";
    default:
      return "it belongs to no migration that is under way";
  }
}

// Linux's connection manager listens on every device when it is given a loopback address.
Expected<> check_loopback_is_private(const SocketAddress& local, const Options& options) {
  const bool is_on_system = options.device == Device::kSystem && options.link != Link::kRoce;
  if (!is_on_system || options.key || options.insecure) return {};
  return fail(ErrorCode::kInvalidArgument,
              fmt::format("on the system's RDMA stack, other hosts can reach a listener on {}; "
                          "give `key` or `insecure`, or use the soft device",
                          local.ip_text()));
}

// True once the introduction is complete.
Expected<bool> hear(PendingConnection& newcomer, std::chrono::milliseconds timeout) {
  if (newcomer.handshake) {
    if (const auto own = VERBENA_TRY(newcomer.handshake->advance(*newcomer.control))) {
      newcomer.credentials = *own;
      newcomer.handshake.reset();
    }
  }
  if (!newcomer.handshake) newcomer.control->poll_and_arm();
  while (const auto bytes = newcomer.control->receive()) {
    if (decode_abort(*bytes)) return fail(ErrorCode::kPeerFailed, "it gave up");
    if (VERBENA_TRY(newcomer.introduction(*bytes))) return true;
  }
  VERBENA_TRY(newcomer.control->health());
  if (newcomer.control->connection().is_closed()) return connection_failure("it hung up");
  if (Clock::now() >= newcomer.since + timeout) {
    return fail(ErrorCode::kTimedOut, "it did not introduce itself in time");
  }
  return false;
}

}  // namespace

void refuse(const PendingConnection& newcomer, std::string_view why) {
  if (newcomer.handshake) return;
  newcomer.control->send_last(
      encode(Abort{Abort::Reason::kRefused, std::string(why.substr(0, kMaxErrorText))}));
}

Expected<> Acceptor::open(std::string_view address) {
  const auto listen_on = [&](const SocketAddress& local) -> Expected<> {
    VERBENA_TRY(rdma::check_exposure(local, options_, Protocol::kVerbena));
    if (local.is_loopback()) VERBENA_TRY(check_loopback_is_private(local, options_));
    const rdma::Library* library = VERBENA_TRY(rdma::choose_library(options_, local));
    auto manager = VERBENA_TRY(rdma::ConnectionManager::open(*library));
    address_ = VERBENA_TRY(manager->listen(local));
    manager_ = std::move(manager);
    return {};
  };
  // If OpenSSL is unusable, this shows it now rather than at the first newcomer.
  std::ignore = shared_.signed_greeting({});
  // Only a name's first address: were that taken, senders would reach whatever holds it.
  return listen_on(VERBENA_TRY(rdma::resolve(address)).front());
}

Expected<> Acceptor::check_room() {
  std::array<UniqueFd, 4> trial;
  for (UniqueFd& descriptor : trial) {
    descriptor.reset(eventfd(0, EFD_CLOEXEC));
    if (!descriptor) return rdma::cannot("take a sender's connection");
  }
  constexpr std::size_t kMappedForASender = 16 << 20;
  VERBENA_TRY(rdma::Pages::create(kMappedForASender));
  return {};
}

Expected<std::unique_ptr<Acceptor>> Acceptor::branch() const {
  auto made = std::make_unique<Acceptor>(options_, support_);
  made->manager_ = VERBENA_TRY(rdma::ConnectionManager::open(manager_->library()));
  made->address_ = address_;
  return made;
}

void Acceptor::take_records(Acceptor& branch) {
  for (Record& record : std::exchange(branch.records_, {})) {
    remember(record.session, record.credentials, std::move(record.responder));
    records_.back().last_serial = record.last_serial;
  }
}

Expected<Sender> Acceptor::await_sender(const rdma::Waiter& waiter,
                                        const Introduction& introduction,
                                        const rdma::RequestFilter& is_wanted) {
  Lobby lobby{kMaxPending};
  Expected<Sender> sender = await_next(lobby, waiter, introduction, is_wanted);
  for (const PendingConnection& other : lobby.pending) {
    if (sender) refuse(other, "it is busy with another migration");
  }
  return sender;
}

Expected<Sender> Acceptor::await_next(Lobby& lobby, const rdma::Waiter& waiter,
                                      const Introduction& introduction,
                                      const rdma::RequestFilter& is_wanted) {
  VERBENA_TRY(check_room());
  std::deque<PendingConnection>& pending = lobby.pending;
  while (true) {
    VERBENA_TRY(waiter.check_cancelled());
    manager_->poll();
    // One request to a turn, so that a crowd cannot push a sender out before it is heard.
    std::optional<ConnectRequest> newcomer = next_request(std::not_fn(is_wanted));
    const bool had_request = newcomer.has_value();
    if (had_request) admit(std::move(*newcomer), introduction, lobby);
    if (std::optional<PendingConnection> sender = listen_to(pending)) return std::move(*sender);
    if (auto request = manager_->take_request(is_wanted)) return std::move(*request);
    if (had_request) continue;

    std::vector<int> descriptors{manager_->fd()};
    for (const PendingConnection& it : pending)
      descriptors.push_back(it.control->connection().completion_fd());
    waiter.wait(descriptors,
                pending.empty() ? Time::max() : pending.front().since + options_.timeout);
  }
}

std::optional<PendingConnection> Acceptor::listen_to(std::deque<PendingConnection>& pending) {
  for (auto newcomer = pending.begin(); newcomer != pending.end();) {
    const Expected<bool> is_complete = hear(*newcomer, options_.timeout);
    if (!is_complete) {
      notice(newcomer->control->connection().peer(), is_complete.error().message);
      if (is_complete.error().code == ErrorCode::kRefused) {
        refuse(*newcomer, is_complete.error().message);
      }
      newcomer = pending.erase(newcomer);
    } else if (!*is_complete) {
      ++newcomer;
    } else {
      PendingConnection sender = std::move(*newcomer);
      pending.erase(newcomer);
      return sender;
    }
  }
  return std::nullopt;
}

void Acceptor::admit(ConnectRequest request, const Introduction& introduction, Lobby& lobby) {
  std::deque<PendingConnection>& pending = lobby.pending;
  const Greeting greeting = request.greeting;
  // A record must never be begun again: it may have refused a commit.
  if (greeting.purpose != Purpose::kControl || find_record(greeting.session) != nullptr ||
      std::ranges::count(pending, greeting.session, &PendingConnection::session) != 0) {
    return turn_away(std::move(request), Answer::kUnknownSession);
  }
  const std::optional<Terms> terms = agree(support_, greeting.support());
  if (!terms) {
    notice(request.request.peer, version_mismatch(greeting.support(), support_));
    return reject(std::move(request), Answer::kOtherVersion);
  }
  if (pending.size() == lobby.capacity) pending.pop_front();
  const SocketAddress peer = request.request.peer;
  PendingConnection newcomer{.session = greeting.session,
                             .terms = *terms,
                             .since = Clock::now(),
                             .introduction = introduction};
  const Expected<> accepted =
      rdma::MessageChannel::create(rdma::Connection::adopt(*manager_, std::move(request.request)),
                                   nullptr)
          .and_then([&](std::unique_ptr<rdma::MessageChannel> control) {
            newcomer.control = std::move(control);
            return accept(newcomer.control->connection(), greeting);
          });
  if (!accepted) return notice(peer, accepted.error().message);
  newcomer.handshake = std::make_unique<Handshake>(shared_, greeting.session, *terms);
  pending.push_back(std::move(newcomer));
}

std::optional<Acceptor::Addition> Acceptor::serve(const SessionId& current) {
  while (std::optional<ConnectRequest> request = next_request()) {
    if (request->greeting.session == current && request->greeting.purpose != Purpose::kControl) {
      return Addition{request->greeting,
                      rdma::Connection::adopt(*manager_, std::move(request->request))};
    }
    turn_away(std::move(*request), Answer::kBusy);
  }
  return std::nullopt;
}

// Strangers and questions are dealt with on the way.
std::optional<Acceptor::ConnectRequest> Acceptor::next_request(
    const rdma::RequestFilter& is_eligible) {
  while (std::optional<rdma::Request> raw = manager_->take_request(is_eligible)) {
    const std::optional<Greeting> greeting = decode_greeting(raw->private_data);
    if (!greeting) {
      notice(
          raw->peer,
          fmt::format("it does not speak Verbena's protocol{}",
                      options_.key ? "; a QEMU can use no key, and needs `insecure` instead" : ""));
      manager_->reject(std::move(*raw), encode(Reply{Answer::kOtherVersion, {}, support_}));
      continue;
    }
    ConnectRequest request{*greeting, std::move(*raw)};
    if (const std::optional<Answer> objection = objection_to(*greeting)) {
      turn_away(std::move(request), *objection);
    } else if (is_repeated(*greeting)) {
      notice(request.request.peer,
             "its request is a late or repeated one, and the sender has made a newer one since");
      reject(std::move(request), Answer::kWrongKey);
    } else if (const std::optional<Answer> answer = answer_to(*greeting)) {
      reject(std::move(request), *answer);
    } else {
      return request;
    }
  }
  return std::nullopt;
}

// What names an unknown session cannot be checked, and is refused later in any case.
std::optional<Answer> Acceptor::objection_to(const Greeting& greeting) {
  if (const std::optional<Answer> mismatch = shared_.mismatch_with(greeting)) return mismatch;
  const bool is_first = greeting.purpose == Purpose::kControl;
  const Record* record = is_first ? nullptr : find_record(greeting.session);
  if (!options_.key || (!is_first && record == nullptr)) return std::nullopt;
  if (!credentials_for(greeting).vouches_for(greeting)) return Answer::kWrongKey;
  return std::nullopt;
}

// For a greeting that is proven. After an outage, the sender's earlier tries may arrive late.
bool Acceptor::is_repeated(const Greeting& greeting) {
  Record* record = find_record(greeting.session);
  if (!options_.key || greeting.purpose == Purpose::kControl || record == nullptr) return false;
  if (greeting.serial <= record->last_serial) return true;
  record->last_serial = greeting.serial;
  return false;
}

const Credentials& Acceptor::credentials_for(const Greeting& greeting) {
  const Record* record = find_record(greeting.session);
  return record != nullptr && greeting.purpose != Purpose::kControl ? record->credentials : shared_;
}

std::optional<Answer> Acceptor::answer_to(const Greeting& greeting) {
  const bool is_question = greeting.purpose == Purpose::kQuestion;
  if (!is_question && greeting.purpose != Purpose::kResume) return std::nullopt;
  if (const Record* record = find_record(greeting.session)) return record->responder(greeting);
  return is_question ? std::optional(Answer::kUnknownSession) : std::nullopt;
}

void Acceptor::remember(const SessionId& id, const Credentials& credentials, Responder responder) {
  if (records_.size() == kMaxRecords) records_.pop_front();
  records_.push_back({id, credentials, std::move(responder)});
}

Acceptor::Record* Acceptor::find_record(const SessionId& id) {
  const auto record = std::ranges::find(records_, id, &Record::session);
  return record != records_.end() ? &*record : nullptr;
}

Bytes Acceptor::reply_to(const Greeting& greeting, Answer answer) {
  Reply reply = credentials_for(greeting).reply_to(greeting, answer);
  reply.support = support_;
  return encode(reply);
}

Expected<> Acceptor::accept(rdma::Connection& connection, const Greeting& greeting) {
  return connection.accept(reply_to(greeting, Answer::kAccepted));
}

void Acceptor::reject(ConnectRequest request, Answer answer) {
  manager_->reject(std::move(request.request), reply_to(request.greeting, answer));
}

void Acceptor::turn_away(ConnectRequest request, Answer answer) {
  notice(request.request.peer, complaint_for(answer));
  reject(std::move(request), answer);
}

void Acceptor::notice(const SocketAddress& peer, std::string_view why) {
  // Anyone can cause these, so after a burst there is only one a second.
  constexpr std::chrono::seconds kCost(1);
  constexpr std::chrono::seconds kBurst(100);
  const Time now = Clock::now();
  if (notices_paid_until_ > now + kBurst) return void(++notices_left_out_);
  notices_paid_until_ = std::max(notices_paid_until_, now) + kCost;
  const std::uint64_t others = std::exchange(notices_left_out_, 0);
  if (!options_.on_log) return;
  options_.on_log(fmt::format("turned away {}{}: {}", peer.text(),
                              others != 0 ? fmt::format(", after {} others", others) : "", why));
}

}  // namespace verbena::session
