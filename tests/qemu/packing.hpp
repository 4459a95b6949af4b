#pragma once

// The wrappers that people keep guests in.

#include <archive.h>
#include <archive_entry.h>

#include "cli/unpack/guest_file.hpp"
#include "qemu/support.hpp"

namespace verbena::qemu::test {

inline Bytes compressed(const std::string& program, View bytes) {
  Bytes packed(bytes.size() * 2 + 4096);
  std::size_t size = 0;
  archive* writer = archive_write_new();
  archive_entry* entry = archive_entry_new();
  archive_entry_set_filetype(entry, AE_IFREG);
  archive_write_add_filter_by_name(writer, program.c_str());
  archive_write_set_filter_option(writer, nullptr, "compression-level", "1");
  archive_write_set_format_raw(writer);
  archive_write_set_bytes_in_last_block(writer, 1);
  archive_write_open_memory(writer, packed.data(), packed.size(), &size);
  archive_write_header(writer, entry);
  EXPECT_EQ(archive_write_data(writer, bytes.data(), bytes.size()), std::ssize(bytes));
  archive_write_free(writer);
  archive_entry_free(entry);
  packed.resize(size);
  return packed;
}

inline Bytes joined(View first, View second) {
  Bytes both(first.begin(), first.end());
  both.insert(both.end(), second.begin(), second.end());
  return both;
}

struct Libvirt {
  std::string magic = "LibvirtQemudSave";
  std::uint32_t version = 2;
  std::uint32_t format = 0;
  std::string xml = "<domain/>";
  bool is_big_endian = false;

  [[nodiscard]] Bytes prefix() const {
    std::array<Be32, 19> fields{version, static_cast<std::uint32_t>(xml.size()), 1U, format};
    for (Be32& field : fields) {
      if (!is_big_endian) field = __builtin_bswap32(field.value());
    }
    return joined(joined(text(magic), bytes_of(fields)), text(xml));
  }
};

struct Loaded {
  explicit Loaded(View bytes) {
    UniqueFd fd = file_with(bytes);
    lseek(fd.get(), 0, SEEK_SET);
    file = cli::GuestFile::adopt(std::move(fd)).value();
    guest = file.load(**rdma::Waiter::create({}));
  }
  [[nodiscard]] std::string error() const { return guest ? "" : guest.error().message; }

  cli::GuestFile file;
  Expected<const SavedGuest*> guest;
};

}  // namespace verbena::qemu::test
