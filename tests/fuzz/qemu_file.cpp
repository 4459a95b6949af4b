// A migration file. Its index must agree with reading the stream from end to end.

#include "fuzz/qemu_streams.hpp"
#include "qemu/format/parser.hpp"
#include "qemu/format/saved_guest.hpp"

namespace verbena::fuzz::qemu_file {
namespace {

using namespace qemu;

struct PlainReader final : StreamReader {
  explicit PlainReader(View stream) : rest(stream) {}

  Expected<View> look() override {
    if (rest.empty()) return fail(ErrorCode::kRefused, "the end");
    return rest;
  }
  void consume(std::size_t size) override { rest = rest.subspan(size); }
  Expected<> on_blocks() override { return {}; }
  Expected<> on_data_page(std::size_t block, std::uint64_t page) override {
    return read(pages[{block, page}] = Bytes(outline.page_size));
  }
  void on_zero_page(std::size_t block, std::uint64_t page) override { pages.erase({block, page}); }

  View rest;
  Outline outline;
  std::map<std::pair<std::size_t, std::uint64_t>, Bytes> pages;
};

bool run(View input) {
  const Bytes stream = expand(input);
  const UniqueFd file = test::file_with(stream);
  const Expected<SavedGuest> guest = SavedGuest::index(file.get(), [] { return Expected<>(); });
  if (!guest || guest->outline().is_mapped) return false;  // That is for guest_file.

  PlainReader plain(stream);
  plain.outline.page_size = guest->outline().page_size;
  require(parse_stream(plain, plain.outline).has_value(), "a file with an index can be read");
  require(guest->devices().size() + guest->ending().size() == plain.rest.size(),
          "the device state follows the RAM");
  const std::size_t page_size = plain.outline.page_size;
  for (std::size_t block = 0; block < plain.outline.blocks.size(); ++block) {
    for (const auto& [pages, has_data] :
         guest->stretches(block, {0, plain.outline.pages_in(block)})) {
      if (!has_data) continue;
      Bytes data(pages.count * page_size);
      require(guest->read(block, pages, data.data(), page_size).has_value(), "pages can be read");
      for (std::uint64_t i = 0; i < pages.count; ++i) {
        const auto last = plain.pages.extract({block, pages.first + i});
        require(last && std::memcmp(last.mapped().data(), &data[i * page_size], page_size) == 0,
                "the index has each page's last copy");
      }
    }
  }
  require(plain.pages.empty(), "the index misses no page");
  return true;
}

Bytes configuration() {
  const Outline none;
  Encoder out(none);
  out.put(Tag::kConfiguration);
  out.put(std::uint32_t{2});
  out.put(test::text("pc\5\36configuration/target-page-bits"));
  out.put(std::uint32_t{1});
  out.put(std::uint32_t{12});
  out.put(test::text("\5\32configuration/capabilities"));
  out.put(std::uint32_t{1});
  out.put(std::uint32_t{0});
  return {out.bytes().begin(), out.bytes().end()};
}

std::vector<Bytes> seeds() {
  test::Guest guest;
  const Bytes few = guest.stream({{{0, 255, 1}, {0, 256, 2}, {1, 2, 3}}, {{0, 255}, {1, 2, 4}}});
  guest.outline.configuration = configuration();
  guest.is_described = false;
  // Enough in a row for the prefetcher.
  std::vector<test::Record> row;
  for (std::uint8_t page = 1; page < 40; ++page) row.push_back({0, page, page});
  return {abridge(few), abridge(guest.stream({row}))};
}

const bool is_added = add_target("qemu_file", {run, seeds});

}  // namespace
}  // namespace verbena::fuzz::qemu_file
