// Guests in mapped-ram, with other page sizes, compressed, and in libvirt's wrapper.

#include <rapidcheck/gtest.h>

#include "qemu/packing.hpp"

namespace verbena::qemu::test {
namespace {

using testing::ContainsRegex;
using testing::HasSubstr;

const std::vector<std::string> kPrograms{"gzip", "zstd", "xz", "bzip2"};

bool has_pages(const SavedGuest& guest, const std::vector<Record>& pages) {
  const std::size_t size = guest.outline().page_size;
  return std::ranges::all_of(pages, [&](const Record& record) {
    Bytes page(size);
    const bool has_data = guest.first_stretch(record.block, {record.page, 1}).has_data;
    return has_data == (record.fill != 0) &&
           (!has_data || guest.read(record.block, {record.page, 1}, page.data(), size)) &&
           page == Bytes(size, std::byte{record.fill});
  });
}

Guest small_guest() { return {.outline = {.blocks = {{"a", 2 * kPage}, {"b", kPage}}}}; }

TEST(Formats, InAnyWrappersHoldTheSamePages) {
  const auto pick = [](std::uint64_t end) {
    return *rc::gen::resize(100, rc::gen::inRange<std::uint64_t>(0, end));
  };
  EXPECT_TRUE(rc::check([&] {
    Guest guest;
    guest.outline.page_size = 1024 << pick(4);
    for (Block& block : guest.outline.blocks) block.size = (1 + pick(70)) * guest.outline.page_size;
    std::vector<Record> pages = guest.settle({});
    for (Record& page : pages) page.fill = static_cast<std::uint8_t>(pick(2) * pick(256));

    const bool is_mapped = pick(2) != 0;
    const bool is_libvirt = pick(2) != 0;
    const Libvirt libvirt{.xml = std::string(pick(5000), 'x'), .is_big_endian = pick(2) != 0};
    const Bytes prefix = is_libvirt ? libvirt.prefix() : Bytes();
    std::vector<std::string> wrappers(is_libvirt ? 1 : 0, "libvirt");
    Bytes bytes = is_mapped ? guest.mapped(pages, prefix) : guest.stream({pages});
    if (!is_mapped && is_libvirt && pick(2) != 0) {
      bytes = compressed(wrappers.emplace_back(kPrograms[pick(3)]), bytes);
    }
    if (!is_mapped) bytes = joined(prefix, bytes);
    if (pick(2) != 0) {
      // In two members, as parallel compressors write them.
      const std::string program = *wrappers.insert(wrappers.begin(), kPrograms[pick(3)]);
      const std::size_t cut = 1 + pick(bytes.size() - 1);
      bytes = joined(compressed(program, View(bytes).first(cut)),
                     compressed(program, View(bytes).subspan(cut)));
    }

    const Loaded loaded(bytes);
    RC_ASSERT(loaded.error() == "");
    RC_ASSERT(loaded.file.wrappers() == wrappers);
    RC_ASSERT(loaded.guest.value()->outline().page_size == guest.outline.page_size);
    RC_ASSERT(has_pages(**loaded.guest, pages));
  }));
}

TEST(Formats, MappedRamArrivesAsAnOrdinaryStream) {
  using namespace std::string_view_literals;
  Guest guest;
  std::vector<Record> row;
  for (std::uint64_t page = 3; page < 600; ++page) {
    row.push_back({0, page, static_cast<std::uint8_t>(page)});
  }
  const std::vector<Record> pages = guest.settle({row, {{1, 2, 9}}});
  Saver saver;
  EXPECT_EQ(error_of(send_to_qemu(file_with(guest.mapped(pages)).get(), saver.address)), "");
  EXPECT_EQ(error_of(saver.report.get()), "");
  guest.outline.configuration = joined(text("\7\0\0\0\2pc"sv), {});
  EXPECT_TRUE(contents_of(saver.file) == guest.stream({pages}));
}

TEST(Formats, OtherPageSizesAreSavedInTheirOwnUnits) {
  for (const std::uint64_t page_size : {1024, 8192}) {
    // A chunk with data in every page travels by WRITE alone, as all does from a QEMU.
    const Guest guest{.outline = {.page_size = page_size, .blocks = {{"ram", 1 << 20}}}};
    std::vector<Record> pages = guest.settle({});
    for (Record& page : pages) page.fill = static_cast<std::uint8_t>(page.page | 1);
    const Bytes stream = guest.stream({pages});
    Saver saver;
    EXPECT_EQ(error_of(send_to_qemu(file_with(stream).get(), saver.address)), "");
    EXPECT_EQ(saver.report.get().page_size, page_size);
    EXPECT_TRUE(contents_of(saver.file) == stream);
  }
}

TEST(Formats, CutAnywhereAreRefused) {
  const Guest guest = small_guest();
  const std::vector<Record> pages = guest.settle({{{0, 1, 5}}});
  const Bytes mapped = guest.mapped(pages, Libvirt().prefix());
  for (std::size_t size = 0; size < mapped.size(); size += size < 400 ? 1 : 97) {
    if (size == mapped.size() - 24) continue;  // Only the description is missing.
    ASSERT_THAT(Loaded(View(mapped).first(size)).error(), HasSubstr("truncated")) << size;
  }
  for (const std::string& program : kPrograms) {
    const Bytes whole = compressed(program, guest.stream({pages}));
    EXPECT_EQ(Loaded(whole).error(), "");
    for (std::size_t size = 0; size < whole.size(); ++size) {
      ASSERT_THAT(Loaded(View(whole).first(size)).error(), HasSubstr("truncated"))
          << program << size;
    }
  }
}

// libarchive writes zstd without a checksum, so tests/cli has that case.
TEST(Formats, DamagedAnywhereNeverGiveOtherMemory) {
  const Guest guest = small_guest();
  const std::vector<Record> pages = guest.settle({{{0, 1, 5}, {1, 0, 6}}});
  for (const char* program : {"gzip", "xz", "bzip2"}) {
    const Bytes whole = compressed(program, guest.stream({pages}));
    for (std::size_t bit = 0; bit < whole.size() * 8; bit += 3) {
      Bytes damaged = whole;
      damaged[bit / 8] ^= std::byte{1} << bit % 8;
      const Loaded loaded(damaged);
      ASSERT_TRUE(!loaded.guest || has_pages(**loaded.guest, pages)) << program << bit;
    }
  }
}

TEST(Formats, MappedRamWithAWrongHeaderIsRefused) {
  const Guest guest = small_guest();
  const Bytes whole = guest.mapped(guest.settle({{{0, 1, 5}}}));
  const std::size_t header = text_of(whole).find("\1a") + 2 + sizeof(Be64);
  for (std::size_t bit = 0; bit < sizeof(MappedBlock) * 8; ++bit) {
    Bytes damaged = whole;
    damaged[header + bit / 8] ^= std::byte{1} << bit % 8;
    ASSERT_THAT(Loaded(damaged).error(), ContainsRegex("damaged|truncated")) << bit;
  }
  EXPECT_EQ(Loaded(whole).error(), "");
}

TEST(Formats, ThatCannotBeReadSayWhatToDo) {
  const Guest guest = small_guest();
  const Bytes stream = guest.stream({guest.settle({})});
  const auto refusal = [&](const Libvirt& libvirt) {
    return Loaded(joined(libvirt.prefix(), stream)).error();
  };
  EXPECT_THAT(refusal({.magic = "LibvirtQemudPart"}), HasSubstr("has not finished"));
  EXPECT_THAT(refusal({.version = 3}), HasSubstr("version 3"));
  EXPECT_THAT(refusal({.format = 4}), HasSubstr("tail -c +102 | lzop -d"));
  EXPECT_THAT(Loaded(compressed("xz", Bytes(100))).error(), HasSubstr("no QEMU migration stream"));
  Bytes nested = stream;
  for (int layer = 0; layer < 5; ++layer) {
    EXPECT_EQ(Loaded(nested).error(), "");
    nested = compressed("gzip", nested);
  }
  EXPECT_THAT(Loaded(nested).error(), HasSubstr("4 layers"));
}

}  // namespace
}  // namespace verbena::qemu::test
