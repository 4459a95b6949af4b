// What only the system's devices do, on the stand-in for an adapter's library.

#include "rdma/adapter.hpp"

#include <dlfcn.h>
#include <sys/resource.h>

#include "migration/trip.hpp"

namespace verbena::test {
namespace {

class Adapter : public testing::Test {
 protected:
  // The engine's dlopen then finds it by its name.
  Adapter() : adapter(*static_cast<AdapterSettings*>(dlsym(library_, "adapter"))) {
    getrlimit(RLIMIT_MEMLOCK, &before_);
    adapter.most_pinned = 0;
  }
  ~Adapter() override {
    adapter.enforces_limit = adapter.echoes_requests = false;
    setrlimit(RLIMIT_MEMLOCK, &before_);
  }

  static void use_it(Trip& trip) {
    trip.send_options.device = trip.receive_options.device = Device::kSystem;
    trip.send_options.insecure = trip.receive_options.insecure = true;
  }

  void limit_locked_memory(rlim_t bytes) const {
    const rlimit limit{bytes, before_.rlim_max};
    ASSERT_EQ(setrlimit(RLIMIT_MEMLOCK, &limit), 0);
  }

 private:
  void* library_ = dlopen(VERBENA_TEST_ADAPTER, RTLD_NOW | RTLD_LOCAL);
  rlimit before_{};

 protected:
  AdapterSettings& adapter;
};

TEST_F(Adapter, AnySizeMovesUnderTheUsualLockedMemoryLimit) {
  limit_locked_memory(8 * kMiB);
  adapter.enforces_limit = true;
  for (const Mode mode : {Mode::kPrecopy, Mode::kPostcopy}) {
    if (mode == Mode::kPostcopy && !kernel::has_userfaultfd()) continue;
    const Memory from(32 * kMiB);
    const Memory to(32 * kMiB);
    fill(from.bytes());
    Trip trip(mode);
    use_it(trip);
    trip.source.regions = {{"ram", from.bytes()}};
    trip.places = {{.memory = to.bytes()}};
    ASSERT_TRUE(trip.succeeds());
    EXPECT_EQ(trip.sent.link, "roce");
    EXPECT_TRUE(same(to.bytes(), from.bytes()));

    if (mode == Mode::kPostcopy) continue;
    trip.send_options.pin_all = true;
    trip.run();
    EXPECT_THAT(message_of(trip.sent), testing::HasSubstr("ulimit -l) is 8192 KiB"));
  }
}

TEST_F(Adapter, FindingThatTheLimitDoesNotApplyPinsNothing) {
  limit_locked_memory(7 * kMiB);
  Trip trip;
  use_it(trip);
  trip.source.regions[0].memory = trip.from.bytes().first(kPage);
  trip.places[0].memory = trip.to.bytes().first(kPage);
  ASSERT_TRUE(trip.succeeds());
  EXPECT_GT(adapter.most_pinned, 0);
  EXPECT_LT(adapter.most_pinned, 7 * kMiB);
}

TEST_F(Adapter, PinningFillsNoHoleAtEitherEnd) {
  const Memory from(64 * kMiB, Kind::kMemfd);
  const Memory to(68 * kMiB, Kind::kMemfd);
  for (std::size_t at = 0; at < 64 * kMiB; at += 8 * kMiB) fill(from.bytes().subspan(at, kMiB / 2));
  Trip trip;
  use_it(trip);
  trip.source.regions = {{"ram", from.bytes()}};
  // The first chunk to be registered is then a short one, and mostly data.
  const auto skew =
      -(reinterpret_cast<std::uintptr_t>(to.bytes().data()) + 3 * kMiB / 4) % (4 * kMiB);
  trip.places = {{.memory = to.bytes().subspan(skew, 64 * kMiB)}};
  ASSERT_TRUE(trip.succeeds());
  EXPECT_EQ(allocated_bytes(from.fd()), 4 * kMiB);
  EXPECT_EQ(allocated_bytes(to.fd()), 4 * kMiB);
}

TEST_F(Adapter, TheEnginesOwnRequestIsNotTakenForAnAnswer) {
  adapter.echoes_requests = true;
  Trip trip;
  use_it(trip);
  EXPECT_TRUE(ended(send(trip.source, free_address(), trip.send_options), Status::kFailed,
                    ErrorCode::kUnreachable, "nobody is listening"));
  // A listener's refusal has the same status there.
  trip.receive_options.key = Key::generate().value();
  trip.send_options.key.reset();
  trip.run();
  EXPECT_TRUE(ended(trip.sent, Status::kFailed, ErrorCode::kRefused, "hold its key"));
}

}  // namespace
}  // namespace verbena::test
