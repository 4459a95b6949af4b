// A source with a return path, and how its migration ends.

#include "qemu/rdma/peer.hpp"
#include "qemu/save/switchover_ack.hpp"
#include "qemu/support.hpp"
#include "rdma/address.hpp"

namespace verbena::qemu::test {
namespace {

class FalseSource {
 public:
  // Sends a whole guest of zeros.
  explicit FalseSource(const std::string& address) {
    for (int connection = 0; connection < 2; ++connection) connect(address);
    const Guest guest{.outline = {.blocks = {{"ram", kPage}}}};
    const Bytes stream = guest.stream({guest.settle({})});
    Encoder out(guest.outline);
    out.header();
    const std::size_t header = out.size();
    out.command(Command::kOpenReturnPath);
    out.put(View(stream).subspan(header));
    EXPECT_TRUE(peer_.send(peer_.main(), Type::kStream, out.bytes()));
    EXPECT_TRUE(peer_.await([&] { return peer_.main().can_send(); }));
  }

  void hear_verdict() {
    EXPECT_TRUE(peer_.post(peer_.return_path(), Type::kReady));
    EXPECT_TRUE(peer_.await([&] { return peer_.return_path().has_message(); }));
  }
  void report_error() { peer_.give_up(); }
  void hang_up() { peer_.take_channels(); }

 private:
  void connect(const std::string& address) {
    const Time deadline = Clock::now() + 30s;
    auto connection =
        rdma::Connection::towards(*manager_, rdma::resolve(address)->front(), *waiter_, deadline);
    auto channel = Channel::create(std::move(connection.value()), nullptr).value();
    EXPECT_TRUE(
        channel->connection().connect(bytes_of(Handshake::with(false)), *waiter_, deadline));
    peer_.add(std::move(channel));
  }

  Options options_;
  Stats stats_{options_};
  std::unique_ptr<rdma::Waiter> waiter_ = rdma::Waiter::create({}).value();
  std::unique_ptr<rdma::ConnectionManager> manager_ =
      rdma::ConnectionManager::open(**rdma::soft_library()).value();
  Peer peer_{*manager_, *waiter_, stats_, 30s};
};

TEST(Saving, SucceedsOnceQemuHasHeardTheVerdict) {
  Saver saver;
  FalseSource qemu(saver.address);
  qemu.hear_verdict();
  qemu.hang_up();
  EXPECT_EQ(error_of(saver.report.get()), "");
}

TEST(Saving, KeepsNoFileIfQemuNoLongerListens) {
  Saver saver([] {
    ADD_FAILURE() << "the file was kept";
    return Result<>();
  });
  FalseSource(saver.address).hang_up();
  EXPECT_THAT(error_of(saver.report.get()), testing::HasSubstr("QEMU left"));
}

TEST(Saving, FailsIfQemuReportsAnErrorAfterTheVerdict) {
  Saver saver;
  FalseSource qemu(saver.address);
  qemu.hear_verdict();
  qemu.report_error();
  EXPECT_THAT(error_of(saver.report.get()), testing::HasSubstr("file is whole, but QEMU did not"));
}

TEST(Saving, ApprovesTheSwitchoverOnlyWhereThatIsHarmlessOrAwaited) {
  // The seconds at which it does, when new RAM comes for the first five.
  const auto approvals = [](const char* machine) {
    SwitchoverAck ack(Outline{.machine = machine}.machine_version(), 10s, Time());
    std::vector<int> seconds;
    for (int now = 0; now < 100; ++now) {
      if (ack.handle_section(now <= 5, Time() + now * 1s)) seconds.push_back(now);
    }
    return seconds;
  };
  for (const char* machine : {"pc-i440fx-7.2", "virt-9.2", "pc-q35-11.0"}) {
    EXPECT_THAT(approvals(machine), testing::ElementsAre(0)) << machine;
  }
  for (const char* machine : {"pc-q35-11.1", "virt-12.0"}) {
    EXPECT_THAT(approvals(machine), testing::IsEmpty()) << machine;
  }
  for (const char* machine : {"microvm", "pc-q35-rhel9.4.0", "", "pc-7.", "pc-"}) {
    EXPECT_THAT(approvals(machine), testing::ElementsAre(15)) << machine;
  }
}

}  // namespace
}  // namespace verbena::qemu::test
