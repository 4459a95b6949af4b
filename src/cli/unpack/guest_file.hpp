#pragma once

#include <string>
#include <vector>

#include "base/unique_fd.hpp"
#include "qemu/format/saved_guest.hpp"
#include "rdma/waiter.hpp"

namespace verbena::cli {

// A saved guest as people keep it: perhaps compressed, inside libvirt's format, or in a pipe. Pages
// are needed in any order, so whatever cannot be read in place is unpacked into a scratch file.
class GuestFile {
 public:
  // "-" is standard input. Nothing is read yet.
  static Expected<GuestFile> open(const std::string& path);
  static Expected<GuestFile> adopt(UniqueFd file);

  // Whether it can be read only once.
  [[nodiscard]] bool is_stream() const { return is_stream_; }
  // Reads and checks it all. After a success, further calls return the same guest at once.
  Expected<const qemu::SavedGuest*> load(const rdma::Waiter& waiter);

  // These are for after `load`. The layers around QEMU's stream, outermost first.
  [[nodiscard]] const std::vector<std::string>& wrappers() const { return wrappers_; }
  // As it was given.
  [[nodiscard]] std::uint64_t size() const { return size_; }

 private:
  Expected<qemu::View> read_at(std::uint64_t position, qemu::Bytes& buffer) const;
  Expected<qemu::View> read_stream(qemu::Bytes& buffer, const rdma::Waiter& waiter);
  // Decompresses the file, or with no compression copies the stream, and goes on with the result.
  Expected<> unpack(std::optional<std::string_view> compression, const rdma::Waiter& waiter);

  UniqueFd file_;
  std::uint64_t start_ = 0;  // Of the outermost layer that is left.
  bool is_stream_ = false;
  std::uint64_t size_ = 0;
  std::vector<std::string> wrappers_;
  std::optional<qemu::SavedGuest> guest_;
};

}  // namespace verbena::cli
