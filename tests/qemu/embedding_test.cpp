// Steering a restore, and QEMU's guests through the C API.

#include "qemu/support.hpp"
#include "verbena/verbena.h"

namespace verbena::qemu::test {
namespace {

// It has data in three chunks, so a bandwidth limit holds back the second.
Bytes guest_of_three_chunks() {
  const Guest guest;
  return guest.stream({guest.settle({{{0, 1, 7}, {0, 300, 8}, {0, 600, 9}}})});
}

TEST(SteeredRestore, HeedsTheBandwidthLimitAndSaysWhyItCannotSwitch) {
  const Bytes stream = guest_of_three_chunks();
  Saver saver;
  const Steering steering;
  std::stop_source cancel;
  SendOptions options{{.device = Device::kSoft, .cancel = cancel.get_token()}};
  options.steering = steering;
  steering.set_max_bandwidth(1);
  int updates_while_held = 0;
  options.on_progress = [&](const Progress& progress) {
    if (progress.elapsed > 2min) cancel.request_stop();
    if (progress.payload == 0 || updates_while_held == 3) return;
    EXPECT_EQ(progress.payload, kPage);
    steering.start_postcopy();
    if (++updates_while_held == 3) steering.set_max_bandwidth(0);
  };
  std::vector<std::string> log;
  options.on_log = [&](const std::string& line) { log.push_back(line); };

  ASSERT_EQ(error_of(send_to_qemu(file_with(stream).get(), saver.address, options)), "");
  EXPECT_EQ(error_of(saver.report.get()), "");
  EXPECT_TRUE(contents_of(saver.file) == stream);
  EXPECT_EQ(updates_while_held, 3);
  EXPECT_THAT(log, testing::ElementsAre(testing::HasSubstr("set the mode to postcopy")));
}

struct GuestsInC : testing::Test {
  GuestsInC() {
    EXPECT_EQ(verbena_steering_create(&options.steering), VERBENA_OK);
    EXPECT_EQ(verbena_listen("127.0.0.1:0", &options, &receiver), VERBENA_OK);
    saving = std::async(std::launch::async, [this] {
      const verbena_status status = verbena_receive(receiver, &destination);
      return std::pair(status, std::string(verbena_last_error()));
    });
  }
  ~GuestsInC() override {
    verbena_steering_cancel(options.steering);
    if (saving.valid()) saving.wait();
    verbena_receiver_free(receiver);
    verbena_steering_free(options.steering);
  }

  verbena_status restore() const {
    return verbena_send_to_qemu(file_with(stream).get(), verbena_receiver_address(receiver),
                                &options);
  }

  const Bytes stream = guest_of_three_chunks();
  const UniqueFd saved = file_with();
  std::atomic<const char*> refusal = nullptr;
  verbena_options options{.struct_size = sizeof options, .device = VERBENA_DEVICE_SOFT};
  const verbena_destination destination{
      .struct_size = sizeof destination,
      .user = this,
      .accepts_qemu = 1,
      .qemu_fd = saved.get(),
      .keep_qemu_file = [](void* user) { return static_cast<GuestsInC*>(user)->refusal.load(); }};
  verbena_receiver* receiver = nullptr;
  std::future<std::pair<verbena_status, std::string>> saving;
};

TEST_F(GuestsInC, AreRestoredAndSaved) {
  ASSERT_EQ(restore(), VERBENA_COMPLETED) << verbena_last_error();
  EXPECT_EQ(saving.get().first, VERBENA_COMPLETED);
  EXPECT_TRUE(contents_of(saved) == stream);
  EXPECT_EQ(verbena_last_report()->protocol, VERBENA_PROTOCOL_QEMU);
  EXPECT_EQ(verbena_last_report()->normal_pages, 3);
}

TEST_F(GuestsInC, AreLostIfTheFileIsNotKept) {
  refusal = "no room for it";
  ASSERT_EQ(restore(), VERBENA_FAILED);
  EXPECT_THAT(saving.get(), testing::Pair(VERBENA_FAILED, testing::HasSubstr("no room for it")));
}

}  // namespace
}  // namespace verbena::qemu::test
