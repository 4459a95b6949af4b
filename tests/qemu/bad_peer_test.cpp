// A source that starts as QEMU does, and then says something else.

#include "qemu/rdma/peer.hpp"
#include "qemu/support.hpp"
#include "rdma/address.hpp"

namespace verbena::qemu::test {
namespace {

struct FalseQemu {
  explicit FalseQemu(const std::string& address) {
    const Time deadline = Clock::now() + 30s;
    auto connection =
        rdma::Connection::towards(*manager, rdma::resolve(address)->front(), *waiter, deadline);
    peer.add(Channel::create(std::move(connection.value()), nullptr).value());
    EXPECT_TRUE(
        peer.main().connection().connect(bytes_of(Handshake::with(false)), *waiter, deadline));
  }

  void open_window() {
    const Guest guest;
    Encoder out(guest.outline);
    guest.begin(out);
    out.put(record::kHook);
    EXPECT_TRUE(peer.send(peer.main(), Type::kStream, out.bytes()));
  }

  Options options;
  Stats meter{options};
  std::unique_ptr<rdma::Waiter> waiter = rdma::Waiter::create({}).value();
  std::unique_ptr<rdma::ConnectionManager> manager =
      rdma::ConnectionManager::open(**rdma::soft_library()).value();
  Peer peer{*manager, *waiter, meter, 30s};
};

TEST(FalseQemu, ThatOpensAReturnPathItNeverMadeGivesWayToTheNextSender) {
  const Guest guest;
  Saver saver;
  {
    FalseQemu qemu(saver.address);
    Encoder out(guest.outline);
    out.header();
    out.command(Command::kOpenReturnPath);
    ASSERT_TRUE(qemu.peer.send(qemu.peer.main(), Type::kStream, out.bytes()));
    out.clear();
    out.start_section();
    out.block_list();
    ASSERT_TRUE(qemu.peer.send(qemu.peer.main(), Type::kStream, out.bytes()));
    ASSERT_EQ(qemu.peer.await([] { return false; }).error().code, ErrorCode::kPeerFailed);
  }
  const Bytes stream = guest.stream({guest.settle({})});
  EXPECT_EQ(error_of(send_to_qemu(file_with(stream).get(), saver.address)), "");
  EXPECT_TRUE(saver.report.get().status == Status::kCompleted && contents_of(saver.file) == stream);
}

TEST(FalseQemu, IsCaughtAtEachImpossibleRequest) {
  const auto verdict_on = [](Type type, View payload) {
    Saver saver;
    FalseQemu qemu(saver.address);
    qemu.open_window();
    EXPECT_TRUE(qemu.peer.send(qemu.peer.main(), type, payload));
    const Report report = saver.report.get();
    EXPECT_EQ(report.status, Status::kFailed);
    EXPECT_THAT(contents_of(saver.file), testing::IsEmpty());
    return error_of(report);
  };
  const auto registering = [&](const Registration& request) {
    return verdict_on(Type::kRegisterRequest, bytes_of(request));
  };
  const auto filling = [&](const Fill& fill) {
    return verdict_on(Type::kCompress, bytes_of(fill));
  };
  using testing::HasSubstr;
  EXPECT_THAT(registering({.block = 2}), HasSubstr("never listed"));
  EXPECT_THAT(registering({.offset = 3 * kChunk}), HasSubstr("beyond"));
  EXPECT_THAT(registering({.offset = kChunk, .further_chunks = UINT64_MAX}), HasSubstr("beyond"));
  EXPECT_THAT(verdict_on(Type::kRegisterRequest, text("short")), HasSubstr("number of records"));
  EXPECT_THAT(filling({.block = 1, .size = 3 * kPage + 1}), HasSubstr("beyond"));
  EXPECT_THAT(filling({.offset = kPage, .size = UINT64_MAX}), HasSubstr("beyond"));
  EXPECT_THAT(filling({.value = 1}), HasSubstr("not of zeros"));
  EXPECT_THAT(verdict_on(Type::kStream, text("bytes")), HasSubstr("no place in a window"));
  EXPECT_THAT(verdict_on(Type::kError, {}), HasSubstr("cancelled or failed"));
}

TEST(FalseQemu, LosesItsKeyOnUnregistering) {
  Saver saver;
  FalseQemu qemu(saver.address);
  qemu.open_window();
  Channel& channel = qemu.peer.main();
  const auto granted = record_at<Registered>(
      qemu.peer.ask(Type::kRegisterRequest, bytes_of(Registration{}), Type::kRegisterResult)
          .value());
  const auto page =
      rdma::Buffer::create(*channel.connection().domain(), kPage, rdma::Access::kLocal).value();
  const auto write = [&] {
    channel.write(page.bytes(), page.lkey(),
                  {granted->block_address.value(), granted->rkey.value()});
    return qemu.peer.await([&] { return channel.completed() == channel.posted(); });
  };
  EXPECT_TRUE(write());
  EXPECT_TRUE(
      qemu.peer.ask(Type::kUnregisterRequest, bytes_of(Registration{}), Type::kUnregisterFinished));
  EXPECT_FALSE(write());
}

TEST(FalseQemu, ThatSaysNothingGivesWayToARealOne) {
  Saver saver({}, 2s);
  const FalseQemu silent(saver.address);
  // The same host's next request would pass for its return path, so that one is silent too.
  const FalseQemu return_path(saver.address);
  const Guest guest;
  EXPECT_EQ(
      error_of(send_to_qemu(file_with(guest.stream({guest.settle({})})).get(), saver.address)), "");
  EXPECT_EQ(saver.report.get().status, Status::kCompleted);
}

}  // namespace
}  // namespace verbena::qemu::test
