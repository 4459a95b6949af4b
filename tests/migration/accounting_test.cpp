#include "migration/trip.hpp"
#include "rdma/address.hpp"
#include "rdma/connection.hpp"
#include "rdma/device_choice.hpp"

namespace verbena::test {
namespace {

// Counts, beneath the engine, the bytes of every request that this process posts to the device.
class Tap {
 public:
  explicit Tap(const std::string& address) {
    const SocketAddress peer = rdma::resolve(address).value().front();
    manager_ =
        rdma::ConnectionManager::open(*rdma::choose_library({.device = kDevice}, peer).value())
            .value();
    const auto waiter = rdma::Waiter::create({}).value();
    connection_ = rdma::Connection::towards(*manager_, peer, *waiter, Clock::now() + 10s).value();
    EXPECT_TRUE(connection_->create_queues(nullptr, 1, 1));
    // The connection manager gives everyone in a process the same context.
    original = std::exchange(operations().post_send, count_and_post);
    read = sent = largest_read = 0;
  }
  Tap(const Tap&) = delete;
  Tap& operator=(const Tap&) = delete;
  ~Tap() { operations().post_send = original; }

  static inline std::atomic<std::uint64_t> read;
  static inline std::atomic<std::uint64_t> sent;
  static inline std::atomic<std::uint64_t> largest_read;

 private:
  ibv_context_ops& operations() { return connection_->domain()->get()->context->ops; }

  static int count_and_post(ibv_qp* queue_pair, ibv_send_wr* first, ibv_send_wr** refused) {
    for (const ibv_send_wr* request = first; request != nullptr; request = request->next) {
      for (const ibv_sge& part : std::span(request->sg_list, request->num_sge)) {
        (request->opcode == IBV_WR_RDMA_READ ? read : sent) += part.length;
        if (part.length > largest_read) largest_read = part.length;
      }
    }
    return original(queue_pair, first, refused);
  }

  static inline decltype(ibv_context_ops::post_send) original;
  std::unique_ptr<rdma::ConnectionManager> manager_;
  std::unique_ptr<rdma::Connection> connection_;
};

TEST(Accounting, AgreesWithWhatWasPostedToTheDevice) {
  Trip trip;
  const std::size_t size = 4 * kMiB - 100;
  trip.source.regions = {{"ram", trip.from.bytes().first(size)}};
  trip.places = {{.memory = trip.to.bytes().first(size)}};
  for (std::size_t page = 0; page < 10; page += 2)
    std::memset(&trip.from.bytes()[page * kPage], 0, kPage);
  trip.source.tracking = Tracking::kBitmap;
  trip.source.collect_dirty = [&](std::size_t, std::span<std::uint64_t> bitmap) {
    bitmap[0] = trip.pauses != 0 ? 0b111 : 0;  // Two pages of zeros, and one of data.
    return Result<>();
  };
  trip.source.save_state = [] { return std::vector<std::byte>(500'000); };
  const Tap tap(trip.listen());
  ASSERT_TRUE(trip.succeeds());

  EXPECT_GE(Tap::largest_read, 512 << 10);
  for (const Report& report : {trip.sent, trip.received}) {
    EXPECT_EQ(report.bytes.payload, size - 5 * kPage + kPage);
    EXPECT_GT(report.bytes.control, 500'000);
    EXPECT_EQ(report.bytes.payload + report.bytes.control, Tap::read + Tap::sent);
    EXPECT_EQ(report.pages.zero, 5 + 2);
    EXPECT_EQ(report.pages.normal, 4 * kMiB / kPage - 5 + 1);
    EXPECT_EQ(report.pages.requested, 0);
    EXPECT_EQ(report.rounds, 2);
    EXPECT_EQ(report.phases.setup + report.phases.precopy + report.phases.handover, report.total);
    EXPECT_GT(report.downtime, 0ns);
    EXPECT_LT(report.downtime, report.total);
  }
}

}  // namespace
}  // namespace verbena::test
