#include "cli/commands/interrupt.hpp"

#include <poll.h>
#include <sys/eventfd.h>
#include <sys/signalfd.h>

#include <array>
#include <chrono>
#include <csignal>
#include <optional>
#include <stdexcept>

#include "base/system_error.hpp"
#include "base/thread.hpp"

namespace verbena::cli {
namespace {

sigset_t interrupting_signals() {
  sigset_t signals;
  sigemptyset(&signals);
  sigaddset(&signals, SIGINT);
  sigaddset(&signals, SIGTERM);
  struct sigaction hangup{};
  sigaction(SIGHUP, nullptr, &hangup);
  if (hangup.sa_handler != SIG_IGN) sigaddset(&signals, SIGHUP);  // It is ignored under nohup.
  return signals;
}

void die_of(int signal) {
  std::signal(signal, SIG_DFL);
  const sigset_t signals = interrupting_signals();
  pthread_sigmask(SIG_UNBLOCK, &signals, nullptr);
  std::raise(signal);
}

}  // namespace

Interrupt::Interrupt(int lifeline) {
  // A closed pipe and a limit on file size are to be errors that get a message.
  std::signal(SIGPIPE, SIG_IGN);
  std::signal(SIGXFSZ, SIG_IGN);

  const sigset_t signals = interrupting_signals();
  signals_.reset(signalfd(-1, &signals, SFD_CLOEXEC));
  finished_.reset(eventfd(0, EFD_CLOEXEC));
  if (!signals_ || !finished_) {
    throw std::runtime_error("cannot watch for signals: " + error_text());
  }
  pthread_sigmask(SIG_BLOCK, &signals, nullptr);
  watcher_ = start_thread("interrupt", [this, lifeline] { watch(lifeline); });
}

Interrupt::~Interrupt() {
  eventfd_write(finished_.get(), 1);
  watcher_.join();
}

bool Interrupt::has_come(const std::stop_token& token) {
  const sigset_t signals = interrupting_signals();
  sigset_t pending;
  sigpending(&pending);
  sigandset(&pending, &pending, &signals);
  return sigisemptyset(&pending) == 0 || token.stop_requested();
}

void Interrupt::watch(int lifeline) {
  using Clock = std::chrono::steady_clock;
  std::array<pollfd, 3> events{
      {{finished_.get(), POLLIN}, {signals_.get(), POLLIN}, {lifeline, POLLRDHUP}}};
  auto& [finished, signalled, cut] = events;
  std::optional<Clock::time_point> first_signal;

  while (finished.revents == 0) {
    if (poll(events.data(), events.size(), -1) < 0) continue;
    if (cut.revents != 0) {
      cut.fd = -1;
      request_.request_stop();
    }
    signalfd_siginfo signal{};
    if (signalled.revents == 0) continue;
    request_.request_stop();  // While the signal is still pending; see `has_come`.
    if (read(signals_.get(), &signal, sizeof signal) <= 0) continue;
    // One order to stop often arrives twice: sent to the process, and to its group.
    if (!first_signal) first_signal = Clock::now();
    if (Clock::now() - *first_signal >= std::chrono::seconds(1)) {
      die_of(static_cast<int>(signal.ssi_signo));
    }
  }
}

}  // namespace verbena::cli
