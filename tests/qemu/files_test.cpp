// Files go from `send_to_qemu` to a Receiver, so each end meets the other's half of the protocol.

#include <rapidcheck/gtest.h>

#include "qemu/support.hpp"

namespace verbena::qemu::test {
namespace {

using testing::HasSubstr;

// Nobody listens there, so a file that is accepted ends as kUnreachable.
Error refusal_of(View bytes) {
  return send_to_qemu(file_with(bytes).get(), "127.0.0.1:1", {{.device = Device::kSoft}})
      .error.value();
}

std::vector<std::vector<Record>> arbitrary_rounds(const Guest& guest) {
  std::vector<std::vector<Record>> rounds{guest.settle({})};
  for (int round = *rc::gen::inRange(1, 4); round != 0; --round) {
    rounds.emplace_back();
    for (int run = *rc::gen::inRange(0, 12); run != 0; --run) {
      const auto block = *rc::gen::elementOf(std::vector<std::size_t>{0, 0, 0, 1});
      const std::uint64_t end = guest.outline.pages_in(block);
      const auto first = *rc::gen::resize(100, rc::gen::inRange<std::uint64_t>(0, end));
      const auto count = *rc::gen::resize(100, rc::gen::inRange<std::uint64_t>(1, 300));
      const bool is_zero = *rc::gen::arbitrary<bool>();
      for (std::uint64_t page = first; page < std::min(end, first + count); ++page) {
        rounds.back().push_back(
            {block, page, static_cast<std::uint8_t>(is_zero ? 0 : page + round * 64 + run)});
      }
    }
  }
  return rounds;
}

TEST(Files, ArriveWithTheLastCopyOfEachPageOnce) {
  rc::detail::TestParams few = rc::detail::configuration().testParams;
  few.maxSuccess = 25;
  const auto property = [] {
    Guest guest;
    guest.outline.has_footers = *rc::gen::arbitrary<bool>();
    const auto rounds = arbitrary_rounds(guest);
    const bool pin_all = *rc::gen::arbitrary<bool>();
    Saver saver;
    const Report sent = send_to_qemu(file_with(guest.stream(rounds)).get(), saver.address,
                                     {{.device = Device::kSoft, .pin_all = pin_all}});
    RC_ASSERT(error_of(sent) == "");
    const Report saved = saver.report.get();
    RC_ASSERT(error_of(saved) == "");
    const std::vector<Record> pages = guest.settle(rounds);
    RC_ASSERT((contents_of(saver.file) == guest.stream({pages})) == true);
    const std::uint64_t zeros = std::ranges::count(pages, 0, &Record::fill);
    for (const Report& report : {sent, saved}) {
      RC_ASSERT(report.pages.zero == zeros);
      RC_ASSERT(report.bytes.payload == (pages.size() - zeros) * kPage);
    }
  };
  const auto result = rc::detail::checkTestable(property, rc::detail::TestMetadata(), few);
  EXPECT_TRUE(result.is<rc::detail::SuccessResult>()) << rc::toString(result);
}

TEST(Files, WithoutADescriptionGetAnEmptyOneIfTheReceiverAsks) {
  const Guest guest{.is_described = false};
  const Bytes stream = guest.stream({guest.settle({{{1, 2, 7}}})});
  Saver saver;
  EXPECT_EQ(error_of(send_to_qemu(file_with(stream).get(), saver.address)), "");
  EXPECT_EQ(saver.report.get().protocol, Protocol::kQemu);
  EXPECT_EQ(contents_of(saver.file).size(), stream.size() + 7);
}

TEST(Files, OfABackgroundSnapshotNeedNoEndSection) {
  const Guest guest;
  const std::vector<Record> pages = guest.settle({{{1, 2, 7}}});
  Saver saver;
  EXPECT_EQ(
      error_of(send_to_qemu(file_with(guest.stream({pages}, Tag::kPart)).get(), saver.address)),
      "");
  EXPECT_EQ(error_of(saver.report.get()), "");
  EXPECT_TRUE(contents_of(saver.file) == guest.stream({pages}));
}

TEST(Files, ThatCannotBeKeptFailAtBothEnds) {
  const Guest guest;
  Saver saver([] { return fail(ErrorCode::kApplication, "no room"); });
  const Report sent =
      send_to_qemu(file_with(guest.stream({guest.settle({})})).get(), saver.address);
  EXPECT_EQ(sent.status, Status::kFailed);
  EXPECT_THAT(error_of(saver.report.get()), testing::ContainsRegex("no room.*`cont`"));
}

TEST(Files, CutAnywhereAreRefusedBeforeConnecting) {
  Guest guest;
  guest.outline.blocks = {{"a", 2 * kPage}};
  const Bytes whole = guest.stream({{{0, 0, 0}}, {{0, 1, 5}}});
  const std::size_t undescribed = whole.size() - 24;
  for (std::size_t size = 0; size < whole.size(); ++size) {
    if (size == undescribed) continue;
    ASSERT_THAT(refusal_of(View(whole).first(size)).message, HasSubstr("truncated")) << size;
  }
  EXPECT_EQ(refusal_of(whole).code, ErrorCode::kUnreachable);
}

TEST(Files, NameTheSettingThatMadeThemUnreadable) {
  const Guest guest;
  const auto after_blocks = [&](const std::function<void(Encoder&)>& add) {
    Encoder out(guest.outline);
    guest.begin(out);
    add(out);
    return refusal_of(out.bytes()).message;
  };
  const auto word = [&](std::uint64_t value) {
    return after_blocks([&](Encoder& out) { out.put(value); });
  };
  const auto item = [&](std::string_view bytes) {
    return after_blocks([&](Encoder& out) {
      out.end_section();
      out.put(text(bytes));
    });
  };
  using namespace std::string_view_literals;
  EXPECT_THAT(word(record::kXbzrle), HasSubstr("xbzrle off"));
  EXPECT_THAT(word(record::kCompressed), HasSubstr("compress off"));
  EXPECT_THAT(word(record::kMultifdFlush), HasSubstr("multifd off"));
  EXPECT_THAT(word(record::kPage | record::kSameBlock), HasSubstr("outside the guest's RAM"));
  EXPECT_THAT(after_blocks([](Encoder& out) { out.zero_page(1, 3); }), HasSubstr("outside"));
  EXPECT_THAT(item("\1\0\0\0\3\5block"sv), HasSubstr("block migration"));
  EXPECT_THAT(item("\1\0\0\0\3\12spapr/htab"sv), HasSubstr("verbena tunnel"));
  EXPECT_THAT(item("\10\0\3\0\1x"sv), HasSubstr("postcopy-ram off"));
  EXPECT_THAT(refusal_of(guest.stream({{{0, 0, 0}}})).message, HasSubstr("multifd off"));
  EXPECT_THAT(refusal_of(text("\x1f\x8b zipped")).message, HasSubstr("no QEMU migration stream"));
  EXPECT_THAT(refusal_of(text("QEVM\0\0\0\3\7\0\0\0\2pc\5\32configuration/capabilities"
                              "\0\0\0\1\0\0\0\1\17x-ignore-shared"sv))
                  .message,
              HasSubstr("x-ignore-shared off"));
}

}  // namespace
}  // namespace verbena::qemu::test
