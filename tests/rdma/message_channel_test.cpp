#include "rdma/message_channel.hpp"

#include <future>

#include <gtest/gtest.h>

#include "rdma/address.hpp"
#include "rdma/device_choice.hpp"
#include "rdma/test_device.hpp"

namespace verbena::rdma {
namespace {

using namespace std::chrono_literals;

class Channels : public testing::Test {
 protected:
  void SetUp() override {
    const SocketAddress any = resolve(test::kAnyPort).value().front();
    for (auto& manager : managers)
      manager =
          ConnectionManager::open(*choose_library({.device = test::kDevice}, any).value()).value();
    const SocketAddress address = managers[0]->listen(any).value();
    auto connecting = std::async(std::launch::async, [&] {
      auto connection = Connection::towards(*managers[1], address, *waiter, deadline).value();
      ends[1] = MessageChannel::create(std::move(connection), nullptr).value();
      return ends[1]->connection().connect({}, *waiter, deadline);
    });
    while (!(ends[0] && ends[0]->connection().is_established()) && Clock::now() < deadline) {
      waiter->wait(std::array{managers[0]->fd()}, deadline);
      managers[0]->poll();
      if (std::optional<Request> request = managers[0]->take_request()) {
        ends[0] =
            MessageChannel::create(Connection::adopt(*managers[0], std::move(*request)), nullptr)
                .value();
        ASSERT_TRUE(ends[0]->connection().accept());
      }
    }
    ASSERT_TRUE(connecting.get());
  }

  static MessageChannel::Bytes message(std::size_t number) {
    return MessageChannel::Bytes(1 + number * 997 % MessageChannel::kMaxMessage, std::byte(number));
  }

  const Time deadline = Clock::now() + 60s;
  const std::unique_ptr<Waiter> waiter = Waiter::create({}).value();
  std::array<std::unique_ptr<ConnectionManager>, 2> managers;
  std::array<std::unique_ptr<MessageChannel>, 2> ends;
};

// A SEND is never retried, so one that met no receive would break the channel.
TEST_F(Channels, FloodsInBothDirectionsArriveInOrderWithNoLostWakeUp) {
  constexpr std::size_t kCount = 600;
  for (std::size_t number = 0; number < kCount; ++number) {
    for (const auto& end : ends) end->send(message(number));
  }
  EXPECT_EQ(ends[0]->backlog(), kCount - (MessageChannel::kWindow - 1));

  std::array<std::size_t, 2> received{};
  while (true) {
    for (const int side : {0, 1}) {
      ends[side]->poll_and_arm();
      ASSERT_TRUE(ends[side]->health()) << ends[side]->health().error().message;
      while (const auto bytes = ends[side]->receive())
        ASSERT_TRUE(*bytes == message(received[side]++));
    }
    if (received == std::array{kCount, kCount}) break;
    waiter->wait(
        std::array{ends[0]->connection().completion_fd(), ends[1]->connection().completion_fd()},
        deadline);
    ASSERT_LT(Clock::now(), deadline);
  }
}

}  // namespace
}  // namespace verbena::rdma
