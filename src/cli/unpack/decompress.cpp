#include "cli/unpack/decompress.hpp"

#include <archive.h>
#define ZLIB_CONST
#include <zlib.h>

#include <algorithm>
#include <array>
#include <memory>

#include <fmt/format.h>

#include "base/try.hpp"
#include "errors/guarded.hpp"

namespace verbena::cli {
namespace {

using namespace std::string_view_literals;

constexpr std::size_t kInflatedPiece = 256 << 10;

struct Compression {
  std::string_view name;
  std::string_view magic;
  int (*enable)(archive*);
};

constexpr std::array kCompressions{
    Compression{"gzip", "\x1f\x8b", nullptr},
    Compression{"zstd", "\x28\xb5\x2f\xfd", archive_read_support_filter_zstd},
    // pzstd begins with a frame that is to be skipped.
    Compression{"zstd", "\x50\x2a\x4d\x18", archive_read_support_filter_zstd},
    Compression{"xz", "\xfd\x37\x7a\x58\x5a\x00"sv, archive_read_support_filter_xz},
    Compression{"bzip2", "BZh", archive_read_support_filter_bzip2},
};

tl::unexpected<Error> cannot_decompress(std::string_view compression, const char* why) {
  return fail(
      ErrorCode::kRefused,
      fmt::format("its {0} data is truncated or damaged ({1}); if `{0} -t` agrees, use "
                  "another copy, and if not, pipe it through `{0} -d`{2}",
                  compression, why != nullptr ? why : "it cannot be decoded",
                  compression == "zstd" ? "; give both --long=31 if it was made with --long" : ""));
}

// libarchive does not check gzip's CRC, and would pass damaged memory on to the guest.
Expected<> inflate_gzip(const Input& input, const Output& output) {
  constexpr int kGzipWrapper = 16;
  z_stream stream{};
  if (inflateInit2(&stream, MAX_WBITS + kGzipWrapper) != Z_OK) return out_of_memory();
  const std::unique_ptr<z_stream, decltype(&inflateEnd)> owner(&stream, inflateEnd);
  qemu::Bytes piece(kInflatedPiece);
  for (int status = Z_OK;;) {
    if (stream.avail_in == 0) {
      const qemu::View more = VERBENA_TRY(input());
      stream.next_in = reinterpret_cast<const Bytef*>(more.data());
      stream.avail_in = static_cast<uInt>(more.size());
    }
    if (status == Z_STREAM_END) {
      if (stream.avail_in == 0) return {};
      if (*stream.next_in == 0) {  // Padding, as from a tape or `dd conv=sync`.
        ++stream.next_in, --stream.avail_in;
        continue;
      }
      inflateReset(&stream);  // Another member follows.
    }
    stream.next_out = reinterpret_cast<Bytef*>(piece.data());
    stream.avail_out = kInflatedPiece;
    status = inflate(&stream, Z_NO_FLUSH);
    if (status == Z_MEM_ERROR) return out_of_memory();
    if (status != Z_OK && status != Z_STREAM_END) {
      return cannot_decompress("gzip", status == Z_BUF_ERROR ? "it ends too soon" : stream.msg);
    }
    VERBENA_TRY(output(qemu::View(piece).first(kInflatedPiece - stream.avail_out)));
  }
}

Expected<> run_filter(const Compression& compression, const Input& input, const Output& output) {
  struct Source {
    const Input& input;
    Expected<qemu::View> last;
  } source{input};
  const auto fetch = [](archive*, void* opaque, const void** bytes) -> la_ssize_t {
    auto& [next, last] = *static_cast<Source*>(opaque);
    if (last) last = guarded(next);
    if (!last) return -1;
    *bytes = last->data();
    return std::ssize(*last);
  };
  const std::unique_ptr<archive, decltype(&archive_read_free)> owner(archive_read_new(),
                                                                     archive_read_free);
  archive* const reader = owner.get();
  if (reader == nullptr) return out_of_memory();
  // With a warning, it would run another program.
  if (compression.enable(reader) != ARCHIVE_OK) {
    return fail(ErrorCode::kUnsupported,
                fmt::format("this libarchive cannot read {0}; pipe the file through `{0} -d`",
                            compression.name));
  }
  archive_read_support_format_raw(reader);
  archive_entry* entry = nullptr;
  int status = archive_read_open(reader, &source, nullptr, fetch, nullptr);
  if (status == ARCHIVE_OK) status = archive_read_next_header(reader, &entry);
  // What no filter recognises would pass through as it is.
  if (status == ARCHIVE_OK && archive_filter_code(reader, 0) == ARCHIVE_FILTER_NONE) {
    return cannot_decompress(compression.name, "its header is wrong");
  }
  while (status == ARCHIVE_OK) {
    const void* bytes = nullptr;
    std::size_t size = 0;
    la_int64_t offset = 0;
    status = archive_read_data_block(reader, &bytes, &size, &offset);
    if (status == ARCHIVE_OK) VERBENA_TRY(output({static_cast<const std::byte*>(bytes), size}));
  }
  if (!source.last) return tl::unexpected(source.last.error());
  if (status == ARCHIVE_EOF) return {};
  return cannot_decompress(compression.name, archive_error_string(reader));
}

}  // namespace

std::optional<std::string_view> compression_of(qemu::View start) {
  for (const Compression& compression : kCompressions) {
    if (qemu::text_of(start).starts_with(compression.magic)) return compression.name;
  }
  return std::nullopt;
}

Expected<> decompress(std::string_view compression, const Input& input, const Output& output) {
  const Compression& found = *std::ranges::find(kCompressions, compression, &Compression::name);
  return found.enable == nullptr ? inflate_gzip(input, output) : run_filter(found, input, output);
}

}  // namespace verbena::cli
