#pragma once

#include <string>

#include "base/unique_fd.hpp"
#include "errors/failure.hpp"
#include "qemu/format/bytes.hpp"

namespace verbena::cli {

// A private file without a name, written from start to end. Runs of zeros become holes.
class ScratchFile {
 public:
  // In TMPDIR, or else in /var/tmp, which unlike /tmp is seldom in memory.
  static Expected<ScratchFile> create();

  Expected<> append(qemu::View bytes);
  Expected<UniqueFd> finish();

 private:
  [[nodiscard]] tl::unexpected<Error> failure() const;
  Expected<> write_at(std::uint64_t position, qemu::View bytes);

  std::string folder_;
  UniqueFd file_;
  std::uint64_t size_ = 0;
};

}  // namespace verbena::cli
