// The C API's own rules. The examples use it from real C.

#include <cstring>
#include <string>
#include <utility>
#include <vector>

#include <gmock/gmock.h>

#include "verbena/verbena.h"

namespace {

using testing::HasSubstr;

struct CApi : testing::Test {
  CApi() { EXPECT_EQ(verbena_listen("127.0.0.1:0", nullptr, &receiver), VERBENA_OK); }
  ~CApi() override {
    verbena_migration_free(sending);
    verbena_migration_free(receiving);
    verbena_receiver_free(receiver);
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
  verbena_migration* sending = nullptr;
  verbena_migration* receiving = nullptr;
};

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
