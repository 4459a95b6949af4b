#include "cli/unpack/libvirt.hpp"

#include <array>

#include <fmt/format.h>

#include "base/big_endian.hpp"

namespace verbena::cli {
namespace {

constexpr std::string_view kWholeSave = "LibvirtQemudSave";
constexpr std::string_view kPartialSave = "LibvirtQemudPart";  // Until the save has finished.
constexpr std::uint32_t kLibvirtVersion = 2;
constexpr std::uint32_t kLzopFormat = 4;

// The numbers are in the byte order of the host that wrote them.
struct LibvirtHeader {
  std::array<char, kWholeSave.size()> magic;
  Be32 version;
  Be32 data_size;
  Be32 was_running;
  Be32 format;
  std::array<Be32, 15> others;
};
static_assert(sizeof(LibvirtHeader) == kLibvirtHeaderSize);

}  // namespace

bool is_libvirt(qemu::View start) {
  const std::string_view text = qemu::text_of(start);
  return text.starts_with(kWholeSave) || text.starts_with(kPartialSave);
}

Expected<std::uint64_t> libvirt_prefix_size(qemu::View header) {
  const std::optional<LibvirtHeader> fields = qemu::record_at<LibvirtHeader>(header);
  if (!fields || qemu::text_of(header).starts_with(kPartialSave)) {
    return fail(ErrorCode::kRefused,
                "the file is truncated, or `virsh save` has not finished it; save the guest again");
  }
  const bool is_big_endian = fields->version.value() <= UINT16_MAX;
  const auto value_of = [&](Be32 field) {
    return is_big_endian ? field.value() : __builtin_bswap32(field.value());
  };
  if (const std::uint32_t version = value_of(fields->version);
      version == 0 || version > kLibvirtVersion) {
    return fail(ErrorCode::kRefused,
                fmt::format("its libvirt header has version {}, and Verbena reads up to {}; "
                            "restore it with `virsh restore`",
                            version, kLibvirtVersion));
  }
  const std::uint64_t size = kLibvirtHeaderSize + std::uint64_t{value_of(fields->data_size)};
  // The other formats are told by their first bytes.
  if (value_of(fields->format) != kLzopFormat) return size;
  return fail(ErrorCode::kRefused,
              fmt::format("libvirt compressed it with lzop, which Verbena cannot read; pipe it "
                          "through `tail -c +{} | lzop -d`",
                          size + 1));
}

}  // namespace verbena::cli
