#include "qemu/format/header_prefetcher.hpp"

#include <fcntl.h>
#include <sys/mman.h>
#include <sys/uio.h>

#include <algorithm>
#include <array>

#include "base/cores.hpp"
#include "base/thread.hpp"
#include "base/unique_fd.hpp"
#include "memory/pages.hpp"

namespace verbena::qemu {
namespace {

// Fewer are not worth a mapping.
constexpr std::size_t kFewestWords = 16;
// Fewer are not worth a thread.
constexpr std::size_t kWordsForThread = 8192;
constexpr std::size_t kMostThreads = 4;
constexpr std::size_t kWordsInCall = 512;

// Fills the front of `words`, and returns how many. The kernel does the gathering, through a pipe:
// were the file to shrink, touching the mapping would kill us.
std::size_t gather(int fd, std::uint64_t position, std::size_t stride, std::span<Be64> words) {
  std::array<int, 2> ends{-1, -1};
  std::ignore = pipe2(ends.data(), O_CLOEXEC | O_NONBLOCK);
  const UniqueFd pipe_out(ends[0]);
  const UniqueFd pipe_in(ends[1]);
  const std::size_t skew = position % memory::page_size();
  const std::size_t size = skew + words.size() * stride;
  void* mapped =
      mmap(nullptr, size, PROT_READ, MAP_SHARED, fd, static_cast<off_t>(position - skew));
  if (mapped == MAP_FAILED) return 0;

  std::array<iovec, kWordsInCall> pieces;
  std::size_t done = 0;
  while (done < words.size()) {
    const std::size_t count = std::min(kWordsInCall, words.size() - done);
    for (std::size_t i = 0; i < count; ++i) {
      pieces[i] = {static_cast<std::byte*>(mapped) + skew + (done + i) * stride, sizeof(Be64)};
    }
    const auto bytes = static_cast<ssize_t>(count * sizeof(Be64));
    if (writev(pipe_in.get(), pieces.data(), static_cast<int>(count)) != bytes ||
        read(pipe_out.get(), &words[done], bytes) != bytes) {
      break;
    }
    done += count;
  }
  munmap(mapped, size);
  return done;
}

}  // namespace

HeaderPrefetcher::HeaderPrefetcher(int fd, std::uint64_t file_size)
    : fd_(fd), file_size_(file_size), most_threads_(std::min(usable_cores(), kMostThreads)) {}

View HeaderPrefetcher::word_at(std::uint64_t position, std::size_t stride) {
  if (std::exchange(guess_, position + stride) != position) {
    streak_ = 0;
    unread_ = {};
  }
  if (++streak_ >= kFewestWords && unread_.empty() && is_of_use_) fetch(position, stride);
  if (unread_.empty()) return {};
  return bytes_of(std::exchange(unread_, unread_.subspan(1)).front());
}

// No more than the guess has been right for, so that at most half of the work is in vain.
void HeaderPrefetcher::fetch(std::uint64_t position, std::size_t stride) {
  words_.resize(
      std::min({streak_, most_threads_ * kWordsForThread, (file_size_ - position) / stride}));
  std::vector<std::size_t> gathered((words_.size() + kWordsForThread - 1) / kWordsForThread);
  const auto gather_share = [&](std::size_t share) {
    const std::size_t first = share * kWordsForThread;
    const std::size_t size = std::min(kWordsForThread, words_.size() - first);
    gathered[share] =
        gather(fd_, position + first * stride, stride, std::span(words_).subspan(first, size));
  };
  std::vector<std::jthread> helpers;
  try {
    for (std::size_t share = 1; share < gathered.size(); ++share) {
      helpers.push_back(start_thread("verbena-scout", [&, share] { gather_share(share); }));
    }
  } catch (const ThreadError&) {
    most_threads_ = helpers.size() + 1;  // The shares without one are left for the next fetch.
  }
  if (!gathered.empty()) gather_share(0);
  helpers.clear();
  std::size_t count = 0;
  for (std::size_t i = 0; i < gathered.size() && count == i * kWordsForThread; ++i) {
    count += gathered[i];
  }
  unread_ = std::span(words_).first(count);
  is_of_use_ = count != 0 || words_.empty();
}

}  // namespace verbena::qemu
