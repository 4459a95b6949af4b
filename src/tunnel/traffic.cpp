#include "tunnel/traffic.hpp"

#include "tunnel/messages.hpp"

namespace verbena::tunnel {
namespace {

constexpr std::chrono::milliseconds kProgressInterval(100);
// A stream of short messages may run this far ahead of the limit, so that they do not wait for the
// time that other streams' bulk data has taken.
constexpr std::chrono::milliseconds kLeadOfShortMessages(100);
constexpr std::uint64_t kStepsPerSecond = 200;

}  // namespace

Traffic::Traffic(std::uint64_t bytes_per_second, std::function<void(const Progress&)> on_progress)
    : limit_(bytes_per_second),
      longest_step_(bytes_per_second == 0 ? kMaxChunk
                                          : std::clamp<std::uint64_t>(
                                                bytes_per_second / kStepsPerSecond, 1, kMaxChunk)),
      on_progress_(std::move(on_progress)),
      limiter_(bytes_per_second) {}

Time Traffic::add(std::size_t bytes, std::size_t on_the_link) {
  const std::scoped_lock lock(mutex_);
  const Time now = Clock::now();
  bytes_ += bytes;
  if (const auto passed = now - began_ - shown_.elapsed;
      on_progress_ && passed >= kProgressInterval) {
    const auto moved = static_cast<double>(bytes_ - shown_.payload);
    shown_ = {.elapsed = now - began_,
              .payload = bytes_,
              .rate = moved / std::chrono::duration<double>(passed).count()};
    on_progress_(shown_);
  }
  const Time paid = limiter_.schedule(on_the_link, now);
  return bytes <= kMaxInline && bytes < longest_step_ ? paid - kLeadOfShortMessages : paid;
}

void Traffic::restart() {
  const std::scoped_lock lock(mutex_);
  began_ = Clock::now();
  bytes_ = 0;
  shown_ = {};
}

}  // namespace verbena::tunnel
