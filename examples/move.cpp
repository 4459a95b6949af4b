// The simplest migration: a counting thread and its memory move to another process.
//
//   move receive 127.0.0.1:4444 &
//   move send 127.0.0.1:4444

#include <algorithm>
#include <iostream>
#include <numeric>
#include <thread>
#include <vector>
#include <verbena/verbena.hpp>

namespace {

// It keeps adding one to a counter after another, so they always add up to its steps.
class Workload {
 public:
  void start() {
    thread_ = std::jthread([this](const std::stop_token& stop) {
      while (!stop.stop_requested()) ++counters_[steps_++ % counters_.size()];
    });
  }
  void stop() { thread_ = {}; }

  std::span<std::byte> memory() { return std::as_writable_bytes(std::span(counters_)); }
  std::span<std::byte> registers() { return std::as_writable_bytes(std::span(&steps_, 1)); }
  [[nodiscard]] bool adds_up() const {
    return std::reduce(counters_.begin(), counters_.end()) == steps_;
  }

 private:
  std::vector<std::uint64_t> counters_ = std::vector<std::uint64_t>(1 << 18);
  std::uint64_t steps_ = 0;
  std::jthread thread_;
};

verbena::Report send(Workload& workload, const char* address) {
  const verbena::Source source{
      .regions = {{.name = "counters", .memory = workload.memory()}},
      .pause = [&] { return workload.stop(), verbena::Result<>(); },
      .save_state =
          [&] { return std::vector(workload.registers().begin(), workload.registers().end()); },
      .resume = [&] { workload.start(); },  // If it fails, or must try again.
      .writes_only_in_user_mode = true};    // No system call, such as read(), writes to it.
  workload.start();
  return verbena::send(source, address);
}

verbena::Report receive(Workload& workload, const char* address) {
  verbena::Result<verbena::Receiver> receiver = verbena::Receiver::listen(address);
  if (!receiver) return {.error = receiver.error()};
  return receiver->receive(
      {// The engine refuses a sender whose regions are of another number or size.
       .place = [&](auto) { return std::vector<verbena::DestinationRegion>{{workload.memory()}}; },
       .load_state = [&](std::span<const std::byte> state) -> verbena::Result<> {
         if (state.size() != workload.registers().size()) {
           return verbena::fail(verbena::ErrorCode::kApplication, "it is another program");
         }
         std::ranges::copy(state, workload.registers().begin());
         return {};
       },
       .resume = [&] { workload.start(); }});
}

}  // namespace

int main(int count, char** words) {
  if (count != 3) {
    std::cerr << "usage: move send|receive ADDRESS\n";
    return 2;
  }
  Workload workload;
  const bool sends = std::string_view(words[1]) == "send";
  const verbena::Report report = sends ? send(workload, words[2]) : receive(workload, words[2]);
  workload.stop();
  if (report.error) {
    std::cerr << report.error->message << '\n';
    return 1;
  }
  std::cout << (sends ? "sent" : "received") << " with a pause of "
            << report.downtime.count() / 1000 << " us; the counters "
            << (workload.adds_up() ? "add up" : "are wrong") << '\n';
  return workload.adds_up() ? 0 : 1;
}
