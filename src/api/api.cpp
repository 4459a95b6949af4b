// The public functions: they check the options, and choose the protocol.

#include "api/listener.hpp"
#include "base/try.hpp"
#include "errors/guarded.hpp"
#include "migration/roles.hpp"
#include "qemu/roles.hpp"
#include "stats/stats.hpp"
#include "verbena/verbena.hpp"

namespace verbena {
namespace {

template <std::derived_from<Options> Kind>
Result<Kind> checked(Kind options) {
  if (options.timeout.count() <= 0) {
    return fail(ErrorCode::kInvalidArgument, "the time-out must be longer than zero");
  }
  // Short enough to be added to any time.
  options.timeout = std::min<std::chrono::milliseconds>(options.timeout, std::chrono::years(10));
  return options;
}

// For what fails before a protocol has taken over.
Report report_of(const std::function<Result<Report>()>& migrate) {
  Result<Report> report = guarded(migrate);
  if (report) return std::move(*report);
  const Options none;
  return Stats(none).conclude(Status::kFailed, tl::unexpected(report.error()));
}

}  // namespace

Report send(const Source& source, std::string_view address, const SendOptions& options) {
  return report_of([&]() -> Result<Report> {
    return migration::send(source, address, VERBENA_TRY(checked(options)));
  });
}

Report send_to_qemu(int fd, std::string_view address, const SendOptions& options) {
  return report_of([&]() -> Result<Report> {
    return qemu::restore(fd, address, VERBENA_TRY(checked(options)));
  });
}

Result<> Receiver::Listener::open(std::string_view address) {
  return to_result(acceptor_.open(address).map([this] { release(); }));
}

std::string Receiver::Listener::address() const {
  const std::scoped_lock lock(mutex_);
  return address_;
}

Result<Options> Receiver::Listener::claim() {
  const std::scoped_lock lock(mutex_);
  if (is_claimed_) {
    return fail(ErrorCode::kInvalidArgument, "the receiver has a migration; wait for that first");
  }
  Options options = acceptor_.options();
  is_claimed_ = true;
  return options;
}

// An outage may have moved the acceptor.
void Receiver::Listener::release() {
  const std::scoped_lock lock(mutex_);
  is_claimed_ = false;
  address_ = acceptor_.address().text();
}

Report Receiver::Listener::receive(const Destination& destination, Options options) {
  Options receivers_own = acceptor_.exchange_options(std::move(options));
  Report report = report_of([&] { return await_and_take(destination); });
  acceptor_.exchange_options(std::move(receivers_own));
  release();
  return report;
}

Result<Report> Receiver::Listener::await_and_take(const Destination& destination) {
  if (!destination.place && !destination.qemu) {
    return fail(ErrorCode::kInvalidArgument, "Destination::place is not set");
  }
  const auto waiter = VERBENA_TRY(rdma::Waiter::create(acceptor_.options().cancel));
  const auto is_welcome_qemu = [&](const rdma::Request& request) {
    return destination.qemu && !acceptor_.options().key && qemu::is_qemu(request);
  };
  while (true) {
    auto sender =
        VERBENA_TRY(acceptor_.await_sender(*waiter, migration::Introduction(), is_welcome_qemu));
    if (auto* caller = std::get_if<session::PendingConnection>(&sender)) {
      return migration::receive(acceptor_, *waiter, std::move(*caller), destination);
    }
    std::optional<Report> saved =
        qemu::save(acceptor_.manager(), *waiter, std::get<rdma::Request>(std::move(sender)),
                   destination, acceptor_.options(), [&] { acceptor_.serve({}); });
    if (saved) return std::move(*saved);
  }
}

Result<Receiver> Receiver::listen(std::string_view address, Options options) {
  return guarded([&]() -> Result<Receiver> {
    auto listener = std::make_shared<Listener>(VERBENA_TRY(checked(std::move(options))));
    VERBENA_TRY(listener->open(address));
    return Receiver(std::move(listener));
  });
}

Receiver::Receiver(std::shared_ptr<Listener> listener) : listener_(std::move(listener)) {}
Receiver::Receiver(Receiver&&) noexcept = default;
Receiver& Receiver::operator=(Receiver&&) noexcept = default;
Receiver::~Receiver() = default;

std::string Receiver::address() const { return listener_->address(); }

Report Receiver::receive(const Destination& destination) {
  return report_of([&]() -> Result<Report> {
    return listener_->receive(destination, VERBENA_TRY(listener_->claim()));
  });
}

}  // namespace verbena
