// A destination that takes a guest as QEMU does, and then ends in some way of its own.

#include "qemu/rdma/peer.hpp"
#include "qemu/support.hpp"
#include "rdma/address.hpp"

namespace verbena::qemu::test {
namespace {

class FalseDestination {
 public:
  // Starts the restore of a guest of zeros, and returns once its kEof is here.
  FalseDestination() {
    const SocketAddress address = manager_->listen(SocketAddress::loopback(AF_INET)).value();
    report_ = std::async(std::launch::async, [this, address] {
      return send_to_qemu(file_.get(), address.text(), {{.device = Device::kSoft}});
    });
    accept();
    for (Message message = next(); message.payload != Bytes{std::byte{}}; message = next()) {
      if (message.type != Type::kBlocksRequest) continue;
      const RemoteBlock block{.size = kPage};
      EXPECT_TRUE(peer_.post(peer_.main(), Type::kBlocksResult, bytes_of(block)));
    }
  }

  Message next() { return peer_.receive().value(); }
  void read_description() {
    while (next().payload.back() != std::byte{'}'}) continue;
  }
  void say(Type type) { EXPECT_TRUE(peer_.post(peer_.main(), type)); }
  void hang_up() { peer_.take_channels(); }
  Report report() { return report_.get(); }

 private:
  void accept() {
    std::optional<rdma::Request> request;
    for (const Time deadline = Clock::now() + 30s; !request && Clock::now() < deadline;) {
      waiter_->wait(std::array{manager_->fd()}, deadline);
      manager_->poll();
      request = manager_->take_request();
    }
    auto adopted = rdma::Connection::adopt(*manager_, std::move(request.value()));
    peer_.add(Channel::create(std::move(adopted), nullptr).value());
    rdma::Connection& connection = peer_.main().connection();
    EXPECT_TRUE(connection.accept(bytes_of(Handshake::with(false))));
    EXPECT_TRUE(peer_.await([&] { return connection.is_established(); }));
  }

  const Guest guest_{.outline = {.blocks = {{"ram", kPage}}}};
  const UniqueFd file_ = file_with(guest_.stream({guest_.settle({})}));
  std::future<Report> report_;
  Options options_;
  Stats meter_{options_};
  std::unique_ptr<rdma::Waiter> waiter_ = rdma::Waiter::create({}).value();
  std::unique_ptr<rdma::ConnectionManager> manager_ =
      rdma::ConnectionManager::open(**rdma::soft_library()).value();
  Peer peer_{*manager_, *waiter_, meter_, 30s};
};

TEST(Ending, IsAFailureIfQemuWantsMoreThanTheFileHas) {
  FalseDestination qemu;
  qemu.read_description();
  qemu.say(Type::kReady);
  const Report report = qemu.report();
  EXPECT_EQ(report.status, Status::kFailed);
  EXPECT_THAT(error_of(report), testing::HasSubstr("more device state"));
}

TEST(Ending, IsAFailureIfQemuSaysSo) {
  FalseDestination qemu;
  qemu.read_description();
  qemu.say(Type::kError);
  EXPECT_EQ(qemu.report().status, Status::kFailed);
}

TEST(Ending, IsInDoubtIfQemuLeavesWithinTheDescription) {
  FalseDestination qemu;
  qemu.next();
  qemu.hang_up();
  EXPECT_EQ(qemu.report().status, Status::kInDoubt);
}

TEST(Ending, IsASuccessIfQemuLeavesAfterIt) {
  FalseDestination qemu;
  qemu.read_description();
  qemu.hang_up();
  EXPECT_EQ(error_of(qemu.report()), "");
}

TEST(Ending, WaitsForAReceiverThatIsSlowToFail) {
  const Guest guest;
  Saver saver([] {
    std::this_thread::sleep_for(1500ms);  // Longer than QEMU is given to hang up.
    return fail(ErrorCode::kApplication, "no room");
  });
  EXPECT_EQ(send_to_qemu(file_with(guest.stream({guest.settle({})})).get(), saver.address).status,
            Status::kFailed);
}

}  // namespace
}  // namespace verbena::qemu::test
