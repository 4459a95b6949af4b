// A QEMU that migrates to us. The input is its messages: type, repeat, length and payload.

#include <fcntl.h>

#include "fuzz/false_qemu.hpp"
#include "fuzz/qemu_streams.hpp"
#include "qemu/format/saved_guest.hpp"

namespace verbena::fuzz::qemu_source {
namespace {

using namespace qemu;

constexpr off_t kDiskSize = 1 << 20;

class Source : FalseQemu {
 public:
  void connect(const std::string& address, bool pin_all) {
    const Time deadline = Clock::now() + kQemuPatience;
    auto connection =
        rdma::Connection::towards(*manager, rdma::resolve(address)->front(), *waiter, deadline);
    auto channel = Channel::create(std::move(connection.value()), nullptr).value();
    const Handshake handshake = Handshake::with(pin_all);
    require(channel->connection().connect(bytes_of(handshake), *waiter, deadline).has_value(),
            "a QEMU can connect");
    peer.add(std::move(channel));
    if (peer.has_return_path()) post(peer.return_path(), Type::kReady);
  }

  void speak(Choices& choices) {
    while (is_asked_for_more() && choices.any_left()) {
      const Type type{choices.number()};
      const std::uint8_t repeat = choices.number();
      if (type != Type::kReady) peer.main().spend_ready();
      post(peer.main(), type, expand(choices.bytes(choices.number())), repeat);
    }
  }

 private:
  bool is_asked_for_more() {
    Channel& back = peer.return_path();
    while (peer.await([&] { return peer.main().is_peer_ready() || back.has_message(); })) {
      if (!back.has_message()) {
        while (peer.main().has_message()) peer.main().take_message();
        return true;
      }
      const Message message = back.take_message();
      if (message.type != Type::kStream) continue;
      if (record_at<Be16>(message.payload) == static_cast<std::uint16_t>(Reply::kShut)) break;
      post(back, Type::kReady);
    }
    return false;
  }
};

bool run(View input) {
  Choices choices(input);
  const UniqueFd file(memfd_create("guest", MFD_CLOEXEC | MFD_ALLOW_SEALING));
  require(ftruncate(file.get(), kDiskSize) == 0 && fcntl(file.get(), F_ADD_SEALS, F_SEAL_GROW) == 0,
          "the disk can be made");
  const std::stop_source cancel;
  Receiver receiver = Receiver::listen("127.0.0.1:0", {.device = Device::kSoft,
                                                       .timeout = kQemuPatience,
                                                       .cancel = cancel.get_token()})
                          .value();
  const std::string address = receiver.address();
  Destination destination{.qemu = QemuFile{file.get()}};
  auto report = std::async(std::launch::async, [&] { return receiver.receive(destination); });
  {
    Source source;
    const bool pin_all = choices.flag();
    source.connect(address, pin_all);
    if (choices.flag()) source.connect(address, pin_all);
    source.speak(choices);
  }
  cancel.request_stop();
  if (report.get().status != Status::kCompleted) return false;
  require(ftruncate(file.get(), lseek(file.get(), 0, SEEK_CUR)) == 0 &&
              SavedGuest::index(file.get(), [] { return Expected<>(); }),
          "a guest that was saved can be restored");
  return true;
}

Bytes honest_migration(bool pin_all, bool has_return_path) {
  Bytes input = bytes_from({pin_all, has_return_path});
  const auto say = [&](Type type, View payload = {}) {
    const Bytes abridged = abridge(payload);
    append(input, bytes_from({static_cast<std::uint8_t>(type), 1,
                              static_cast<std::uint8_t>(abridged.size())}));
    append(input, abridged);
  };
  const test::Guest guest;
  Encoder out(guest.outline);
  const auto flush = [&] {
    say(Type::kStream, out.bytes());
    out.clear();
  };
  out.header();
  if (has_return_path) out.command(Command::kOpenReturnPath);
  out.start_section();
  out.block_list();
  out.end_section();
  out.begin_section(Tag::kPart);
  std::memset(out.at(out.data_page(0, 1)), 1, test::kPage);
  out.put(record::kHook);
  flush();
  say(Type::kBlocksRequest);
  say(Type::kRegisterRequest, bytes_of(Registration{.further_chunks = 1}));
  say(Type::kCompress, bytes_of(Fill{.size = kChunk}));
  say(Type::kUnregisterRequest, bytes_of(Registration{}));
  say(Type::kRegisterFinished);
  out.end_section();
  out.begin_section(Tag::kEnd);
  out.zero_page(1, 2);
  out.end_section();
  out.put(Tag::kEof);
  out.put(Tag::kDescription);
  out.put(std::uint32_t{2});
  out.put(test::text("{}"));
  flush();
  return input;
}

std::vector<Bytes> seeds() {
  return {honest_migration(false, true), honest_migration(true, false)};
}

const bool is_added = add_target("qemu_source", {run, seeds});

}  // namespace
}  // namespace verbena::fuzz::qemu_source
