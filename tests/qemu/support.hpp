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
          std::memset(out.at(out.data_page(block, page)), fill, kPage);
        }
      }
      out.end_section();
    }
    out.put(text("\4 a device, with \x7e and a {"));
    out.put(Tag::kFooter);
    out.put(std::uint32_t{9});
    out.put(Tag::kEof);
    if (is_described) {
      constexpr std::string_view kDescription = R"({"page_size": 4096})";
      out.put(Tag::kDescription);
      out.put(std::uint32_t{kDescription.size()});
      out.put(text(kDescription));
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
