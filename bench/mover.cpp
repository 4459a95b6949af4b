// mover send|receive ADDRESS DATA [WORD...]: one end of a migration of DATA, which is a file's
// contents, or so many MiB of noise. The receiver checks every byte, and prints one JSON object.
//
//   key, compress, postcopy   as the options of those names
//   state                     it all moves as the workload's state
//   writing                   the source writes 100 pages a second, and prints the pause
//   faults                    in postcopy, the receiver times its first reads of some pages

#include <sys/mman.h>

#include <algorithm>
#include <cstring>
#include <filesystem>
#include <fstream>
#include <iostream>
#include <random>
#include <set>
#include <thread>

#include "verbena/verbena.hpp"

namespace verbena::bench {
namespace {

using namespace std::chrono_literals;
using Bytes = std::span<std::byte>;
using Clock = std::chrono::steady_clock;
using Milliseconds = std::chrono::duration<double, std::milli>;

constexpr std::size_t kPage = 4096;
constexpr std::size_t kHugePage = 2 << 20;

Bytes map(std::size_t size) {
  void* start =
      mmap(nullptr, size + kHugePage, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  if (start == MAP_FAILED) throw std::bad_alloc();
  madvise(start, size + kHugePage, MADV_HUGEPAGE);
  return {static_cast<std::byte*>(start) + -reinterpret_cast<std::uintptr_t>(start) % kHugePage,
          size};
}

Bytes load(const std::string& data) {
  if (std::filesystem::exists(data)) {
    const Bytes bytes = map(std::filesystem::file_size(data));
    std::ifstream(data).read(reinterpret_cast<char*>(bytes.data()), std::ssize(bytes));
    return bytes;
  }
  const Bytes bytes = map(std::stoull(data) << 20);
  std::ranges::generate(std::span(reinterpret_cast<std::uint64_t*>(bytes.data()), bytes.size() / 8),
                        [word = std::uint64_t{1}]() mutable {
                          word ^= word << 13, word ^= word >> 7;
                          return word ^= word << 17;
                        });
  return bytes;
}

struct Job {
  [[nodiscard]] bool has(const char* word) const { return words.contains(word); }
  [[nodiscard]] SendOptions options() const {
    SendOptions options{{.mode = has("postcopy") ? Mode::kPostcopy : Mode::kPrecopy,
                         .insecure = true,
                         .compress = has("compress")}};
    if (has("key")) options.key = Key::parse("verbena-key-1:" + std::string(64, '7')).value();
    // Or else the stream would soon leave no page to fault on.
    if (has("faults")) options.max_bandwidth = data.size() / 2;
    return options;
  }

  std::string address;
  Bytes data;
  std::set<std::string> words;
};

// It writes what is there, so that the receiver knows what to expect.
void write_slowly(const std::stop_token& stop, Bytes memory) {
  for (std::minstd_rand random; !stop.stop_requested(); std::this_thread::sleep_for(10ms)) {
    volatile std::byte& byte = memory[random() % memory.size()];
    byte = byte;
  }
}

bool send_end(const Job& job) {
  std::jthread writer;
  if (job.has("writing")) writer = std::jthread(write_slowly, job.data);
  Source source{.writes_only_in_user_mode = true};
  std::vector<std::byte> state;
  if (job.has("state")) {
    state.assign(job.data.begin(), job.data.end());
  } else {
    source.regions = {{"memory", job.data}};
  }
  source.save_state = [&] { return std::move(state); };
  // The writer is asleep nearly always, and what it writes changes nothing.
  source.pause = [&] { return writer.request_stop(), Result<>(); };
  const Report report = send(source, job.address, job.options());
  if (report.error) std::cerr << "mover: " << report.error->message << '\n';
  if (job.has("writing")) std::cout << "pause " << Milliseconds(report.downtime).count() << '\n';
  return !report.error;
}

double median_fault_ms(Bytes memory) {
  std::vector<Milliseconds> times;
  for (std::size_t i = 1; i <= 21; ++i) {
    const volatile std::byte& byte =
        memory[memory.size() - i * (memory.size() / 44) / kPage * kPage];
    const Clock::time_point before = Clock::now();
    std::ignore = std::byte(byte);
    times.emplace_back(Clock::now() - before);
  }
  std::ranges::sort(times);
  return times[times.size() / 2].count();
}

bool receive_end(const Job& job) {
  const Bytes memory = map(job.data.size());
  bool is_right = false;
  double fault_ms = 0;
  Clock::duration checking{};
  Destination destination{.touches_only_in_user_mode = true};
  destination.place = [&](std::span<const RegionInfo> regions) {
    return std::vector<DestinationRegion>(regions.size(), {.memory = memory, .zeroed = true});
  };
  destination.load_state = [&](std::span<const std::byte> state) {
    const Clock::time_point before = Clock::now();
    is_right = state.size() == memory.size() &&
               std::memcmp(state.data(), job.data.data(), state.size()) == 0;
    checking = Clock::now() - before;
    return Result<>();
  };
  if (job.has("faults")) destination.resume = [&] { fault_ms = median_fault_ms(memory); };
  Result<Receiver> receiver = Receiver::listen(job.address, job.options());
  if (!receiver) throw std::runtime_error(receiver.error().message);
  std::cerr << "Listening\n";
  const Report report = receiver->receive(destination);
  if (report.error) throw std::runtime_error(report.error->message);
  if (!job.has("state")) is_right = std::memcmp(memory.data(), job.data.data(), memory.size()) == 0;

  // As a plain socket is timed: from the first byte to the last.
  const Milliseconds moving = job.has("postcopy") ? report.phases.postcopy
                              : job.has("state")  ? report.phases.handover - checking
                                                  : report.phases.precopy;
  std::cout << R"({"verified": )" << std::boolalpha << is_right << R"(, "total_ms": )"
            << moving.count() << R"(, "fault_ms": )" << fault_ms << "}\n";
  return true;
}

}  // namespace
}  // namespace verbena::bench

int main(int count, char** words) try {
  using namespace verbena::bench;
  if (count < 4) throw std::invalid_argument("usage: mover send|receive ADDRESS DATA [WORD...]");
  const Job job{words[2], load(words[3]), {words + 4, words + count}};
  return (std::string(words[1]) == "send" ? send_end(job) : receive_end(job)) ? 0 : 1;
} catch (const std::exception& error) {
  std::cerr << "mover: " << error.what() << '\n';
  return 1;
}
