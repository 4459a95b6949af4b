// The C API's own rules. The examples use it from real C.

#include <sys/mman.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <cstring>
#include <future>
#include <string>
#include <thread>
#include <utility>
#include <vector>

#include <gmock/gmock.h>

#include "base/kernel_features.hpp"
#include "verbena/verbena.h"

namespace {

using testing::HasSubstr;

struct CApi : testing::Test {
  CApi() {
    listen(nullptr);
    EXPECT_EQ(verbena_steering_create(&steering), VERBENA_OK);
  }
  ~CApi() override {
    verbena_migration_free(sending);
    verbena_migration_free(receiving);
    verbena_receiver_free(receiver);
    verbena_steering_free(steering);
  }

  void listen(const verbena_options* options) {
    verbena_receiver_free(receiver);
    EXPECT_EQ(verbena_listen("127.0.0.1:0", options, &receiver), VERBENA_OK);
  }

  static CApi& self(void* user) { return *static_cast<CApi*>(user); }

  verbena_status migrate(const verbena_options* options = nullptr) {
    EXPECT_EQ(verbena_start_receive(receiver, &destination, &receiving), VERBENA_OK);
    EXPECT_EQ(verbena_start_send(&source, verbena_receiver_address(receiver), options, &sending),
              VERBENA_OK);
    EXPECT_EQ(verbena_migration_report(sending), nullptr);
    verbena_status status = VERBENA_UNDER_WAY;
    while (status == VERBENA_UNDER_WAY) {
      verbena_migration_poll(receiving);
      status = verbena_migration_poll(sending);
    }
    return status;
  }

  // With the blocking call, so that the report is this thread's last.
  verbena_status send(const verbena_options* options = nullptr) {
    EXPECT_EQ(verbena_start_receive(receiver, &destination, &receiving), VERBENA_OK);
    const std::jthread waiting(verbena_migration_wait, receiving);
    const verbena_status status =
        verbena_send(&source, verbena_receiver_address(receiver), options);
    if (status != VERBENA_COMPLETED) verbena_migration_cancel(receiving);
    return status;
  }

  std::string from = std::string(100'000, 'x');
  std::string to = std::string(100'000, ' ');
  std::string loaded;
  std::string log;
  const char* refusal = nullptr;
  verbena_region region{sizeof region, "ram", false, from.data(), from.size()};
  verbena_source source{.struct_size = sizeof source,
                        .regions = &region,
                        .region_count = 1,
                        .tracking = VERBENA_TRACKING_NONE,
                        .save_state = [](void*, const void** bytes, size_t* size) -> const char* {
                          *bytes = "state";
                          *size = 5;
                          return nullptr;
                        }};
  verbena_destination destination{
      .struct_size = sizeof destination,
      .user = this,
      .place = [](void* user, verbena_region* const* regions, size_t count) -> const char* {
        for (size_t i = 0, at = 0; i < count; at += regions[i++]->size) {
          regions[i]->memory = &self(user).to[at];
        }
        return nullptr;
      },
      .load_state =
          [](void* user, const void* bytes, size_t size) {
            self(user).loaded.assign(static_cast<const char*>(bytes), size);
            return self(user).refusal;
          }};
  verbena_receiver* receiver = nullptr;
  verbena_steering* steering = nullptr;
  verbena_migration* sending = nullptr;
  verbena_migration* receiving = nullptr;
};

TEST_F(CApi, ChoosesTheLinkForEachMigration) {
  const verbena_options on_roce{.struct_size = sizeof on_roce, .link = VERBENA_LINK_ROCE};
  listen(&on_roce);
  ASSERT_EQ(send(&on_roce), VERBENA_COMPLETED);
  EXPECT_STREQ(verbena_last_report()->link, "roce");
  EXPECT_EQ(to, from);
  verbena_migration_free(receiving);
  listen(nullptr);
  ASSERT_EQ(send(), VERBENA_COMPLETED);
  EXPECT_STREQ(verbena_last_report()->link, "local");
}

TEST_F(CApi, MovesMemoryAndStateAndReports) {
  const verbena_options options{
      .struct_size = sizeof options, .user = this, .on_log = [](void* user, const char* line) {
        self(user).log += line;
      }};
  ASSERT_EQ(migrate(&options), VERBENA_COMPLETED);
  EXPECT_EQ(verbena_migration_wait(receiving), VERBENA_COMPLETED);
  EXPECT_EQ(to, from);
  EXPECT_EQ(loaded, "state");
  EXPECT_THAT(log, HasSubstr("using device verbena0"));
  const verbena_report& report = *verbena_migration_report(sending);
  EXPECT_EQ(report.code, VERBENA_OK);
  EXPECT_EQ(report.payload_bytes, from.size());
  EXPECT_STREQ(report.device, "verbena0");
}

TEST_F(CApi, AHooksMessageReachesTheOtherEnd) {
  refusal = "no such device model";
  EXPECT_EQ(migrate(), VERBENA_FAILED);
  EXPECT_EQ(verbena_last_code(), VERBENA_ERROR_PEER_FAILED);
  EXPECT_THAT(verbena_last_error(), HasSubstr(refusal));
  EXPECT_EQ(verbena_migration_wait(receiving), VERBENA_FAILED);
  EXPECT_EQ(verbena_migration_report(receiving)->code, VERBENA_ERROR_APPLICATION);
}

TEST_F(CApi, TakesTheStructuresOfANewerProgram) {
  struct Newer {
    verbena_region region;
    long addition = 0;
  };
  std::array newer{Newer{{sizeof(Newer), "low", false, from.data(), 60'000}},
                   Newer{{sizeof(Newer), "high", false, &from[60'000], 40'000}}};
  source.regions = &newer[0].region;
  source.region_count = newer.size();
  ASSERT_EQ(migrate(), VERBENA_COMPLETED);
  EXPECT_EQ(to, from);

  newer[1].addition = 1;
  EXPECT_EQ(verbena_send(&source, "127.0.0.1:1", nullptr), VERBENA_FAILED);
  EXPECT_EQ(verbena_last_code(), VERBENA_ERROR_UNSUPPORTED);
}

TEST_F(CApi, EachMistakeIsNamed) {
  const auto complaint = [](verbena_status status) {
    EXPECT_EQ(status, VERBENA_FAILED);
    EXPECT_EQ(verbena_last_code(), VERBENA_ERROR_INVALID_ARGUMENT);
    return std::string(verbena_last_error());
  };
  const auto send_with = [&](verbena_options options) {
    return complaint(verbena_send(&source, "127.0.0.1:1", &options));
  };
  EXPECT_THAT(send_with({sizeof(verbena_options*)}), HasSubstr("struct_size of verbena_options"));
  EXPECT_THAT(send_with({.struct_size = sizeof(verbena_options), .key = "x"}),
              HasSubstr("not a key"));
  verbena_options unknown{sizeof unknown};
  std::memset(&unknown.device, 3, 1);
  EXPECT_THAT(send_with(unknown), HasSubstr("device"));
  EXPECT_THAT(complaint(verbena_send(nullptr, "127.0.0.1:1", nullptr)), HasSubstr("NULL"));
  EXPECT_THAT(complaint(verbena_send(&source, nullptr, nullptr)), HasSubstr("NULL"));

  EXPECT_THAT(complaint(verbena_migration_wait(nullptr)), HasSubstr("NULL"));

  verbena_receiver* second = receiver;
  EXPECT_EQ(verbena_listen(verbena_receiver_address(receiver), nullptr, &second),
            VERBENA_ERROR_UNREACHABLE);
  EXPECT_EQ(second, nullptr);

  ASSERT_EQ(verbena_start_receive(receiver, &destination, &receiving), VERBENA_OK);
  EXPECT_THAT(complaint(verbena_receive(receiver, &destination)), HasSubstr("has a migration"));
  verbena_migration_cancel(receiving);
  EXPECT_EQ(verbena_migration_wait(receiving), VERBENA_CANCELLED);
}

TEST_F(CApi, VerifyFindsAnUntrackedWriteUnlessTheStructureIsTooOldToAskForIt) {
  source.user = this;
  source.pause = [](void* user) -> const char* { return ++self(user).from[50'000], nullptr; };
  for (const size_t size : {offsetof(verbena_options, verify), sizeof(verbena_options)}) {
    const verbena_options options{.struct_size = size, .verify = 1};
    ASSERT_EQ(migrate(&options), VERBENA_COMPLETED);
    ASSERT_EQ(verbena_migration_wait(receiving), VERBENA_COMPLETED);
    EXPECT_EQ(verbena_migration_report(sending)->mismatched_pages, size == sizeof options ? 1 : 0);
    EXPECT_EQ(to == from, size == sizeof options);
    verbena_migration_free(std::exchange(sending, nullptr));
    verbena_migration_free(std::exchange(receiving, nullptr));
  }
}

TEST_F(CApi, TakesTheRegionsOfAnOlderProgram) {
  struct Older {
    size_t struct_size;
    const char* name;
    bool zeroed;
    void* memory;
    uint64_t size;
  };
  const std::array older{Older{sizeof(Older), "low", false, from.data(), 60'000},
                         Older{sizeof(Older), "high", false, &from[60'000], 40'000}};
  source.regions = reinterpret_cast<const verbena_region*>(older.data());
  source.region_count = older.size();
  ASSERT_EQ(migrate(), VERBENA_COMPLETED);
  EXPECT_EQ(to, from);
}

TEST_F(CApi, ABlockingCallLeavesItsWholeReportToItsThread) {
  ASSERT_EQ(send(), VERBENA_COMPLETED);
  const verbena_report& report = *verbena_last_report();
  EXPECT_EQ(report.protocol, VERBENA_PROTOCOL_VERBENA);
  EXPECT_EQ(report.page_size, getpagesize());
  EXPECT_STREQ(report.tracker, "none");
  EXPECT_EQ(report.setup_ns + report.precopy_ns + report.handover_ns, report.total_ns);
  ASSERT_EQ(report.history_count, 1);
  EXPECT_EQ(report.history[0]->dirty_bytes, from.size());
  EXPECT_EQ(report.history[0]->payload_bytes, from.size());
  EXPECT_LE(report.history[0]->began_ns + report.history[0]->duration_ns, report.total_ns);
  EXPECT_EQ(std::async(std::launch::async, verbena_last_report).get(), nullptr);

  EXPECT_EQ(verbena_send(&source, nullptr, nullptr), VERBENA_FAILED);
  EXPECT_EQ(verbena_last_report()->code, VERBENA_ERROR_INVALID_ARGUMENT);
  EXPECT_EQ(verbena_last_report()->history_count, 0);
}

TEST_F(CApi, ASteeringCancelsABlockingSend) {
  const verbena_options options{
      .struct_size = sizeof options,
      .max_bandwidth = 2000,  // It would end by itself, but only after 50 s.
      .user = steering,
      .on_progress =
          [](void* user, const verbena_progress*) {
            verbena_steering_cancel(static_cast<verbena_steering*>(user));
          },
      .steering = steering};
  EXPECT_EQ(send(&options), VERBENA_CANCELLED);
  EXPECT_EQ(verbena_last_report()->code, VERBENA_ERROR_CANCELLED);
}

TEST_F(CApi, ASteeringCancelsABlockingReceive) {
  const verbena_options options{.struct_size = sizeof options, .steering = steering};
  listen(&options);
  auto waiting = std::async(std::launch::async, verbena_receive, receiver, &destination);
  EXPECT_EQ(waiting.wait_for(std::chrono::milliseconds(50)), std::future_status::timeout);
  verbena_steering_cancel(steering);
  EXPECT_EQ(waiting.get(), VERBENA_CANCELLED);
}

TEST_F(CApi, ASteeringChangesBothLimits) {
  source.tracking = VERBENA_TRACKING_BITMAP;
  source.collect_dirty = [](void*, size_t, uint64_t* bitmap, size_t words) -> const char* {
    return std::fill_n(bitmap, words, UINT64_MAX), nullptr;
  };
  const verbena_options options{.struct_size = sizeof options,
                                .max_downtime_us = 1,
                                .max_bandwidth = 1,
                                .user = steering,
                                .on_progress =
                                    [](void* user, const verbena_progress* progress) {
                                      auto* own = static_cast<verbena_steering*>(user);
                                      // A round now takes 100 ms, which is more than the default
                                      // downtime too.
                                      verbena_steering_set_max_bandwidth(own, 1'000'000);
                                      if (progress->round >= 2)
                                        verbena_steering_set_max_downtime(own, 60'000'000);
                                      if (progress->elapsed_ns > 120'000'000'000)
                                        verbena_steering_cancel(own);
                                    },
                                .steering = steering};
  ASSERT_EQ(send(&options), VERBENA_COMPLETED) << verbena_last_error();
  EXPECT_EQ(to, from);
}

TEST_F(CApi, ASteeringSwitchesToPostcopyAndTheReportHasTheFaults) {
  if (!verbena::test::kernel::has_userfaultfd()) GTEST_SKIP() << "the kernel forbids userfaultfd";
  constexpr size_t kSize = 1 << 20;
  auto* const here = static_cast<char*>(
      mmap(nullptr, 2 * kSize, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0));
  std::memset(here, 'x', kSize);
  region = {sizeof region, "ram", false, here, kSize};
  destination = {.struct_size = sizeof destination,
                 .touches_only_in_user_mode = true,
                 .user = here + kSize,
                 .place = [](void* there, verbena_region* const* regions, size_t) -> const char* {
                   return regions[0]->memory = there, nullptr;
                 },
                 // No page comes by itself before the commit, so this must wait for one.
                 .load_state =
                     [](void* there, const void*, size_t) {
                       return *static_cast<volatile char*>(there) == 'x' ? nullptr
                                                                         : "the wrong byte";
                     }};
  const verbena_options consent{.struct_size = sizeof consent, .mode = VERBENA_MODE_AUTO};
  listen(&consent);
  const verbena_options options{.struct_size = sizeof options, .steering = steering};
  verbena_steering_start_postcopy(steering);

  ASSERT_EQ(send(&options), VERBENA_COMPLETED) << verbena_last_error();
  EXPECT_EQ(std::memcmp(here, here + kSize, kSize), 0);
  const verbena_report& report = *verbena_migration_report(receiving);
  EXPECT_EQ(report.mode, VERBENA_MODE_POSTCOPY);
  EXPECT_GT(report.postcopy_ns, 0);
  ASSERT_EQ(report.fault_bucket_count, 1);
  EXPECT_EQ(report.fault_histogram[0].count, 1);
  EXPECT_GT(report.fault_blocked_ns, 0);
  munmap(here, 2 * kSize);
}

TEST_F(CApi, AGeneratedKeyEncrypts) {
  std::array<char, VERBENA_KEY_TEXT_SIZE> key{};
  std::array<char, VERBENA_KEY_TEXT_SIZE> other{};
  other.fill('?');
  ASSERT_EQ(verbena_key_generate(key.data(), key.size()), VERBENA_OK);
  const size_t length = std::strlen(key.data());
  EXPECT_EQ(verbena_key_generate(other.data(), length), VERBENA_ERROR_INVALID_ARGUMENT);
  EXPECT_THAT(verbena_last_error(), HasSubstr("VERBENA_KEY_TEXT_SIZE"));
  EXPECT_THAT(other, testing::Each('?'));
  ASSERT_EQ(verbena_key_generate(other.data(), length + 1), VERBENA_OK);
  ASSERT_EQ(other[length], '\0');
  EXPECT_STRNE(key.data(), other.data());

  const verbena_options options{.struct_size = sizeof options, .key = key.data()};
  listen(&options);
  ASSERT_EQ(send(&options), VERBENA_COMPLETED);
  EXPECT_EQ(verbena_last_report()->security, VERBENA_SECURITY_ENCRYPTED);
}

TEST_F(CApi, ARangeOfAFileArrivesInAnother) {
  const int input = memfd_create("input", MFD_CLOEXEC);
  int output = memfd_create("output", MFD_CLOEXEC);
  from.replace(100, 5, "first");
  ASSERT_EQ(write(input, from.data(), from.size()), std::ssize(from));
  region = {
      .struct_size = sizeof region, .size = 50'000, .has_file = 1, .fd = input, .file_offset = 100};
  destination = {.struct_size = sizeof destination,
                 .user = &output,
                 .place = [](void* fd, verbena_region* const* regions, size_t) -> const char* {
                   regions[0]->has_file = 1;
                   regions[0]->fd = *static_cast<int*>(fd);
                   regions[0]->file_offset = 3;
                   return nullptr;
                 }};
  ASSERT_EQ(send(), VERBENA_COMPLETED) << verbena_last_error();
  to.resize(pread(output, to.data(), to.size(), 0));
  EXPECT_EQ(to, std::string(3, '\0') + from.substr(100, 50'000));
  close(input);
  close(output);
}

TEST_F(CApi, ADescriptorAndItsFlagMustAgree) {
  const auto complaint = [&](uint32_t has_file, int fd) {
    region = {.struct_size = sizeof region, .size = 1, .has_file = has_file, .fd = fd};
    EXPECT_EQ(verbena_send(&source, "127.0.0.1:1", nullptr), VERBENA_FAILED);
    return std::string(verbena_last_error());
  };
  EXPECT_THAT(complaint(0, 0), HasSubstr("memory is NULL"));
  EXPECT_THAT(complaint(0, 5), HasSubstr("has_file is not"));
  EXPECT_THAT(complaint(1, -1), HasSubstr("fd is negative"));
  destination.qemu_fd = 5;
  EXPECT_EQ(verbena_start_receive(receiver, &destination, &receiving),
            VERBENA_ERROR_INVALID_ARGUMENT);
  EXPECT_THAT(verbena_last_error(), HasSubstr("accepts_qemu is not"));
}

// A change here breaks programs that are already built, unless it only adds at a structure's end.
TEST(CLayout, IsThatOfTheFirstRelease) {
  EXPECT_EQ(offsetof(verbena_options, on_outage), 88);
  EXPECT_EQ(offsetof(verbena_region, size), 32);
  EXPECT_EQ(offsetof(verbena_source, collect_dirty), 72);
  EXPECT_EQ(offsetof(verbena_destination, resume), 56);
  EXPECT_EQ(offsetof(verbena_progress, payload_bytes), 64);
  EXPECT_EQ(offsetof(verbena_report, control_bytes), 112);
}

}  // namespace
