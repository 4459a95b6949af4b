// A QEMU in which we restore a guest. The input spoils its answers and fills its return path.

#include "fuzz/false_qemu.hpp"
#include "fuzz/qemu_streams.hpp"

namespace verbena::fuzz::qemu_destination {
namespace {

using namespace qemu;

constexpr std::uint64_t kBlockSize = 2 * kChunk;

const test::Guest& guest() {
  static const test::Guest two_blocks{
      .outline = {.ram_section = 2, .blocks = {{"a", kBlockSize}, {"b", kBlockSize}}}};
  return two_blocks;
}

class Incoming : FalseQemu {
 public:
  explicit Incoming(Choices& choices) : choices_(choices) {}

  [[nodiscard]] std::string address() const { return address_.text(); }

  void accept(bool pin_all) {
    std::optional<rdma::Request> request;
    for (const std::array descriptors{manager->fd()}; !request;) {
      waiter->wait(descriptors, Clock::now() + kQemuPatience);
      manager->poll();
      request = manager->take_request();
    }
    auto channel =
        Channel::create(rdma::Connection::adopt(*manager, std::move(*request)), domain_).value();
    rdma::Connection& connection = channel->connection();
    peer.add(std::move(channel));
    require(connection.accept(bytes_of(Handshake::with(pin_all))) &&
                peer.await([&] { return connection.is_established(); }),
            "a QEMU can accept");
    if (domain_) return;
    domain_ = connection.domain();
    ram_ = rdma::Buffer::create(*domain_, kBlockSize, rdma::Access::kRemoteWrite).value();
    post(peer.main(), Type::kReady);
  }

  void serve() {
    while (peer.await([&] { return peer.main().has_message(); })) {
      const Message message = peer.main().take_message();
      if (message.type == Type::kBlocksRequest) {
        const RemoteBlock block{.address = ram_address(), .size = kBlockSize, .rkey = ram_key()};
        Bytes table;
        for (int count = 0; count < 2; ++count) append(table, bytes_of(block));
        answer(Type::kBlocksResult, table);
      } else if (message.type == Type::kRegisterRequest) {
        answer(Type::kRegisterResult,
               bytes_of(Registered{.rkey = ram_key(), .block_address = ram_address()}));
      }
      if (peer.has_return_path()) {
        if (ends_stream(message.payload)) return shut();
        use_return_path();
      }
      // The description's last byte comes by itself.
      if (message.payload == Bytes{std::byte{'}'}}) return;
      if (choices_.number() == 0xff) answer(Type::kStream, {});
      post(peer.main(), Type::kReady);
    }
  }

 private:
  [[nodiscard]] std::uint64_t ram_address() const {
    return reinterpret_cast<std::uintptr_t>(ram_->bytes().data());
  }
  [[nodiscard]] std::uint32_t ram_key() const { return ram_->rkey(); }

  void answer(Type honest, View payload) {
    const Type type{choices_.near(static_cast<std::uint32_t>(honest))};
    post(peer.main(), type == Type::kReady ? honest : type, choices_.spoiled(payload));
  }

  static bool ends_stream(View payload) {
    Encoder end(guest().outline);
    end.begin_section(Tag::kEnd);
    end.end_section();
    end.put(Tag::kEof);
    return payload.size() >= end.size() &&
           std::ranges::equal(payload.last(end.size()), end.bytes());
  }

  // Its first message needs no READY.
  void use_return_path() {
    Channel& channel = peer.return_path();
    if (channel.posted() != 0 && !channel.is_peer_ready()) return;
    channel.spend_ready();
    post(channel, Type::kStream, choices_.bytes(choices_.number()));
  }

  void shut() {
    Channel& channel = peer.return_path();
    post(channel, Type::kStream, bytes_from({0, 1, 0, 4, 0, 0, 0, 0}));
    std::ignore = peer.await([&] { return channel.can_send(); });
  }

  Choices& choices_;
  const SocketAddress address_ = manager->listen(SocketAddress::loopback(AF_INET)).value();
  std::shared_ptr<rdma::ProtectionDomain> domain_;
  std::optional<rdma::Buffer> ram_;
};

bool run(View input) {
  static const UniqueFd file =
      test::file_with(guest().stream({{{0, 1, 1}, {0, 300, 2}, {0, 301, 3}, {1, 511, 4}}}));
  Choices choices(input);
  const bool is_lazy = choices.flag();
  const bool pin_all = choices.flag();
  std::future<Report> report;
  {
    Incoming qemu(choices);
    report = std::async(std::launch::async, [=, address = qemu.address()] {
      return send_to_qemu(file.get(), address,
                          {{.device = Device::kSoft,
                            .mode = is_lazy ? Mode::kPostcopy : Mode::kPrecopy,
                            .pin_all = pin_all,
                            .timeout = kQemuPatience}});
    });
    qemu.accept(pin_all);
    if (is_lazy) qemu.accept(false);
    qemu.serve();
  }
  return report.get().status == Status::kCompleted;
}

std::vector<Bytes> seeds() {
  // A pong, a request for a page of "b", and one for its neighbour.
  const Bytes lazy = bytes_from({1, 0, 42,                                                    //
                                 0, 2, 0,  4,  0, 0, 0, 1,                                    //
                                 0, 3, 0,  14, 0, 0, 0, 0, 0, 0, 16, 0, 0, 0, 16, 0, 1, 'b',  //
                                 0, 4, 0,  12, 0, 0, 0, 0, 0, 0, 32, 0, 0, 0, 16, 0});
  return {Bytes(16), bytes_from({0, 1}), lazy};
}

const bool is_added = add_target("qemu_destination", {run, seeds});

}  // namespace
}  // namespace verbena::fuzz::qemu_destination
