#include "verbena/migration.hpp"

#include <poll.h>

#include <thread>

#include "api/hook_queue.hpp"
#include "api/listener.hpp"
#include "base/thread.hpp"
#include "base/try.hpp"
#include "errors/guarded.hpp"

namespace verbena {

class Migration::Work {
 public:
  static Result<std::unique_ptr<Work>> create(const std::stop_token& callers_cancel) {
    UniqueFd event(eventfd(0, EFD_CLOEXEC | EFD_NONBLOCK));
    if (!event) return rdma::cannot("create an eventfd");
    return std::make_unique<Work>(std::move(event), callers_cancel);
  }

  Work(UniqueFd event, const std::stop_token& callers_cancel)
      : hook_queue_(std::move(event)), on_callers_cancel_(callers_cancel, [this] { cancel(); }) {}
  Work(const Work&) = delete;
  Work& operator=(const Work&) = delete;
  ~Work() {
    cancel();
    if (thread_.joinable()) finish(HookQueue::Scope::kOnlyAwaited);
  }

  void relay(Options& options) {
    options.cancel = stop_.get_token();
    options.on_progress = hook_queue_.posted(std::move(options.on_progress));
    options.on_log = hook_queue_.posted(std::move(options.on_log));
  }
  template <class... Hooks>
  void relay_hooks(Hooks&... hooks) {
    ((hooks = hook_queue_.awaited(std::move(hooks))), ...);
  }

  void start(std::invocable auto migrate) {
    thread_ = start_thread("verbena-engine", [this, migrate = std::move(migrate)]() mutable {
      report_ = migrate();
      hook_queue_.close();
    });
  }

  [[nodiscard]] int fd() const { return hook_queue_.fd(); }
  void cancel() { stop_.request_stop(); }

  std::optional<Report> poll() {
    return hook_queue_.deliver(HookQueue::Scope::kAll) ? std::optional(report_) : std::nullopt;
  }

  const Report& finish(HookQueue::Scope scope) {
    for (pollfd event{.fd = fd(), .events = POLLIN}; !hook_queue_.deliver(scope);) {
      ::poll(&event, 1, -1);
    }
    return report_;
  }

 private:
  HookQueue hook_queue_;
  std::stop_source stop_;
  std::stop_callback<std::function<void()>> on_callers_cancel_;
  Report report_;  // The thread's, until it closes the hook queue.
  std::jthread thread_;
};

Result<Migration> Migration::send(Source source, std::string address, SendOptions options) {
  return guarded([&]() -> Result<Migration> {
    auto work = VERBENA_TRY(Work::create(options.cancel));
    work->relay(options);
    work->relay_hooks(source.pause, source.save_state, source.resume, source.throttle,
                      source.collect_dirty);
    work->start([source = std::move(source), address = std::move(address),
                 options = std::move(options)] { return verbena::send(source, address, options); });
    return Migration(std::move(work));
  });
}

Result<Migration> Migration::receive(Receiver& receiver, Destination destination) {
  const std::shared_ptr<Receiver::Listener> listener = receiver.listener_;
  Options options = VERBENA_TRY(guarded([&] { return listener->claim(); }));
  Result<Migration> migration = guarded([&]() -> Result<Migration> {
    auto work = VERBENA_TRY(Work::create(options.cancel));
    work->relay(options);
    work->relay_hooks(destination.place, destination.load_state, destination.resume);
    if (destination.qemu) work->relay_hooks(destination.qemu->keep);
    work->start(
        [listener, destination = std::move(destination), options = std::move(options)]() mutable {
          return listener->receive(destination, std::move(options));
        });
    return Migration(std::move(work));
  });
  if (!migration) listener->release();
  return migration;
}

Migration::Migration(std::unique_ptr<Work> work) : work_(std::move(work)) {}
Migration::Migration(Migration&&) noexcept = default;
Migration& Migration::operator=(Migration&&) noexcept = default;
Migration::~Migration() = default;

int Migration::fd() const { return work_->fd(); }
std::optional<Report> Migration::poll() { return work_->poll(); }
Report Migration::wait() { return work_->finish(HookQueue::Scope::kAll); }
void Migration::cancel() const { work_->cancel(); }

}  // namespace verbena
