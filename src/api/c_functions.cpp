// The functions of the C API. No exception leaves them: with no memory even for a message, they
// abort.

#include <openssl/crypto.h>

#include <fmt/format.h>

#include "api/c_report.hpp"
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
  std::unique_ptr<verbena::c::ReportView> report;
};
// NOLINTEND(readability-identifier-naming)

namespace verbena::c {
namespace {

thread_local std::optional<Error> last_error;
thread_local std::optional<ReportView> last_report;

Result<> require(bool are_given) {
  if (are_given) return {};
  return fail(ErrorCode::kInvalidArgument, "an argument is NULL that must not be");
}

verbena_code attempt(const std::function<Result<>()>& step) noexcept {
  const Result<> done = guarded(step);
  if (done) return VERBENA_OK;
  last_error = Error{done.error().code, printable(done.error().message)};
  return code_of(last_error->code);
}

template <class Handle>
verbena_code create(Handle** out, const std::function<Result<Handle>()>& make) noexcept {
  if (out != nullptr) *out = nullptr;
  return attempt([&]() -> Result<> {
    VERBENA_TRY(require(out != nullptr));
    Handle handle = VERBENA_TRY(make());
    *out = std::make_unique<Handle>(std::move(handle)).release();
    return {};
  });
}

verbena_status status_of(const Report& report) {
  if (report.error) last_error = report.error;
  return static_cast<verbena_status>(report.status);
}

verbena_status run(const std::function<Result<Report>()>& migrate) noexcept {
  Result<Report> report = guarded(migrate);
  if (!report)
    report = Report{.error = Error{report.error().code, printable(report.error().message)}};
  return status_of(last_report.emplace(std::move(*report)).report());
}

verbena_status advance(verbena_migration* handle, bool to_the_end) noexcept {
  if (handle == nullptr) return status_of({.error = require(false).error()});
  if (!handle->report) {
    std::optional<Report> report = to_the_end ? handle->migration.wait() : handle->migration.poll();
    if (!report) return VERBENA_UNDER_WAY;
    handle->report = std::make_unique<ReportView>(std::move(*report));
  }
  return status_of(handle->report->report());
}

Result<> write_new_key(char* text, std::size_t size) {
  VERBENA_TRY(require(text != nullptr));
  std::string line = VERBENA_TRY(Key::generate()).text();
  const bool fits = line.size() < size;
  if (fits) text[line.copy(text, line.size())] = '\0';
  OPENSSL_cleanse(line.data(), line.size());
  if (fits) return {};
  return fail(
      ErrorCode::kInvalidArgument,
      fmt::format("a key's text does not fit in {} bytes; give it VERBENA_KEY_TEXT_SIZE", size));
}

}  // namespace
}  // namespace verbena::c

using namespace verbena;

const char* verbena_version() { return VERBENA_VERSION; }

const char* verbena_last_error() { return c::last_error ? c::last_error->message.c_str() : ""; }

verbena_code verbena_last_code() {
  return c::last_error ? c::code_of(c::last_error->code) : VERBENA_OK;
}

verbena_code verbena_key_generate(char* text, size_t size) {
  return c::attempt([&] { return c::write_new_key(text, size); });
}

verbena_code verbena_steering_create(verbena_steering** steering) {
  return c::create<verbena_steering>(steering, [] { return verbena_steering(); });
}

void verbena_steering_cancel(verbena_steering* steering) {
  if (steering != nullptr) steering->stop.request_stop();
}

void verbena_steering_set_max_bandwidth(verbena_steering* steering, uint64_t bytes_per_second) {
  if (steering != nullptr) steering->steering.set_max_bandwidth(bytes_per_second);
}

void verbena_steering_set_max_downtime(verbena_steering* steering, uint64_t microseconds) {
  if (steering != nullptr) steering->steering.set_max_downtime(c::max_downtime_from(microseconds));
}

void verbena_steering_start_postcopy(verbena_steering* steering) {
  if (steering != nullptr) steering->steering.start_postcopy();
}

void verbena_steering_free(verbena_steering* steering) { delete steering; }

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

verbena_status verbena_send_to_qemu(int fd, const char* address, const verbena_options* options) {
  return c::run([&]() -> Result<Report> {
    VERBENA_TRY(c::require(address != nullptr));
    return send_to_qemu(fd, address, VERBENA_TRY(c::options_from(options)));
  });
}

const verbena_report* verbena_last_report() {
  return c::last_report ? c::last_report->get() : nullptr;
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
  return migration != nullptr && migration->report ? migration->report->get() : nullptr;
}

void verbena_migration_free(verbena_migration* migration) { delete migration; }
