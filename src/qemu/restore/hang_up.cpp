#include "qemu/restore/hang_up.hpp"

#include <poll.h>

#include <algorithm>

#include <fmt/format.h>

#include "base/text.hpp"
#include "base/try.hpp"

namespace verbena::qemu {
namespace {

// A QEMU that nothing holds up takes about 60 ms.
constexpr std::chrono::seconds kHangUpPatience(1);
// Of the versions that are tested.
constexpr Version kFirstToSurviveLeaving{10, 0};

bool is_verbena(const Channel& channel) {
  const auto acceptance = record_at<Acceptance>(channel.connection().answer());
  return acceptance && acceptance->mark == Acceptance::kMark;
}

Expected<> await_delivery(Peer& peer) {
  return peer.await([&] { return peer.main().completed() == peer.main().posted(); });
}

// Whether the peer asks for more after the message that was just sent. If not, it has taken it.
Expected<bool> wants_more(Peer& peer) {
  Channel& channel = peer.main();
  VERBENA_TRY(await_delivery(peer));
  const bool always_hangs_up = is_verbena(channel);
  const Expected<> asked = peer.await([&] { return channel.is_peer_ready(); },
                                      always_hangs_up ? peer.timeout() : kHangUpPatience);
  if (asked) return true;
  if (asked.error().code == ErrorCode::kPeerFailed) return false;
  if (asked.error().code != ErrorCode::kTimedOut || always_hangs_up) {
    return tl::unexpected(asked.error());
  }
  // QEMU has one receive, which it posts again when it takes a message.
  channel.probe();
  const Expected<> landed = await_delivery(peer);
  if (landed || landed.error().code == ErrorCode::kTimedOut) {
    return landed.map([] { return false; });
  }
  if (peer.hangs_up_within(peer.timeout())) return false;
  return fail(ErrorCode::kTimedOut,
              "QEMU was slow to read the end of the stream, and has not hung up");
}

// A QEMU that expects other device state reads on into the description, and then exits or waits.
// The last byte goes by itself, so that neither looks like the silence of a QEMU that is done.
Expected<bool> is_satisfied_by_the_end(StreamWriter& stream, Peer& peer) {
  stream.out().put(Tag::kEof);
  VERBENA_TRY(stream.flush());
  // With suppress-vmdesc it reads no description.
  if (!VERBENA_TRY(wants_more(peer))) return true;

  const Bytes description = stream.description();
  stream.out().put(View(description).first(description.size() - 1));
  VERBENA_TRY(stream.flush_and_confirm());
  stream.out().put(View(description).last(1));
  VERBENA_TRY(stream.flush());
  return !VERBENA_TRY(wants_more(peer));
}

}  // namespace

Expected<> end_stream(StreamWriter& stream, Peer& peer) {
  const Expected<bool> is_satisfied = is_satisfied_by_the_end(stream, peer);
  if (peer.main().has_reported_error()) {
    return fail(ErrorCode::kRefused,
                "QEMU failed at the very end of the stream; its own messages say more");
  }
  if (!is_satisfied) return tl::unexpected(is_satisfied.error());
  if (*is_satisfied) return {};
  return fail(ErrorCode::kRefused,
              "QEMU expects more device state than the file has; start the same version or a later "
              "one, with the same devices and -cpu as the guest was saved with");
}

bool may_leave(Peer& peer, const Outline& outline) {
  return peer.hangs_up_within(kHangUpPatience) ||
         outline.machine_version() >= kFirstToSurviveLeaving;
}

Expected<> leave_regardless(Peer& peer, const Stats& stats) {
  stats.notice(
      fmt::format("the guest runs, but QEMU has not hung up, and 7.2 aborts if it is left first; "
                  "give it `stop` and `cont` within {}",
                  duration_text(peer.timeout())));
  peer.heed_cancel();
  if (peer.hangs_up_within(peer.timeout())) return {};

  peer.ignore_cancel();
  peer.close_return_path();
  if (!peer.hangs_up_within(kHangUpPatience)) {
    // A process that is still dumping core keeps its connections, but the software device in it
    // no longer answers.
    peer.main().probe();
    if (await_delivery(peer)) return {};
  }
  return fail(ErrorCode::kRefused,
              "QEMU did not hang up, and ended when it was left, as 7.2 does while an emulated "
              "guest spins with interrupts off; restore by precopy, or in QEMU 10");
}

void HeldConnections::await_hang_up() {
  const auto is_closed = [](const auto& channel) { return channel->connection().is_closed(); };
  for (manager_->poll(); std::ranges::none_of(channels_, is_closed); manager_->poll()) {
    pollfd events{.fd = manager_->fd(), .events = POLLIN};
    poll(&events, 1, -1);
  }
}

}  // namespace verbena::qemu
