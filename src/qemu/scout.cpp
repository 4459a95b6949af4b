#include "qemu/scout.hpp"

#include <fcntl.h>
#include <sys/mman.h>
#include <sys/uio.h>

#include <algorithm>

#include "memory/pages.hpp"

namespace verbena::qemu {
namespace {

// Fewer are not worth a mapping.
constexpr std::size_t kFewestWords = 16;

}  // namespace

Scout::Scout(int fd, std::uint64_t file_size) : fd_(fd), file_size_(file_size) {
  std::array<int, 2> ends{-1, -1};
  std::ignore = pipe2(ends.data(), O_CLOEXEC | O_NONBLOCK);
  pipe_out_.reset(ends[0]);
  pipe_in_.reset(ends[1]);
}

View Scout::word_at(std::uint64_t position, std::size_t stride) {
  if (std::exchange(guess_, position + stride) != position) {
    streak_ = 0;
    unread_ = {};
  }
  if (++streak_ >= kFewestWords && unread_.empty()) fetch(position, stride);
  if (unread_.empty()) return {};
  return bytes_of(std::exchange(unread_, unread_.subspan(1)).front());
}

// The kernel does the gathering: were the file to shrink, touching the mapping would kill us.
void Scout::fetch(std::uint64_t position, std::size_t stride) {
  const std::size_t count = std::min({streak_, kMostWords, (file_size_ - position) / stride});
  const std::size_t skew = position % memory::page_size();
  const std::size_t size = skew + count * stride;
  void* mapped =
      mmap(nullptr, size, PROT_READ, MAP_SHARED, fd_, static_cast<off_t>(position - skew));
  if (mapped == MAP_FAILED) return;
  std::array<iovec, kMostWords> pieces;
  for (std::size_t i = 0; i < count; ++i) {
    pieces[i] = {static_cast<std::byte*>(mapped) + skew + i * stride, sizeof(Be64)};
  }
  if (writev(pipe_in_.get(), pieces.data(), static_cast<int>(count)) > 0) {
    const ssize_t got = read(pipe_out_.get(), words_.data(), sizeof words_);
    unread_ = std::span(words_).first(std::max<ssize_t>(got, 0) / sizeof(Be64));
  }
  munmap(mapped, size);
}

}  // namespace verbena::qemu
