#include "cli/supervisor.hpp"

#include <fcntl.h>
#include <sys/prctl.h>
#include <sys/resource.h>
#include <sys/stat.h>
#include <sys/wait.h>

#include <csignal>
#include <filesystem>
#include <random>

#include <fmt/format.h>

#include "base/system_error.hpp"
#include "base/try.hpp"
#include "base/unique_fd.hpp"
#include "cli/console.hpp"
#include "device/faults/spec.hpp"
#include "device/os/trace_file.hpp"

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
      return fail(ErrorCode::kSystem,
                  fmt::format("cannot make {}: {}; set TMPDIR", path_, error_text()));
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

// Returns the child's wait status.
Result<int> run_child(const std::function<ExitStatus()>& start) {
  sigset_t passed;
  sigset_t before;
  sigfillset(&passed);
  // The terminal stops and continues both of us by itself.
  for (const int signal : {SIGTSTP, SIGTTIN, SIGTTOU, SIGCONT}) sigdelset(&passed, signal);
  sigprocmask(SIG_BLOCK, &passed, &before);
  const auto on_child = std::signal(SIGCHLD, SIG_DFL);
  const pid_t parent = getpid();
  const pid_t child = fork();
  if (child < 0) return fail(ErrorCode::kSystem, "cannot start the command: " + error_text());
  if (child == 0) {
    prctl(PR_SET_PDEATHSIG, SIGKILL);
    std::signal(SIGCHLD, on_child);
    sigprocmask(SIG_SETMASK, &before, nullptr);
    _exit(getppid() == parent ? start() : kExitFailed);
  }
  int status = 0;
  while (waitpid(child, &status, WNOHANG) == 0) {
    siginfo_t from{};
    const int signal = sigwaitinfo(&passed, &from);
    // What the kernel sends, such as Ctrl-C, has reached the child too. But it tells only a
    // session's leader of a hang-up.
    const bool is_hang_up = signal == SIGHUP && getsid(0) == parent;
    if (signal > 0 && (from.si_code <= 0 || is_hang_up)) kill(child, signal);
  }
  return status;
}

Result<int> watch_over(const RunCommand& command, const std::function<ExitStatus()>& start) {
  const UniqueFd trace =
      command.trace.empty() ? UniqueFd() : VERBENA_TRY(begin_trace(command.trace));
  Firings firings;
  if (!command.faults.empty()) VERBENA_TRY(firings.announce(command));
  const int status = VERBENA_TRY(run_child(start));
  firings.report(command.faults);
  if (trace && !device::trace::close_unless_in_use(trace.get())) {
    console::error(cannot_write(command.trace));
  }
  return status;
}

}  // namespace

ExitStatus supervise(const RunCommand& command, const std::function<ExitStatus()>& start) {
  const Result<int> status = watch_over(command, start);
  if (!status) {
    console::error(status.error().message);
    return kExitFailed;
  }
  if (WIFEXITED(*status)) return static_cast<ExitStatus>(WEXITSTATUS(*status));
  const rlimit no_core{};  // Ours would replace the command's.
  setrlimit(RLIMIT_CORE, &no_core);
  std::signal(WTERMSIG(*status), SIG_DFL);
  sigset_t fatal;
  sigemptyset(&fatal);
  sigaddset(&fatal, WTERMSIG(*status));
  sigprocmask(SIG_UNBLOCK, &fatal, nullptr);
  std::raise(WTERMSIG(*status));
  return kExitFailed;
}

}  // namespace verbena::cli
