// A guest as people keep it: compressed, in libvirt's wrapper, or as mapped-ram.

#include "cli/output/json.hpp"
#include "fuzz/qemu_streams.hpp"
#include "qemu/packing.hpp"

namespace verbena::fuzz::guest_file {
namespace {

using namespace qemu;

// The first byte says whether the rest is in shorthand, which compressed data cannot be.
bool run(View input) {
  if (input.empty()) return false;
  const View rest = input.subspan(1);
  const test::Loaded loaded(input[0] == std::byte{} ? rest : View(expand(rest)));
  if (!loaded.guest) return false;

  const SavedGuest& guest = **loaded.guest;
  const Outline& outline = guest.outline();
  for (std::size_t block = 0; block < outline.blocks.size(); ++block) {
    std::uint64_t count = 0;
    for (const auto& [pages, has_data] : guest.stretches(block, {0, outline.pages_in(block)})) {
      if (!has_data) continue;
      Bytes data(pages.count * outline.page_size);
      require(guest.read(block, pages, data.data(), outline.page_size).has_value(),
              "every page of the index is in the file");
      count += pages.count;
    }
    require(count == guest.pages_with_data(block), "no page lies beyond its block");
  }
  cli::described_devices(text_of(guest.description()));
  return true;
}

std::vector<Bytes> seeds() {
  test::Guest guest{.outline = {.blocks = {{"a", 9 * test::kPage}, {"b", test::kPage}}}};
  const std::vector<test::Record> pages = guest.settle({{{0, 1, 5}, {0, 8, 6}}});
  const Bytes prefix = test::Libvirt().prefix();
  std::vector<Bytes> all{test::joined(bytes_from({1}), abridge(guest.mapped(pages, prefix)))};
  for (const char* program : {"gzip", "zstd", "xz", "bzip2"}) {
    all.push_back(test::joined(test::joined(bytes_from({0}), prefix),
                               test::compressed(program, guest.stream({pages}))));
  }
  guest.is_described = false;
  constexpr std::string_view kDevices = R"({"devices": [{"name": "a", "fields": [{"name": 1}]}]})";
  Encoder out(guest.outline);
  out.put(std::uint8_t{1});
  out.put(abridge(guest.stream({pages})));
  out.put(Tag::kDescription);
  out.put(std::uint32_t{kDevices.size()});
  out.put(test::text(kDevices));
  all.emplace_back(out.bytes().begin(), out.bytes().end());
  return all;
}

const bool is_added = add_target("guest_file", {run, seeds});

}  // namespace
}  // namespace verbena::fuzz::guest_file
