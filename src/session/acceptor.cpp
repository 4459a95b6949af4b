#include "session/acceptor.hpp"

#include <sys/eventfd.h>

#include <algorithm>
#include <array>

#include <fmt/format.h>

#include "base/try.hpp"
#include "rdma/address.hpp"
#include "rdma/device_choice.hpp"
#include "rdma/exposure.hpp"

namespace verbena::migration {
namespace {

using Purpose = Greeting::Purpose;

// When more are calling, the one that has had the longest to introduce itself is dropped.
constexpr std::size_t kMaxCallers = 8;
constexpr std::size_t kMaxRecords = 256;

std::string_view complaint_for(Answer refusal) {
  switch (refusal) {
    case Answer::kBusy:
      return "a migration is under way";
    case Answer::kNeedsKey:
      return "it has no key; give it the same --key-file";
    case Answer::kHasNoKey:
      return "it has a key, and this end has none; give the same --key-file here";
    case Answer::kWrongKey:
      return "it holds another key";
    case Answer::kOtherEncryption:
      return "only one end encrypts pages; give --no-encryption at both ends, or at neither";
    default:
      return "it belongs to no migration that is under way";
  }
}

// Linux's connection manager listens on every device when it is given a loopback address.
Result<> check_loopback_is_private(const SocketAddress& local, const Options& options) {
  if (options.device != Device::kSystem || options.key || options.insecure) return {};
  return fail(ErrorCode::kInvalidArgument,
              fmt::format("on the system's RDMA stack, other hosts can reach a listener on {}; "
                          "give --key-file or --insecure, or use the soft device",
                          local.ip_text()));
}

Result<> take_introduction(PendingConnection& caller, const Message& message) {
  if (const auto* hello = std::get_if<Hello>(&message); hello != nullptr && !caller.hello) {
    caller.hello = *hello;
    return {};
  }
  const auto* list = std::get_if<Regions>(&message);
  if (std::holds_alternative<Abort>(message)) return fail(ErrorCode::kPeerFailed, "it gave up");
  if (list == nullptr || !caller.hello) return violation("a message out of turn");
  for (const RegionEntry& entry : list->entries) {
    caller.total_size += entry.size;
    if (caller.regions.size() == caller.hello->region_count ||
        entry.skew >= caller.hello->page_size || caller.total_size > kMaxTotalSize) {
      return violation("an impossible list of regions");
    }
    caller.regions.push_back(entry);
  }
  return {};
}

// True once the introduction is complete.
Result<bool> hear(PendingConnection& caller, std::chrono::milliseconds timeout) {
  if (caller.handshake) {
    if (const auto own = VERBENA_TRY(caller.handshake->advance(*caller.control))) {
      caller.credentials = *own;
      caller.handshake.reset();
    }
  }
  if (!caller.handshake) caller.control->poll_and_arm();
  while (const auto bytes = caller.control->receive()) {
    const Message message = VERBENA_TRY(decode(*bytes));
    VERBENA_TRY(take_introduction(caller, message));
    if (caller.hello && caller.regions.size() == caller.hello->region_count) return true;
  }
  VERBENA_TRY(caller.control->health());
  if (caller.control->connection().is_closed()) return fail(ErrorCode::kPeerFailed, "it hung up");
  if (Clock::now() >= caller.since + timeout) {
    return fail(ErrorCode::kTimedOut, "it did not introduce itself in time");
  }
  return false;
}

}  // namespace

Result<> Acceptor::open(std::string_view address) {
  const auto listen_on = [&](const SocketAddress& local) -> Result<> {
    VERBENA_TRY(rdma::check_exposure(local, options_, Protocol::kVerbena));
    if (local.is_loopback()) VERBENA_TRY(check_loopback_is_private(local, options_));
    const rdma::Library* library = VERBENA_TRY(rdma::choose_library(options_.device, local));
    auto manager = VERBENA_TRY(rdma::ConnectionManager::open(*library));
    address_ = VERBENA_TRY(manager->listen(local));
    manager_ = std::move(manager);
    return {};
  };
  // If OpenSSL is unusable, this shows it now rather than at the first caller.
  std::ignore = shared_.signed_greeting({});
  // Only a name's first address: were that taken, senders would reach whatever holds it.
  return listen_on(VERBENA_TRY(rdma::resolve(address)).front());
}

Result<> Acceptor::check_room() {
  std::array<UniqueFd, 4> trial;
  for (UniqueFd& descriptor : trial) {
    descriptor.reset(eventfd(0, EFD_CLOEXEC));
    if (!descriptor) return rdma::cannot("take a sender's connection");
  }
  constexpr std::size_t kMappedForALink = 16 << 20;
  VERBENA_TRY(rdma::Pages::create(kMappedForALink));
  return {};
}

Result<std::variant<PendingConnection, rdma::Request>> Acceptor::await_sender(
    const rdma::Waiter& waiter, const rdma::RequestFilter& is_wanted) {
  VERBENA_TRY(check_room());
  std::deque<PendingConnection> callers;
  while (true) {
    VERBENA_TRY(waiter.check_cancelled());
    manager_->poll();
    // One request to a turn, so that a crowd cannot push a sender out before it is heard.
    std::optional<ConnectRequest> newcomer = next_request(std::not_fn(is_wanted));
    const bool had_request = newcomer.has_value();
    if (had_request) admit(std::move(*newcomer), callers);
    if (std::optional<PendingConnection> sender = listen_to(callers)) return std::move(*sender);
    if (auto request = manager_->take_request(is_wanted)) return std::move(*request);
    if (had_request) continue;

    std::vector<int> descriptors{manager_->fd()};
    for (const PendingConnection& it : callers)
      descriptors.push_back(it.control->connection().completion_fd());
    waiter.wait(descriptors,
                callers.empty() ? Time::max() : callers.front().since + options_.timeout);
  }
}

std::optional<PendingConnection> Acceptor::listen_to(std::deque<PendingConnection>& callers) {
  for (auto caller = callers.begin(); caller != callers.end();) {
    const Result<bool> is_complete = hear(*caller, options_.timeout);
    if (!is_complete) {
      notice(caller->control->connection().peer(), is_complete.error().message);
      caller = callers.erase(caller);
    } else if (!*is_complete) {
      ++caller;
    } else {
      PendingConnection sender = std::move(*caller);
      callers.erase(caller);
      for (const PendingConnection& other : callers) {
        if (other.handshake) continue;
        other.control->send_last(
            encode(Abort{Abort::Reason::kRefused, "it is busy with another migration"}));
      }
      return sender;
    }
  }
  return std::nullopt;
}

void Acceptor::admit(ConnectRequest request, std::deque<PendingConnection>& callers) {
  const Greeting greeting = request.greeting;
  // A record must never be begun again: it may have refused a commit.
  if (greeting.purpose != Purpose::kControl || find_record(greeting.migration) != nullptr ||
      std::ranges::count(callers, greeting.migration, &PendingConnection::migration) != 0) {
    return turn_away(std::move(request), Answer::kUnknownMigration);
  }
  if (callers.size() == kMaxCallers) callers.pop_front();
  const SocketAddress peer = request.request.peer;
  PendingConnection caller{.migration = greeting.migration, .since = Clock::now()};
  const Result<> accepted =
      rdma::MessageChannel::create(rdma::Connection::adopt(*manager_, std::move(request.request)),
                                   nullptr)
          .and_then([&](std::unique_ptr<rdma::MessageChannel> control) {
            caller.control = std::move(control);
            return caller.control->connection().accept(
                encode(shared_.reply_to(greeting, Answer::kAccepted)));
          });
  if (!accepted) return notice(peer, accepted.error().message);
  caller.handshake = std::make_unique<Handshake>(shared_, greeting.migration);
  callers.push_back(std::move(caller));
}

std::optional<Acceptor::Addition> Acceptor::serve(const MigrationId& current) {
  while (std::optional<ConnectRequest> request = next_request()) {
    if (request->greeting.migration == current && request->greeting.purpose != Purpose::kControl) {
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
    const Result<Greeting> greeting = decode_greeting(raw->private_data);
    if (!greeting) {
      const bool may_be_qemu = options_.key && greeting.error().code == ErrorCode::kRefused;
      notice(raw->peer,
             greeting.error().message +
                 (may_be_qemu ? "; a QEMU can use no key, and needs --insecure instead" : ""));
      manager_->reject(std::move(*raw), encode(Reply{Answer::kOtherVersion}));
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

// What names an unknown migration cannot be checked, and is refused later in any case.
std::optional<Answer> Acceptor::objection_to(const Greeting& greeting) {
  if (const std::optional<Answer> mismatch = shared_.mismatch_with(greeting)) return mismatch;
  const bool is_first = greeting.purpose == Purpose::kControl;
  const Record* record = is_first ? nullptr : find_record(greeting.migration);
  if (!options_.key || (!is_first && record == nullptr)) return std::nullopt;
  if (!credentials_for(greeting).vouches_for(greeting)) return Answer::kWrongKey;
  return std::nullopt;
}

// For a greeting that is proven. After an outage, the sender's earlier tries may arrive late.
bool Acceptor::is_repeated(const Greeting& greeting) {
  Record* record = find_record(greeting.migration);
  if (!options_.key || greeting.purpose == Purpose::kControl || record == nullptr) return false;
  if (greeting.serial <= record->last_serial) return true;
  record->last_serial = greeting.serial;
  return false;
}

const Credentials& Acceptor::credentials_for(const Greeting& greeting) {
  const Record* record = find_record(greeting.migration);
  return record != nullptr && greeting.purpose != Purpose::kControl ? record->credentials : shared_;
}

// A source that comes back to a migration that is complete needs only to hear that.
std::optional<Answer> Acceptor::answer_to(const Greeting& greeting) {
  Record* record = find_record(greeting.migration);
  if (greeting.purpose == Purpose::kResume && record != nullptr && record->handover.is_complete()) {
    return record->handover.handle_question(0);
  }
  if (greeting.purpose != Purpose::kQuestion) return std::nullopt;
  return record != nullptr ? record->handover.handle_question(greeting.number)
                           : Answer::kUnknownMigration;
}

DestinationHandover& Acceptor::open_record(const MigrationId& migration,
                                           const Credentials& credentials) {
  if (records_.size() == kMaxRecords) records_.pop_front();
  records_.push_back({migration, credentials});
  return records_.back().handover;
}

Acceptor::Record* Acceptor::find_record(const MigrationId& migration) {
  const auto record = std::ranges::find(records_, migration, &Record::migration);
  return record != records_.end() ? &*record : nullptr;
}

void Acceptor::reject(ConnectRequest request, Answer answer) {
  const Reply reply = credentials_for(request.greeting).reply_to(request.greeting, answer);
  manager_->reject(std::move(request.request), encode(reply));
}

void Acceptor::turn_away(ConnectRequest request, Answer answer) {
  notice(request.request.peer, complaint_for(answer));
  reject(std::move(request), answer);
}

void Acceptor::notice(const SocketAddress& peer, std::string_view why) const {
  if (options_.on_log) options_.on_log(fmt::format("turned away {}: {}", peer.text(), why));
}

}  // namespace verbena::migration
