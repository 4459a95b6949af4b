#include "cli/commands/child.hpp"

#include <fcntl.h>
#include <sys/mman.h>
#include <sys/prctl.h>
#include <sys/resource.h>
#include <sys/wait.h>
#include <unistd.h>

#include <atomic>
#include <csignal>

#include "cli/output/console.hpp"
#include "cli/process.hpp"

namespace verbena::cli {
namespace {

constexpr int kAttached = -1;

// Lets go of all that the caller's shell or pipeline could be waiting on.
void become_daemon() {
  prctl(PR_SET_PDEATHSIG, 0);
  setsid();
  std::ignore = chdir("/");
  close(STDIN_FILENO);  // Its number is free then, however low the limit.
  open("/dev/null", O_RDWR | O_CLOEXEC);
  for (const int stream : {STDOUT_FILENO, STDERR_FILENO}) dup2(STDIN_FILENO, stream);
  sigset_t none;
  sigemptyset(&none);
  pthread_sigmask(SIG_SETMASK, &none, nullptr);
}

}  // namespace

Result<int> run_child(const std::function<ExitStatus(const Detach&)>& work) {
  void* shared = mmap(nullptr, sizeof(std::atomic<int>), PROT_READ | PROT_WRITE,
                      MAP_SHARED | MAP_ANONYMOUS, -1, 0);
  if (shared == MAP_FAILED) return cannot_start_process();
  std::atomic<int>& early_status = *new (shared) std::atomic<int>(kAttached);

  sigset_t passed;
  sigset_t before;
  sigfillset(&passed);
  // The terminal stops and continues both of us by itself.
  for (const int signal : {SIGTSTP, SIGTTIN, SIGTTOU, SIGCONT}) sigdelset(&passed, signal);
  sigprocmask(SIG_BLOCK, &passed, &before);
  const auto on_child = std::signal(SIGCHLD, SIG_DFL);
  const pid_t parent = getpid();
  const pid_t child = fork();
  if (child < 0) return cannot_start_process();
  if (child == 0) {
    prctl(PR_SET_PDEATHSIG, SIGKILL);
    std::signal(SIGCHLD, on_child);
    sigprocmask(SIG_SETMASK, &before, nullptr);
    const Detach detach = [&](ExitStatus status) {
      become_daemon();
      early_status = status;
      kill(parent, SIGCHLD);
    };
    _exit(getppid() == parent ? work(detach) : kExitFailed);
  }
  int status = 0;
  while (waitpid(child, &status, WNOHANG) == 0) {
    if (early_status != kAttached) return W_EXITCODE(early_status, 0);
    siginfo_t from{};
    const int signal = sigwaitinfo(&passed, &from);
    // What the kernel sends, such as Ctrl-C, has reached the child too. But it tells only a
    // session's leader of a hang-up.
    const bool is_hang_up = signal == SIGHUP && getsid(0) == parent;
    if (signal > 0 && (from.si_code <= 0 || is_hang_up)) kill(child, signal);
  }
  return early_status == kAttached ? status : W_EXITCODE(early_status, 0);
}

ExitStatus end_as_child(const Result<int>& status) {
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
