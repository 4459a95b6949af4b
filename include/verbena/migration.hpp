#pragma once

#include <memory>
#include <optional>
#include <string>

#include "verbena/destination.hpp"

namespace verbena {

// A migration for a program with an event loop: watch `fd`, and call `poll` when it is readable.
//
// The engine works on threads of its own, and every hook but `on_outage` runs inside `poll` or
// `wait`. It waits for the hooks of Source and Destination, so a loop that is slow to poll
// lengthens the pause. The loop goes on turning after `Source::pause`: until `resume`, it must
// write nothing to the regions. One thread at a time may use it, and no hook may call `poll` or
// `wait`, or destroy it.
class Migration {
 public:
  // As `verbena::send` and `Receiver::receive`. They fail with kSystem for lack of a thread or a
  // descriptor, and with kInvalidArgument if the receiver is in use; all else is in the report.
  static Result<Migration> send(Source source, std::string address, SendOptions options = {});
  static Result<Migration> receive(Receiver& receiver, Destination destination);

  Migration(Migration&&) noexcept;
  Migration& operator=(Migration&&) noexcept;
  // Cancels it if it has not ended, and waits for that, running the hooks that are still due. It
  // may complete all the same: to learn who owns the workload, `cancel` and `wait` first.
  ~Migration();

  // Readable while `poll` has something to do, and for good after the end. Do not read or close it.
  [[nodiscard]] int fd() const;
  // Runs the hooks that are due, and returns the report once there is one. It never waits. An
  // exception from `on_progress` or `on_log` comes out of it, and the migration goes on.
  [[nodiscard]] std::optional<Report> poll();
  // Polls until the end. The other end must not need this thread meanwhile.
  [[nodiscard]] Report wait();
  // As `Options::cancel`. Any thread may call it, and so may a hook. To change a migration in
  // other ways, see `SendOptions::steering`.
  void cancel() const;

 private:
  class Work;
  explicit Migration(std::unique_ptr<Work> work);
  std::unique_ptr<Work> work_;
};

}  // namespace verbena
