#include "qemu/rdma/peer.hpp"

#include <fmt/format.h>

#include "base/text.hpp"
#include "base/try.hpp"

namespace verbena::qemu {
namespace {

// Every message costs a round trip, and QEMU's half of it is mostly shorter than a wake-up.
constexpr std::chrono::microseconds kSpin(50);
constexpr std::chrono::milliseconds kLastWord(200);

}  // namespace

tl::unexpected<Error> silence(Clock::duration patience) {
  return fail(ErrorCode::kTimedOut,
              fmt::format("QEMU has been silent for {}; see whether it is stopped, or raise the "
                          "time-out",
                          duration_text(patience)));
}

Peer::Peer(rdma::ConnectionManager& manager, const rdma::Waiter& waiter, Stats& stats,
           std::chrono::milliseconds timeout, std::function<void()> on_wake)
    : manager_(manager),
      waiter_(waiter),
      stats_(stats),
      timeout_(timeout),
      on_wake_(std::move(on_wake)) {}

Expected<> Peer::health() const {
  if (watches_main_) VERBENA_TRY(main().health());
  return return_path().health();
}

Expected<> Peer::await(const std::function<bool()>& is_done, Clock::duration patience) {
  if (heeds_cancel_) VERBENA_TRY(waiter_.check_cancelled());
  const Time start = Clock::now();
  Time next_progress = stats_.show_progress();
  do {
    for (const auto& channel : channels_) channel->poll();
    if (is_done()) return {};
  } while (Clock::now() < start + kSpin);

  while (true) {
    manager_.poll();
    if (on_wake_) on_wake_();
    std::vector<int> descriptors{manager_.fd()};
    for (const auto& channel : channels_) {
      channel->poll_and_arm();
      descriptors.push_back(channel->connection().completion_fd());
    }
    if (is_done()) return {};
    if (watches_health_) VERBENA_TRY(health());
    if (heeds_cancel_) VERBENA_TRY(waiter_.check_cancelled());
    if (Clock::now() >= start + patience) return silence(patience);
    waiter_.wait(descriptors, std::min(start + patience, next_progress));
    next_progress = stats_.show_progress();
  }
}

Expected<> Peer::sleep_until(Time time, const std::function<bool()>& is_disturbed) {
  const Expected<> slept =
      await([&] { return Clock::now() >= time || (is_disturbed && is_disturbed()); },
            time - Clock::now());
  return !slept && slept.error().code == ErrorCode::kTimedOut ? Expected<>() : slept;
}

bool Peer::hangs_up_within(Clock::duration patience) {
  watches_health_ = false;
  const Expected<> closed = await(
      [&] { return main().connection().is_closed() || return_path().connection().is_closed(); },
      patience);
  watches_health_ = true;
  return closed.has_value();
}

Expected<> Peer::send(Channel& channel, Type type, View payload) {
  VERBENA_TRY(await([&] { return channel.is_peer_ready() && channel.can_send(); }));
  channel.spend_ready();
  channel.send(type, payload);
  return {};
}

Expected<Bytes> Peer::ask(Type type, View payload, Type reply) {
  VERBENA_TRY(send(main(), type, payload));
  VERBENA_TRY(await([&] { return main().has_message(); }));
  Message answer = main().take_message();
  if (answer.type != reply) return violation("the wrong kind of reply");
  return std::move(answer.payload);
}

Expected<> Peer::post(Channel& channel, Type type, View payload, std::uint32_t repeat) {
  VERBENA_TRY(await([&] { return channel.can_send(); }));
  channel.send(type, payload, repeat);
  return {};
}

Expected<Message> Peer::receive() {
  VERBENA_TRY(post(main(), Type::kReady));
  VERBENA_TRY(await([&] { return main().has_message(); }));
  return main().take_message();
}

void Peer::give_up() {
  if (channels_.empty() || !main().health()) return;
  ignore_cancel();
  if (!await([&] { return main().can_send(); }, kLastWord)) return;
  main().send(Type::kError);
  std::ignore = await([&] { return main().can_send(); }, kLastWord);
}

std::uint64_t Peer::bytes_carried() const {
  std::uint64_t sum = 0;
  for (const auto& channel : channels_) sum += channel->bytes_carried();
  return sum;
}

}  // namespace verbena::qemu
