// Changes that write protection does not show, and the checksums that find them.

#include <liburing.h>
#include <linux/capability.h>
#include <sched.h>
#include <sys/syscall.h>

#include "migration/trip.hpp"

namespace verbena::test {
namespace {

using testing::HasSubstr;
using testing::Not;

// Changes the last byte of a page, a whole page, a hole and a page of zeros, and punches a hole.
void change_five_pages(int fd) {
  const std::vector<std::byte> page(kPage, std::byte{0x42});
  const auto at = [](std::size_t number) { return static_cast<off_t>(number * kPage); };
  EXPECT_EQ(pwrite(fd, page.data(), 1, at(4) - 1), 1);
  EXPECT_EQ(pwrite(fd, page.data(), kPage, at(7)), kPage);
  EXPECT_EQ(pwrite(fd, page.data(), 1, at(9)), 1);
  EXPECT_EQ(pwrite(fd, page.data(), 1, 15 * kMiB), 1);
  EXPECT_EQ(fallocate(fd, FALLOC_FL_PUNCH_HOLE | FALLOC_FL_KEEP_SIZE, at(20), at(1)), 0);
}

TEST(Verify, SendsAgainWhatChangedUnseenAndCountsIt) {
  enum Way { kUntracked, kBitmap, kFile, kSwitched };
  for (const Way way : {kUntracked, kBitmap, kFile, kSwitched}) {
    if (way == kSwitched && !kernel::has_userfaultfd()) continue;
    const Memory from(16 * kMiB, Kind::kMemfd);
    const Memory to(16 * kMiB);
    fill(from.bytes().first(12 * kMiB));
    std::memset(&from.bytes()[9 * kPage], 0, kPage);
    Trip trip(way == kSwitched ? Mode::kAuto : Mode::kPrecopy);
    trip.source.regions = {{"ram", from.bytes()}};
    if (way == kFile) trip.source.regions = {{.name = "ram", .file = {from.fd(), 0, 16 * kMiB}}};
    if (way == kBitmap || way == kSwitched) {
      trip.source.tracking = Tracking::kBitmap;
      trip.source.collect_dirty = [&](std::size_t, std::span<std::uint64_t> bitmap) {
        if (way == kSwitched)
          std::ranges::fill(bitmap.subspan(bitmap.size() / 8, bitmap.size() * 5 / 8), ~0ULL);
        return Result<>();
      };
      trip.send_options.max_downtime = {};
    }
    trip.places = {{.memory = to.bytes()}};
    trip.send_options.verify = true;
    trip.source.pause = [&] { return change_five_pages(from.fd()), Result<>(); };
    ASSERT_TRUE(trip.succeeds()) << way;
    EXPECT_EQ(trip.sent.mode, way == kSwitched ? Mode::kPostcopy : Mode::kPrecopy);
    EXPECT_EQ(trip.sent.verification.mismatched, 5) << way;
    EXPECT_EQ(trip.sent.verification.compared, (way == kSwitched ? 6 : 16) * kMiB / kPage);
    EXPECT_EQ(allocated_bytes(from.fd()), 12 * kMiB) << "a hole was read";
    EXPECT_TRUE(same(to.bytes(), from.bytes())) << way;
  }
}

// An io_uring with one registered buffer.
class Ring {
 public:
  Ring() : is_open_(io_uring_queue_init(4, &ring_, 0) == 0) { fill(file_.bytes(), 77); }
  Ring(const Ring&) = delete;
  Ring& operator=(const Ring&) = delete;
  ~Ring() {
    if (!is_open_) return;
    io_uring_unregister_buffers(&ring_);  // Closing would let go of it only later.
    io_uring_queue_exit(&ring_);
  }

  [[nodiscard]] bool is_open() const { return is_open_; }

  // Zero, or a negative errno.
  [[nodiscard]] int try_to_register(std::span<std::byte> bytes) {
    const iovec buffer{bytes.data(), bytes.size()};
    return io_uring_register_buffers(&ring_, &buffer, 1);
  }
  void register_buffer(std::span<std::byte> bytes) { EXPECT_EQ(try_to_register(bytes), 0); }

  void read_into(std::span<std::byte> bytes) {
    io_uring_prep_read_fixed(io_uring_get_sqe(&ring_), file_.fd(), bytes.data(),
                             static_cast<unsigned>(bytes.size()), 0, 0);
    EXPECT_EQ(io_uring_submit_and_wait(&ring_, 1), 1);
    io_uring_cqe* done = nullptr;
    ASSERT_EQ(io_uring_peek_cqe(&ring_, &done), 0);
    EXPECT_EQ(done->res, bytes.size());
    io_uring_cqe_seen(&ring_, done);
  }

 private:
  const Memory file_{kMiB, Kind::kMemfd};
  io_uring ring_{};
  bool is_open_;
};

class Tracked : public testing::TestWithParam<Tracking> {
 protected:
  void SetUp() override {
    const bool is_asynchronous = GetParam() == Tracking::kAsynchronous;
    if (!(is_asynchronous ? kernel::has_asynchronous_protection()
                          : kernel::has_write_protection())) {
      GTEST_SKIP() << "the kernel lacks this write protection";
    }
    trip.source.tracking = GetParam();
    trip.source.writes_only_in_user_mode = true;
    trip.send_options.on_log = [this](const std::string& line) { log += line + '\n'; };
  }

  // Calls `act` before each scan for dirty pages, with its number. The first starts the watch.
  void at_each_scan(std::function<void(int)> act) {
    trip.source.collect_dirty = [this, act = std::move(act)](auto, auto) {
      return act(++scans_), Result<>();
    };
  }

  Trip trip;
  std::string log;

 private:
  int scans_ = 0;
};

class Pinned : public Tracked {
 protected:
  void SetUp() override {
    if (!ring.is_open()) GTEST_SKIP() << "the kernel forbids io_uring";
    Tracked::SetUp();
    // VmPin would count the whole of a huge page.
    for (const int advice : {MADV_NOHUGEPAGE, MADV_DONTNEED}) {
      ASSERT_EQ(madvise(trip.from.bytes().data(), trip.from.bytes().size(), advice), 0);
    }
    fill(trip.from.bytes());
    trip.source.pause = [this] { return ring.read_into(buffer.first(3 * kPage)), Result<>(); };
  }

  Ring ring;
  const std::span<std::byte> buffer = trip.from.bytes().subspan(kMiB, kMiB);
};

const auto kProtections = testing::Values(Tracking::kAsynchronous, Tracking::kSynchronous);
INSTANTIATE_TEST_SUITE_P(Each, Tracked, kProtections);
INSTANTIATE_TEST_SUITE_P(Each, Pinned, kProtections);

TEST_P(Pinned, ARegisteredBufferIsVerifiedUnaskedAndNothingElse) {
  ring.register_buffer(buffer);
  ASSERT_TRUE(trip.succeeds());
  EXPECT_TRUE(same(trip.to.bytes(), trip.from.bytes()));
  EXPECT_EQ(trip.sent.verification.compared, kMiB / kPage);
  EXPECT_EQ(trip.sent.verification.mismatched, 3);
  EXPECT_THAT(log, HasSubstr("has registered buffers"));
}

TEST_P(Pinned, SoIsOneThatIsRegisteredOnTheWay) {
  const auto pin = [](std::span<std::byte> page) { return Ring().try_to_register(page) == 0; };
  if (GetParam() == Tracking::kSynchronous && !kernel::waits_to_pin_protected_pages(pin)) {
    GTEST_SKIP() << "the kernel cannot register a buffer in write-protected pages";
  }
  // After this scan the buffer is protected again, and a whole round of it is worth another.
  at_each_scan([&](int scan) { scan == 2 ? ring.register_buffer(buffer) : void(); });
  trip.send_options.max_bandwidth = 100 * kMiB;
  ASSERT_TRUE(trip.succeeds());
  EXPECT_TRUE(same(trip.to.bytes(), trip.from.bytes()));
  EXPECT_EQ(trip.sent.verification.mismatched, 3);
}

TEST_P(Pinned, ABufferOutsideTheRegionsCostsNothing) {
  const Memory other(kMiB);
  ASSERT_EQ(madvise(other.bytes().data(), kMiB, MADV_NOHUGEPAGE), 0);
  ring.register_buffer(other.bytes());
  trip.source.pause = nullptr;
  ASSERT_TRUE(trip.succeeds());
  EXPECT_EQ(trip.sent.verification.compared, 0);
  EXPECT_THAT(log, Not(HasSubstr("pinned")));
}

// Runs `work` on a thread whose new descriptors no other thread sees, and whose pins are counted.
void with_hidden_descriptors(const std::function<void()>& work) {
  std::jthread([&] {
    ASSERT_EQ(unshare(CLONE_FILES), 0);
    __user_cap_header_struct header{_LINUX_CAPABILITY_VERSION_3};
    std::array<__user_cap_data_struct, 2> none{};
    ASSERT_EQ(syscall(SYS_capset, &header, none.data()), 0);
    work();
  }).join();
}

// Holds what `pin` has made, on such a thread, for as long as the migration takes.
void migrate_beside(Trip& trip, const std::function<void(const std::function<void()>&)>& pin) {
  std::promise<void> pinned;
  std::promise<void> migrated;
  const std::jthread holder([&] {
    with_hidden_descriptors(
        [&] { pin([&] { pinned.set_value(), migrated.get_future().wait(); }); });
  });
  pinned.get_future().wait();
  EXPECT_TRUE(trip.succeeds());
  migrated.set_value();
}

TEST_P(Pinned, ARingWithoutADescriptorHasEverythingVerified) {
  trip.source.pause = nullptr;
  migrate_beside(trip, [](const auto& hold) {
    const Ring hidden;
    hold();
  });
  EXPECT_EQ(trip.sent.verification.compared, trip.from.bytes().size() / kPage);
  EXPECT_THAT(log, HasSubstr("has no descriptor"));
}

TEST_P(Pinned, ASmallBufferDoesNotExplainALargerPin) {
  const Memory small(kPage);
  ring.register_buffer(small.bytes());
  trip.source.pause = nullptr;
  migrate_beside(trip, [&](const auto& hold) {
    io_uring_params parameters{};
    const UniqueFd unmapped(static_cast<int>(syscall(SYS_io_uring_setup, 1, &parameters)));
    const iovec pin{buffer.data(), buffer.size()};
    EXPECT_EQ(syscall(SYS_io_uring_register, unmapped.get(), IORING_REGISTER_BUFFERS, &pin, 1), 0);
    hold();
    syscall(SYS_io_uring_register, unmapped.get(), IORING_UNREGISTER_BUFFERS, nullptr, 0);
  });
  EXPECT_EQ(trip.sent.verification.compared, trip.from.bytes().size() / kPage);
  EXPECT_THAT(log, HasSubstr("VmPin"));
}

TEST_P(Pinned, NorDoesOneThatHasMovedSayWhereItIs) {
  // Far from where the kernel puts new mappings, so that the old address stays free.
  void* const far =
      reinterpret_cast<void*>(reinterpret_cast<std::uintptr_t>(buffer.data()) - 16384 * kMiB);
  void* const old = mmap(far, kMiB, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  ring.register_buffer({static_cast<std::byte*>(old), kMiB});
  ASSERT_EQ(mremap(old, kMiB, kMiB, MREMAP_MAYMOVE | MREMAP_FIXED, buffer.data()), buffer.data());
  trip.source.pause = [&] {
    return ring.read_into({static_cast<std::byte*>(old), kPage}), Result<>();
  };
  ASSERT_TRUE(trip.succeeds());
  EXPECT_TRUE(same(trip.to.bytes(), trip.from.bytes()));
  EXPECT_EQ(trip.sent.verification.mismatched, 1);
}

TEST_P(Pinned, AnApplicationThatReportsItsWritesIsNotVerified) {
  ring.register_buffer(buffer);
  trip.source.reports_pinned_writes = true;
  trip.source.collect_dirty = [&](std::size_t, std::span<std::uint64_t> bitmap) {
    return bitmap[kMiB / kPage / 64] = 7, Result<>();
  };
  ASSERT_TRUE(trip.succeeds());
  EXPECT_TRUE(same(trip.to.bytes(), trip.from.bytes()));
  EXPECT_EQ(trip.sent.verification.compared, 0);
}

TEST_P(Tracked, ADescriptorForDirectReadsHasEverythingVerified) {
  for (const int access : {O_WRONLY, O_RDWR}) {
    const UniqueFd file(open(VERBENA_TEST_FOLDER, O_TMPFILE | O_DIRECT | O_CLOEXEC | access, 0600));
    if (!file) GTEST_SKIP() << "the file system lacks O_DIRECT";
    ASSERT_TRUE(trip.succeeds());
    EXPECT_EQ(trip.sent.verification.compared, access == O_RDWR ? 4 * kMiB / kPage : 0);
    EXPECT_EQ(log.find("O_DIRECT") != std::string::npos, access == O_RDWR);
  }
}

// MADV_DONTNEED is announced as MADV_REMOVE is, and fallocate punches as that does. Together they
// are a discard that takes until the pause.
TEST_P(Tracked, ADiscardMayTakeAnyTimeAfterItIsAnnounced) {
  const Memory memory(4 * kMiB, Kind::kMemfd);
  fill(memory.bytes());
  trip.source.regions = {{"ram", memory.bytes()}};
  trip.send_options.max_bandwidth = 10 * kMiB;  // The first round outlasts any guess.
  at_each_scan([&](int scan) {
    if (scan == 1) madvise(memory.bytes().data(), 8 * kPage, MADV_DONTNEED);
  });
  trip.source.pause = [&] {
    EXPECT_EQ(fallocate(memory.fd(), FALLOC_FL_PUNCH_HOLE | FALLOC_FL_KEEP_SIZE, 0, 8 * kPage), 0);
    for (std::size_t page = 0; page < 4; ++page) touch(&memory.bytes()[page * kPage]);
    return Result<>();
  };
  ASSERT_TRUE(trip.succeeds());
  EXPECT_TRUE(same(trip.to.bytes(), memory.bytes()));
}

TEST_P(Tracked, ReadingAHoleDoesNotDirtyIt) {
  const Memory memory(4 * kMiB);
  madvise(memory.bytes().data(), 4 * kMiB, MADV_NOHUGEPAGE);
  fill(memory.bytes().first(kMiB));
  trip.source.regions = {{"ram", memory.bytes()}};
  at_each_scan([&](int scan) {
    for (std::size_t at = 0; scan > 1 && at < 4 * kMiB; at += kPage) touch(&memory.bytes()[at]);
  });
  trip.source.pause = [&] { return memory.bytes().back() = std::byte{1}, Result<>(); };
  ASSERT_TRUE(trip.succeeds());
  EXPECT_EQ(trip.sent.pages.zero, 3 * kMiB / kPage);
  EXPECT_EQ(trip.sent.pages.normal, kMiB / kPage + 1);
  EXPECT_TRUE(same(trip.to.bytes(), memory.bytes()));
}

}  // namespace
}  // namespace verbena::test
