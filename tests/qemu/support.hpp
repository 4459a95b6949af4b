#pragma once

// Migration files made by hand, and a receiver to send them to.

#include <sys/mman.h>
#include <unistd.h>

#include <future>

#include <gmock/gmock.h>

#include "base/unique_fd.hpp"
#include "qemu/format/stream.hpp"
#include "verbena/verbena.hpp"

namespace verbena::qemu::test {

using namespace std::chrono_literals;

constexpr std::uint64_t kPage = 4096;

inline View text(std::string_view text) { return std::as_bytes(std::span(text)); }

inline UniqueFd file_with(View bytes = {}) {
  UniqueFd file(memfd_create("guest", MFD_CLOEXEC));
  EXPECT_EQ(write(file.get(), bytes.data(), bytes.size()), std::ssize(bytes));
  return file;
}

inline Bytes contents_of(const UniqueFd& file) {
  Bytes bytes(lseek(file.get(), 0, SEEK_END));
  EXPECT_EQ(pread(file.get(), bytes.data(), bytes.size(), 0), std::ssize(bytes));
  return bytes;
}

// A page that is filled with one byte.
struct Record {
  std::size_t block = 0;
  std::uint64_t page = 0;
  std::uint8_t fill = 0;
};

struct Guest {
  Outline outline{.ram_section = 2,
                  .blocks = {{"pc.ram", 700 * kPage}, {"pc.bios", 3 * kPage}},
                  .has_footers = true};
  bool is_described = true;

  void begin(Encoder& out) const {
    out.header();
    out.start_section();
    out.block_list();
  }

  // Each round but the last is a PART.
  [[nodiscard]] Bytes stream(const std::vector<std::vector<Record>>& rounds,
                             Tag last = Tag::kEnd) const {
    Encoder out(outline);
    begin(out);
    out.end_section();
    for (const std::vector<Record>& round : rounds) {
      out.begin_section(&round == &rounds.back() ? last : Tag::kPart);
      for (const auto& [block, page, fill] : round) {
        if (fill == 0) {
          out.zero_page(block, page);
        } else {
          std::memset(out.at(out.data_page(block, page)), fill, outline.page_size);
        }
      }
      out.end_section();
    }
    return finish(out);
  }

  // As `mapped-ram` has it, after `prefix`. Whatever no page's bit claims is filled with junk.
  [[nodiscard]] Bytes mapped(const std::vector<Record>& pages, View prefix = {}) const {
    using namespace std::string_view_literals;
    Encoder out(outline);
    out.put(prefix);
    out.header();
    out.put(text("\7\0\0\0\2pc\5\32configuration/capabilities\0\0\0\1\0\0\0\1\12mapped-ram"sv));
    out.start_section();
    out.put(outline.total_size() | record::kBlockList);
    for (std::size_t block = 0; block < outline.blocks.size(); ++block) {
      const auto& [name, size] = outline.blocks[block];
      out.put(static_cast<std::uint8_t>(name.size()));
      out.put(text(name));
      out.put(size);
      Bytes bitmap((outline.pages_in(block) + 63) / 64 * 8);
      Bytes data(size, std::byte{0xee});
      for (const Record& record : pages) {
        if (record.block != block || record.fill == 0) continue;
        bitmap[record.page / 8] |= std::byte{1} << record.page % 8;
        std::memset(&data[record.page * outline.page_size], record.fill, outline.page_size);
      }
      const std::uint64_t position = out.size() + sizeof(MappedBlock);
      bitmap.resize(bitmap.size() + -(position + bitmap.size()) % outline.page_size);
      out.put(bytes_of(MappedBlock{1, outline.page_size, position, position + bitmap.size()}));
      out.put(bitmap);
      out.put(data);
    }
    out.end_section();
    out.begin_section(Tag::kEnd);
    out.put(record::kMultifdFlush);
    out.end_section();
    return finish(out);
  }

  [[nodiscard]] Bytes finish(Encoder& out) const {
    out.put(text("\4 a device, with \x7e and a {"));
    out.put(Tag::kFooter);
    out.put(std::uint32_t{9});
    out.put(Tag::kEof);
    if (is_described) {
      const std::string description = "{\"page_size\": " + std::to_string(outline.page_size) + "}";
      out.put(Tag::kDescription);
      out.put(static_cast<std::uint32_t>(description.size()));
      out.put(text(description));
    }
    return {out.bytes().begin(), out.bytes().end()};
  }

  // Every page once, in order, as the rounds leave it.
  [[nodiscard]] std::vector<Record> settle(const std::vector<std::vector<Record>>& rounds) const {
    std::vector<Record> pages;
    std::vector<std::size_t> starts;
    for (std::size_t block = 0; block < outline.blocks.size(); ++block) {
      starts.push_back(pages.size());
      for (std::uint64_t page = 0; page < outline.pages_in(block); ++page) {
        pages.push_back({block, page});
      }
    }
    for (const std::vector<Record>& round : rounds) {
      for (const Record& record : round) pages[starts[record.block] + record.page] = record;
    }
    return pages;
  }
};

// Takes one guest into `file`.
struct Saver {
  explicit Saver(std::function<Result<>()> keep = {}, std::chrono::milliseconds timeout = 30s)
      : receiver(Receiver::listen(
                     "127.0.0.1:0",
                     {.device = Device::kSoft, .timeout = timeout, .cancel = cancel.get_token()})
                     .value()),
        address(receiver.address()),
        destination{.qemu = QemuFile{file.get(), std::move(keep)}},
        report(std::async(std::launch::async, [this] { return receiver.receive(destination); })) {}
  ~Saver() { cancel.request_stop(); }

  std::stop_source cancel;
  UniqueFd file = file_with();
  Receiver receiver;
  std::string address;
  Destination destination;
  std::future<Report> report;
};

inline std::string error_of(const Report& report) {
  return report.error ? report.error->message : "";
}

}  // namespace verbena::qemu::test
