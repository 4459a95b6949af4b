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
#include "device/debug/trace_file.hpp"

namespace verbena::cli {
namespace {

// `--seed` has set the variable, if it was given.
Result<std::uint64_t> choose_seed() {
  const char* given = std::getenv("VERBENA_SEED");
  if (given == nullptr || *given == '\0') return std::random_device()();
  const auto seed = device::faults::parse_seed(given);
  if (!seed) return fail(ErrorCode::kInvalidArgument, "VERBENA_SEED: " + seed.error().message);
  return *seed;
}

// A file in which the device, in any process, sets a byte for each fault that fires.
class Firings {
 public:
  Firings() = default;
  Firings(const Firings&) = delete;
  Firings& operator=(const Firings&) = delete;
  ~Firings() {
    if (file_) unlink(path_.c_str());
  }

  Result<> announce(const RunCommand& command) {
    const char* folder = std::getenv("TMPDIR");
    path_ = fmt::format("{}/verbena-faults-XXXXXX", folder != nullptr ? folder : "/tmp");
    file_.reset(mkostemp(path_.data(), O_CLOEXEC));
    if (!file_) {
      const int error = errno;
      return fail(ErrorCode::kSystem, fmt::format("cannot make {}: {}{}", path_, error_text(error),
                                                  is_shortage(error) ? "" : "; set TMPDIR"));
    }
    fchmod(file_.get(), 0622);  // The command may become another user.
    const std::uint64_t seed = VERBENA_TRY(choose_seed());
    setenv("VERBENA_FIRINGS", path_.c_str(), 1);
    setenv("VERBENA_FAULTS", fmt::format("{}", fmt::join(command.faults, ";")).c_str(), 1);
    setenv("VERBENA_SEED", std::to_string(seed).c_str(), 1);
    console::note(fmt::format("verbena0: faults have --seed {}", seed));
    return {};
  }

  void report(const std::vector<std::string>& faults) const {
    for (std::size_t i = 0; i < faults.size(); ++i) {
      char mark = 0;
      if (pread(file_.get(), &mark, 1, static_cast<off_t>(i)) == 1 && mark != 0) continue;
      console::note(fmt::format("verbena0: the fault '{}' never fired", faults[i]));
    }
  }

 private:
  std::string path_;
  UniqueFd file_;
};

std::string cannot_write(const std::string& path) {
  return fmt::format("cannot write {}: {}", path, error_text());
}

Result<UniqueFd> begin_trace(const std::string& path) {
  UniqueFd trace(open(path.c_str(), O_WRONLY | O_CREAT | O_TRUNC | O_APPEND | O_CLOEXEC, 0666));
  if (!trace || !device::trace::write_whole(trace.get(), device::trace::kOpening)) {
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
  Firings firings;
  if (!command.faults.empty()) VERBENA_TRY(firings.announce(command));
  const int status = VERBENA_TRY(run_child([&](const Detach&) {
    std::signal(SIGXFSZ, on_size_limit);
    return start();
  }));
  firings.report(command.faults);
  if (trace && !device::trace::close_unless_in_use(trace.get())) {
    console::error(cannot_write(command.trace));
  }
  return status;
}

}  // namespace

ExitStatus supervise(const RunCommand& command, const std::function<ExitStatus()>& start) {
  return end_as_child(watch_over(command, start));
}

}  // namespace verbena::cli
