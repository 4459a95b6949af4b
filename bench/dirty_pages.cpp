// dirty-pages MIB STRIDE: what a dirty page costs. Memory moves to another process, and a sixteenth
// of it is rewritten just before the pause, one page in every STRIDE. It prints one JSON object.

#include <sys/mman.h>
#include <sys/wait.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <csignal>
#include <iostream>

#include "verbena/verbena.hpp"

namespace {

using Clock = std::chrono::steady_clock;

constexpr std::size_t kPage = 4096;
constexpr std::size_t kDirtyShare = 16;

struct Memory {
  Memory(std::size_t size, std::size_t step)
      : bytes(static_cast<std::byte*>(
                  mmap(nullptr, size, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0)),
              size),
        stride(step) {
    madvise(bytes.data(), size, MADV_HUGEPAGE);
  }

  [[nodiscard]] std::size_t dirty_pages() const { return bytes.size() / kPage / kDirtyShare; }
  [[nodiscard]] std::byte final_value(std::size_t page) const {
    return page % stride == 0 && page / stride < dirty_pages() ? std::byte{2} : std::byte{1};
  }

  std::span<std::byte> bytes;
  std::size_t stride;
};

bool receive(const Memory& memory, int pipe_end) {
  verbena::Receiver receiver = verbena::Receiver::listen("127.0.0.1:0").value();
  const std::string address = receiver.address();
  if (write(pipe_end, address.data(), address.size()) < 0) return false;
  const auto place = [&](auto) { return std::vector<verbena::DestinationRegion>{{memory.bytes}}; };
  if (receiver.receive({.place = place}).error) return false;
  for (std::size_t page = 0; page < memory.bytes.size() / kPage; ++page) {
    if (std::ranges::count(memory.bytes.subspan(page * kPage, kPage), memory.final_value(page)) !=
        kPage) {
      return false;
    }
  }
  return true;
}

// From the end of the writes to the end of the migration, so with the scan that finds them.
verbena::Result<Clock::duration> send(const Memory& memory, const char* address) {
  std::ranges::fill(memory.bytes, std::byte{1});
  Clock::duration writing{};
  const auto rewrite = [&] {
    const Clock::time_point start = Clock::now();
    for (std::size_t i = 0; i < memory.dirty_pages(); ++i) {
      std::ranges::fill(memory.bytes.subspan(i * memory.stride * kPage, kPage), std::byte{2});
    }
    writing = Clock::now() - start;
    return verbena::Result<>();
  };
  const verbena::Report report = verbena::send(
      {.regions = {{"ram", memory.bytes}}, .pause = rewrite, .writes_only_in_user_mode = true},
      address);
  if (report.error) return tl::unexpected(*report.error);
  return report.downtime - writing;
}

}  // namespace

int main(int count, char** words) try {
  if (count != 3) throw std::invalid_argument("usage: dirty-pages MIB STRIDE");
  const Memory memory(std::stoull(words[1]) << 20,
                      std::clamp<std::size_t>(std::stoull(words[2]), 1, kDirtyShare));
  std::array<int, 2> ends{};
  const pid_t receiver = pipe(ends.data()) == 0 ? fork() : -1;
  if (receiver < 0) throw std::runtime_error("cannot start the receiver");
  if (receiver == 0) return receive(memory, ends[1]) ? 0 : 1;

  close(ends[1]);
  std::array<char, 64> address{};
  std::ignore = read(ends[0], address.data(), address.size() - 1);
  const verbena::Result<Clock::duration> time = send(memory, address.data());
  if (!time) kill(receiver, SIGKILL);
  int status = 1;
  waitpid(receiver, &status, 0);
  if (!time) throw std::runtime_error(time.error().message);
  std::cout << R"({"verified": )" << std::boolalpha << (status == 0) << R"(, "page_ns": )"
            << std::chrono::nanoseconds(*time).count() / memory.dirty_pages() << "}\n";
} catch (const std::exception& error) {
  std::cerr << "dirty-pages: " << error.what() << '\n';
  return 1;
}
