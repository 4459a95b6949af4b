// The functions of the C API. No exception leaves them: with no memory even for a message, they
// abort.

#include "api/c_structures.hpp"
#include "base/try.hpp"
#include "errors/guarded.hpp"

// NOLINTBEGIN(readability-identifier-naming): the C API names its handles.
struct verbena_receiver {
  verbena::Receiver receiver;
  std::string address = receiver.address();
};

struct verbena_migration {
  verbena::Migration migration;
  std::optional<verbena::Report> report;
  verbena_report view{};  // Of that.
};
// NOLINTEND(readability-identifier-naming)

namespace verbena::c {
namespace {

thread_local std::optional<Error> last_error;

Result<> require(bool are_given) {
  if (are_given) return {};
  return fail(ErrorCode::kInvalidArgument, "an argument is NULL that must not be");
}

template <class Handle>
verbena_code create(Handle** out, const std::function<Result<Handle>()>& make) noexcept {
  if (out != nullptr) *out = nullptr;
  Result<> made = guarded([&]() -> Result<> {
    VERBENA_TRY(require(out != nullptr));
    Handle handle = VERBENA_TRY(make());
    *out = std::make_unique<Handle>(std::move(handle)).release();
    return {};
  });
  if (made) return VERBENA_OK;
  last_error = Error{made.error().code, printable(made.error().message)};
  return code_of(last_error->code);
}

verbena_status status_of(const Report& report) {
  if (report.error) last_error = report.error;
  return static_cast<verbena_status>(report.status);
}

verbena_status run(const std::function<Result<Report>()>& migrate) noexcept {
  const Result<Report> report = guarded(migrate);
  if (report) return status_of(*report);
  return status_of({.error = Error{report.error().code, printable(report.error().message)}});
}

verbena_status advance(verbena_migration* handle, bool to_the_end) noexcept {
  if (handle == nullptr) return status_of({.error = require(false).error()});
  if (!handle->report) {
    handle->report = to_the_end ? handle->migration.wait() : handle->migration.poll();
    if (!handle->report) return VERBENA_UNDER_WAY;
    handle->view = view_of(*handle->report);
  }
  return status_of(*handle->report);
}

}  // namespace
}  // namespace verbena::c

using namespace verbena;

const char* verbena_version() { return VERBENA_VERSION; }

const char* verbena_last_error() { return c::last_error ? c::last_error->message.c_str() : ""; }

verbena_code verbena_last_code() {
  return c::last_error ? c::code_of(c::last_error->code) : VERBENA_OK;
}

verbena_code verbena_listen(const char* address, const verbena_options* options,
                            verbena_receiver** receiver) {
  return c::create<verbena_receiver>(receiver, [&]() -> Result<verbena_receiver> {
    VERBENA_TRY(c::require(address != nullptr));
    const SendOptions wish = VERBENA_TRY(c::options_from(options));
    Receiver listening = VERBENA_TRY(Receiver::listen(address, wish));
    return verbena_receiver{std::move(listening)};
  });
}

const char* verbena_receiver_address(const verbena_receiver* receiver) {
  return receiver != nullptr ? receiver->address.c_str() : "";
}

void verbena_receiver_free(verbena_receiver* receiver) { delete receiver; }

verbena_status verbena_send(const verbena_source* source, const char* address,
                            const verbena_options* options) {
  return c::run([&]() -> Result<Report> {
    VERBENA_TRY(c::require(address != nullptr));
    const Source workload = VERBENA_TRY(c::source_from(source));
    return send(workload, address, VERBENA_TRY(c::options_from(options)));
  });
}

verbena_status verbena_receive(verbena_receiver* receiver, const verbena_destination* destination) {
  return c::run([&]() -> Result<Report> {
    VERBENA_TRY(c::require(receiver != nullptr));
    return receiver->receiver.receive(VERBENA_TRY(c::destination_from(destination)));
  });
}

verbena_code verbena_start_send(const verbena_source* source, const char* address,
                                const verbena_options* options, verbena_migration** migration) {
  return c::create<verbena_migration>(migration, [&]() -> Result<verbena_migration> {
    VERBENA_TRY(c::require(address != nullptr));
    const Source workload = VERBENA_TRY(c::source_from(source));
    const SendOptions wish = VERBENA_TRY(c::options_from(options));
    Migration begun = VERBENA_TRY(Migration::send(workload, address, wish));
    return verbena_migration{std::move(begun)};
  });
}

verbena_code verbena_start_receive(verbena_receiver* receiver,
                                   const verbena_destination* destination,
                                   verbena_migration** migration) {
  return c::create<verbena_migration>(migration, [&]() -> Result<verbena_migration> {
    VERBENA_TRY(c::require(receiver != nullptr));
    const Destination workload = VERBENA_TRY(c::destination_from(destination));
    Migration begun = VERBENA_TRY(Migration::receive(receiver->receiver, workload));
    return verbena_migration{std::move(begun)};
  });
}

int verbena_migration_fd(const verbena_migration* migration) {
  return migration != nullptr ? migration->migration.fd() : -1;
}

verbena_status verbena_migration_poll(verbena_migration* migration) {
  return c::advance(migration, /*to_the_end=*/false);
}

verbena_status verbena_migration_wait(verbena_migration* migration) {
  return c::advance(migration, /*to_the_end=*/true);
}

void verbena_migration_cancel(verbena_migration* migration) {
  if (migration != nullptr) migration->migration.cancel();
}

const verbena_report* verbena_migration_report(const verbena_migration* migration) {
  return migration != nullptr && migration->report ? &migration->view : nullptr;
}

void verbena_migration_free(verbena_migration* migration) { delete migration; }
