#pragma once

#include <functional>

#include "base/clock.hpp"
#include "errors/failure.hpp"
#include "qemu/format/bytes.hpp"

namespace verbena::qemu {

// What carries the stream to a QEMU destination, and its return path back. A wait fails on a
// cancel, after the time-out, and with ErrorCode::kPeerFailed when QEMU has left.
class Transport {
 public:
  using Condition = std::function<bool()>;

  Transport() = default;
  Transport(const Transport&) = delete;
  Transport& operator=(const Transport&) = delete;
  virtual ~Transport() = default;

  // Whether `send` would begin at once.
  [[nodiscard]] virtual bool is_ready() const = 0;
  virtual Expected<> send(View bytes) = 0;

  [[nodiscard]] virtual bool has_replies() const = 0;
  // The next bytes of the return path, of which there are some.
  virtual Expected<Bytes> take_replies() = 0;
  // After each `take_replies` but the last.
  virtual Expected<> ask_for_replies() { return {}; }

  virtual Expected<> await(const Condition& is_done, Clock::duration patience) = 0;
  Expected<> await(const Condition& is_done) { return await(is_done, timeout()); }
  [[nodiscard]] virtual Clock::duration timeout() const = 0;
  // Any thread may have a wait look at its condition again.
  virtual void wake() const = 0;
  // From here on the restore runs to its end.
  virtual void ignore_cancel() = 0;
  // In both directions.
  [[nodiscard]] virtual std::uint64_t bytes_carried() const = 0;
};

}  // namespace verbena::qemu
