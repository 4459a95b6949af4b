#include "cli/commands/supervisor.hpp"

#include <fcntl.h>
#include <sys/stat.h>

#include <csignal>
#include <filesystem>
#include <random>

#include <fmt/format.h>

#include "base/system_error.hpp"
#include "base/try.hpp"
#include "base/unique_fd.hpp"
#include "cli/commands/child.hpp"
#include "cli/output/console.hpp"
#include "device/debug/fault_spec.hpp"
#include "device/debug/run_record.hpp"
#include "device/debug/trace_file.hpp"

namespace verbena::cli {
namespace {

using device::RunRecord;

// `--seed` has set the variable, if it was given.
Result<std::uint64_t> choose_seed() {
  const char* given = std::getenv("VERBENA_SEED");
  if (given == nullptr || *given == '\0') return std::random_device()();
  const auto seed = device::faults::parse_seed(given);
  if (!seed) return fail(ErrorCode::kInvalidArgument, "VERBENA_SEED: " + seed.error().message);
  return *seed;
}

Result<> announce_faults(const RunCommand& command) {
  const std::uint64_t seed = VERBENA_TRY(choose_seed());
  setenv("VERBENA_FAULTS", fmt::format("{}", fmt::join(command.faults, ";")).c_str(), 1);
  setenv("VERBENA_SEED", std::to_string(seed).c_str(), 1);
  console::note(fmt::format("verbena0: faults have --seed {}", seed));
  return {};
}

// Owns the file of a RunRecord. The command may become another user, so anyone who knows the file's
// name may write to it. Its folder keeps that name secret.
class RecordFile {
 public:
  RecordFile() = default;
  RecordFile(const RecordFile&) = delete;
  RecordFile& operator=(const RecordFile&) = delete;
  ~RecordFile() {
    if (folder_.empty()) return;
    unlink(path_.c_str());
    rmdir(folder_.c_str());
  }

  // Also names it in the environment.
  Result<RunRecord*> create() {
    const char* given = std::getenv("TMPDIR");
    std::error_code ignored;
    const auto parent = std::filesystem::absolute(given && *given ? given : "/tmp", ignored);
    std::string folder = parent / "verbena-run-XXXXXX";
    if (mkdtemp(folder.data()) == nullptr) return cannot_make(folder);
    folder_ = folder;
    path_ = folder_ + "/XXXXXX";

    UniqueFd file(mkostemp(path_.data(), O_CLOEXEC));
    if (file) errno = posix_fallocate(file.get(), 0, sizeof(RunRecord));
    if (!file || errno != 0 || fchmod(file.get(), 0666) != 0 || chmod(folder_.c_str(), 0711) != 0) {
      return cannot_make(path_);
    }
    file.reset();
    setenv(RunRecord::kVariable, path_.c_str(), 1);
    RunRecord* record = RunRecord::map();
    return record != nullptr ? Result<RunRecord*>(record) : cannot_make(path_);
  }

 private:
  static Result<RunRecord*> cannot_make(const std::string& path) {
    const int error = errno;
    return fail(ErrorCode::kSystem, fmt::format("cannot make {}: {}{}", path, error_text(error),
                                                is_shortage(error) ? "" : "; set TMPDIR"));
  }

  std::string folder_;
  std::string path_;
};

// For a `verbena run` inside another.
void add_to_outer_run(const RunCommand& command, const RunRecord& inner, RunRecord& outer) {
  outer.processes += inner.processes;
  outer.queue_pairs += inner.queue_pairs;
  outer.operations += inner.operations;
  outer.bytes += inner.bytes;
  outer.dropped_packets += inner.dropped_packets;
  if (!command.faults.empty()) return;  // They have replaced the outer run's.
  for (std::size_t i = 0; i < inner.has_fired.size(); ++i) {
    if (inner.has_fired[i]) outer.has_fired[i] = true;
  }
}

// Returns the wait status to end with.
int report(const RunCommand& command, const RunRecord& record, int status) {
  for (std::size_t i = 0; i < command.faults.size(); ++i) {
    if (record.has_fired[i]) continue;
    console::note(fmt::format("verbena0: the fault '{}' never fired", command.faults[i]));
  }
  if (command.require_use && record.processes == 0) {
    console::error(
        "no process opened the device; docs/recipes.md says how to make each stack use it");
    if (status == 0) status = W_EXITCODE(kExitFailed, 0);
  }
  if (command.require_use && record.processes != 0 && record.operations == 0) {
    console::note("verbena0: the device was opened, but these processes sent nothing through it");
  }
  if (command.check || command.require_use) {
    const auto count = [](std::uint64_t number, const char* one, const char* ending = "s") {
      return fmt::format("{} {}{}", number, one, number == 1 ? "" : ending);
    };
    console::note(fmt::format(
        "verbena0: totals: {}, {}, {}, {}{}", count(record.processes, "process", "es"),
        count(record.queue_pairs, "queue pair"), count(record.operations, "operation"),
        count(record.bytes, "byte"),
        record.dropped_packets == 0 ? "" : ", " + count(record.dropped_packets, "dropped packet")));
  }
  return status;
}

std::string cannot_write(const std::string& path) {
  return fmt::format("cannot write {}: {}", path, error_text());
}

Result<UniqueFd> begin_trace(const std::string& path) {
  UniqueFd trace(open(path.c_str(), O_WRONLY | O_CREAT | O_TRUNC | O_APPEND | O_CLOEXEC, 0666));
  if (!trace || !device::write_whole(trace.get(), device::trace::kOpening)) {
    return fail(ErrorCode::kSystem, cannot_write(path));
  }
  std::error_code ignored;
  setenv("VERBENA_TRACE", std::filesystem::absolute(path, ignored).c_str(), 1);
  return trace;
}

Result<int> watch_over(const RunCommand& command, const std::function<ExitStatus()>& start) {
  // A limit on file size is to be an error here, and for the command what it was.
  const auto on_size_limit = std::signal(SIGXFSZ, SIG_IGN);
  const UniqueFd trace =
      command.trace.empty() ? UniqueFd() : VERBENA_TRY(begin_trace(command.trace));
  RunRecord* const outer = RunRecord::map();
  RecordFile file;
  const bool needs_record = !command.faults.empty() || command.require_use;
  const Result<RunRecord*> made = needs_record || command.check ? file.create() : nullptr;
  if (!made && needs_record) return tl::unexpected(made.error());
  if (!made) console::note("verbena0: there will be no totals: " + made.error().message);
  RunRecord* const record = made.value_or(nullptr);
  if (!command.faults.empty()) VERBENA_TRY(announce_faults(command));
  if (record != nullptr) {
    record->reports_faults = !command.faults.empty() || (outer != nullptr && outer->reports_faults);
  }
  const int status = VERBENA_TRY(run_child([&](const Detach&) {
    std::signal(SIGXFSZ, on_size_limit);
    return start();
  }));
  if (trace && !device::trace::close_unless_in_use(trace.get())) {
    console::error(cannot_write(command.trace));
  }
  if (record == nullptr) return status;
  if (outer != nullptr) add_to_outer_run(command, *record, *outer);
  return report(command, *record, status);
}

}  // namespace

ExitStatus supervise(const RunCommand& command, const std::function<ExitStatus()>& start) {
  return end_as_child(watch_over(command, start));
}

}  // namespace verbena::cli
