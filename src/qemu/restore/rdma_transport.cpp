#include "qemu/restore/rdma_transport.hpp"

#include "base/try.hpp"

namespace verbena::qemu {
namespace {

// A QEMU that expects no return path leaves the request for one unanswered.
constexpr std::chrono::milliseconds kReturnPathPatience(5000);

}  // namespace

Expected<> RdmaTransport::connect(const SocketAddress& address) {
  const Time start = Clock::now();
  VERBENA_TRY(add_channel(address, nullptr, options_.timeout));
  const rdma::Connection& main = peer_.main().connection();
  stats_.connected(main, start);
  const std::optional<Handshake> answer = record_at<Handshake>(main.answer());
  pins_all_ = options_.pin_all && answer && answer->pins_all();
  if (options_.mode != Mode::kPostcopy) return {};

  // QEMU takes a request that comes before it has seen the first one established for a failure.
  VERBENA_TRY(await([&] { return is_ready(); }));
  Expected<> added =
      add_channel(address, main.domain(), std::min(kReturnPathPatience, options_.timeout));
  if (added || added.error().code == ErrorCode::kCancelled ||
      added.error().code == ErrorCode::kSystem) {
    return added;
  }
  return fail(ErrorCode::kRefused,
              "QEMU takes no return path; start it with `-incoming defer`, and give it "
              "`migrate_set_capability postcopy-ram on` before `migrate_incoming`; a QEMU later "
              "than 10.0 may refuse postcopy over RDMA, so have it listen on unix:PATH, and send "
              "the guest there");
}

Expected<> RdmaTransport::add_channel(const SocketAddress& address,
                                      std::shared_ptr<rdma::ProtectionDomain> domain,
                                      std::chrono::milliseconds patience) {
  const Time deadline = Clock::now() + patience;
  auto channel = VERBENA_TRY(
      Channel::create(VERBENA_TRY(rdma::Connection::towards(*manager_, address, waiter_, deadline)),
                      std::move(domain)));
  const Handshake handshake = Handshake::with(options_.pin_all && options_.mode != Mode::kPostcopy);
  VERBENA_TRY(channel->connection().connect(bytes_of(handshake), waiter_, deadline));
  peer_.add(std::move(channel));
  return {};
}

Expected<> RdmaTransport::send(View bytes) {
  // Divided from the end, so that a hook stays whole and last in its message.
  while (!bytes.empty()) {
    const std::size_t size = (bytes.size() - 1) % kMaxPayload + 1;
    VERBENA_TRY(peer_.send(peer_.main(), Type::kStream, bytes.first(size)));
    bytes = bytes.subspan(size);
  }
  return {};
}

Expected<Bytes> RdmaTransport::take_replies() {
  Message message = peer_.return_path().take_message();
  if (message.type != Type::kStream) return violation("something else on the return path");
  return std::move(message.payload);
}

// QEMU sends its first message unasked, and has one buffer for READYs. So there is never a first
// READY, which a second could overwrite.
Expected<> RdmaTransport::ask_for_replies() {
  return peer_.post(peer_.return_path(), Type::kReady);
}

}  // namespace verbena::qemu
