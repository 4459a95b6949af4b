#include "device/roce/udp/capture.hpp"

#include <fcntl.h>
#include <sys/stat.h>

#include "base/system_error.hpp"
#include "device/os/append_file.hpp"
#include "device/os/diagnostics.hpp"
#include "device/os/settings.hpp"

namespace verbena::device::roce {
namespace {

constexpr off_t kLargestFile = off_t{1} << 30;
constexpr std::size_t kLongestRecorded = kMaxPacket + 4;

// pcap's headers, in the writer's byte order.
struct FileHeader {
  std::uint32_t magic = 0xa1b2'3c4d;  // Times are in nanoseconds.
  std::array<std::uint16_t, 2> version{2, 4};
  std::array<std::uint32_t, 2> reserved{};
  std::uint32_t longest_record = 65535;
  std::uint32_t link_type = 101;  // Each record begins with its IP header.
};

struct RecordHeader {
  std::uint32_t seconds;
  std::uint32_t nanoseconds;
  std::uint32_t recorded_size;
  std::uint32_t original_size;
};

// Each sender locks a byte of the file. Byte 0 guards the file's header.
struct flock lock_for(const Gid& address, std::uint16_t port, short type) {
  const std::size_t hash = std::hash<std::string_view>()(
      {reinterpret_cast<const char*>(address.data()), address.size()});
  return {type, SEEK_SET, static_cast<off_t>(hash >> 20 << 16 | port), 1};
}

// The Internet's checksum, written into the two bytes at `place`. Its sum begins with `sum`.
void write_checksum(std::span<std::byte> bytes, std::size_t place, std::size_t sum = 0) {
  for (std::size_t i = 0; i < bytes.size(); ++i) {
    sum += std::to_integer<std::size_t>(bytes[i]) << (i % 2 == 0 ? 8 : 0);
  }
  sum = 0xffff - sum % 0xffff;
  bytes[place] = static_cast<std::byte>(sum >> 8);
  bytes[place + 1] = static_cast<std::byte>(sum);
}

}  // namespace

Capture::Capture() {
  const std::string path(environment("VERBENA_PCAP"));
  if (path.empty()) return;
  const auto open_file = [&] {
    return open(path.c_str(), O_RDWR | O_CREAT | O_APPEND | O_CLOEXEC, 0666);
  };
  file_ = PrivateFd(open_file);
  locks_ = PrivateFd(open_file);
  struct stat status{};
  if (!file_ || !locks_ || fstat(file_.get(), &status) != 0) {
    say(concat("cannot capture to ", path, ": ", error_text()));
    return;
  }
  file_id_ = {status.st_dev, status.st_ino};
  is_open_ = true;
  struct flock header_lock{F_WRLCK, SEEK_SET, 0, 1};
  TEMP_FAILURE_RETRY(fcntl(locks_.get(), F_OFD_SETLKW, &header_lock));
  if (const FileHeader header; lseek(file_.get(), 0, SEEK_END) == 0) {
    append(std::as_bytes(std::span(&header, 1)));
  }
  header_lock.l_type = F_UNLCK;
  fcntl(locks_.get(), F_OFD_SETLK, &header_lock);
}

void Capture::add_sender(const Gid& address, std::uint16_t port) {
  struct flock lock = lock_for(address, port, F_RDLCK);
  fcntl(locks_.get(), F_OFD_SETLK, &lock);
}

void Capture::received(const Envelope& envelope, Bytes packet) {
  const auto is_sender = [&](const Gid& address) {
    struct flock lock = lock_for(address, envelope.source_port, F_WRLCK);
    return fcntl(file_.get(), F_OFD_GETLK, &lock) == 0 && lock.l_type != F_UNLCK;
  };
  const SocketAddress source = to_address(envelope.source);
  if (is_sender(envelope.source) ||
      (is_sender(to_gid(SocketAddress::any(source.family()))) && is_on_this_host(source))) {
    return;
  }
  sent(envelope, packet);
}

void Capture::sent(const Envelope& envelope, Bytes packet) {
  std::array<std::byte, sizeof(RecordHeader) + kIpv6AndUdp + kLongestRecorded> space;
  const std::span after_header = std::span(space).subspan(sizeof(RecordHeader));
  const std::size_t headers = write_envelope(envelope, packet.size(), false, after_header).size();
  const Bytes kept = packet.first(std::min(packet.size(), kLongestRecorded));
  std::ranges::copy(kept, after_header.begin() + static_cast<std::ptrdiff_t>(headers));
  const std::span whole = after_header.first(headers + kept.size());
  if (is_ipv4(envelope.destination)) {
    write_checksum(whole.first(20), 10);
  } else {
    write_checksum(whole.subspan(8), 32 + 6, IPPROTO_UDP + 8 + packet.size());
  }

  timespec now{};
  clock_gettime(CLOCK_REALTIME, &now);
  const RecordHeader header{static_cast<std::uint32_t>(now.tv_sec),
                            static_cast<std::uint32_t>(now.tv_nsec),
                            static_cast<std::uint32_t>(whole.size()),
                            static_cast<std::uint32_t>(headers + packet.size())};
  std::memcpy(space.data(), &header, sizeof header);
  append(std::span(space).first(sizeof header + whole.size()));
}

void Capture::append(Bytes record) {
  const bool is_full = lseek(file_.get(), 0, SEEK_END) > kLargestFile;
  if (!is_full &&
      write_whole(file_.get(), {reinterpret_cast<const char*>(record.data()), record.size()})) {
    return;
  }
  if (is_open_.exchange(false)) {
    say(concat("the capture ends here: ", is_full ? "it has reached 1 GiB" : error_text()));
  }
}

}  // namespace verbena::device::roce
