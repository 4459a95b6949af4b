// The public functions: they check the options, and choose the protocol.

#include "account/guarded.hpp"
#include "account/meter.hpp"
#include "base/try.hpp"
#include "migration/roles.hpp"
#include "qemu/roles.hpp"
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
  return Meter(none).conclude(Status::kFailed, tl::unexpected(report.error()));
}

}  // namespace

Report send(const Source& source, std::string_view address, const SendOptions& options) {
  return report_of([&]() -> Result<Report> {
    return migration::send(source, address, VERBENA_TRY(checked(options)));
  });
}

Report send_to_qemu(int fd, std::string_view address, const SendOptions& options) {
  return report_of([&]() -> Result<Report> {
    if (options.key) {
      return fail(ErrorCode::kInvalidArgument,
                  "QEMU can use no key; leave it out, and beyond loopback give --insecure");
    }
    return qemu::restore(fd, address, VERBENA_TRY(checked(options)));
  });
}

class Receiver::Listener : public migration::Door {
  using Door::Door;
};

Result<Receiver> Receiver::listen(std::string_view address, Options options) {
  auto listener = std::make_unique<Listener>(VERBENA_TRY(checked(std::move(options))));
  VERBENA_TRY(listener->open(address));
  return Receiver(std::move(listener));
}

Receiver::Receiver(std::unique_ptr<Listener> listener) : listener_(std::move(listener)) {}
Receiver::Receiver(Receiver&&) noexcept = default;
Receiver& Receiver::operator=(Receiver&&) noexcept = default;
Receiver::~Receiver() = default;

std::string Receiver::address() const { return listener_->address().text(); }

Report Receiver::receive(const Destination& destination) {
  return report_of([&]() -> Result<Report> {
    if (!destination.place && !destination.qemu) {
      return fail(ErrorCode::kInvalidArgument, "Destination::place is not set");
    }
    migration::Door& door = *listener_;
    const auto waiter = VERBENA_TRY(rdma::Waiter::create(door.options().cancel));
    const auto is_welcome_qemu = [&](const rdma::Request& request) {
      return destination.qemu && !door.options().key && qemu::is_qemu(request);
    };
    while (true) {
      auto sender = VERBENA_TRY(door.await_sender(*waiter, is_welcome_qemu));
      if (auto* caller = std::get_if<migration::Caller>(&sender)) {
        return migration::receive(door, *waiter, std::move(*caller), destination);
      }
      std::optional<Report> saved =
          qemu::save(door.manager(), *waiter, std::get<rdma::Request>(std::move(sender)),
                     destination, door.options(), [&] { door.serve({}); });
      if (saved) return std::move(*saved);
    }
  });
}

}  // namespace verbena
