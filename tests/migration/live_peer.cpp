// live_peer send|receive MODE ADDRESS STAGE [MIB TIMEOUT_MS DIRTY_MIB_PER_S]
//
// One end of a live migration of the demo's workload, at 64 MiB/s. At STAGE it says so and waits
// for a line of input. It says when the workload runs and stops here, prints its report as JSON,
// and checks every byte that it still has.

#include <sys/mman.h>

#include <iostream>

#include "cli/demo/workload.hpp"
#include "cli/output/json.hpp"
#include "rdma/test_device.hpp"
#include "verbena/verbena.hpp"

using namespace verbena;

namespace {

void tell(const std::string& text) { std::cerr << text + '\n'; }

void tell_time(const std::string& event) {
  tell(event + " " + std::to_string(std::chrono::steady_clock::now().time_since_epoch().count()));
}

cli::Outcome depart(cli::demo::Workload& workload, std::span<std::byte> memory, const char* address,
                    const SendOptions& options) {
  const auto resume = [&] { tell_time("runs"), workload.resume(); };
  workload.fill({});
  resume();
  cli::Outcome outcome{send(
      {.regions = {{"ram", memory}},
       .pause = [&] { return workload.pause(), tell_time("stops"), Result<>(); },
       .save_state = [&] { return workload.save(); },
       .resume = resume,
       .tracking = Tracking::kBitmap,
       .collect_dirty = [&](auto, auto log) { return workload.collect_dirty(log), Result<>(); }},
      address, options)};
  workload.pause();
  outcome.source_intact = workload.check().has_value();
  return outcome;
}

cli::Outcome arrive(cli::demo::Workload& workload, std::span<std::byte> memory, const char* address,
                    const Options& options, const std::function<void(std::string_view)>& reach) {
  Result<Receiver> receiver = Receiver::listen(address, options);
  if (!receiver) return cli::Outcome{{.error = receiver.error()}};
  tell("listening on " + receiver->address());
  cli::Outcome outcome{receiver->receive(
      {.place = [&](auto) { return tell("placing"), std::vector<DestinationRegion>{{memory}}; },
       .load_state = [&](auto state) { return reach("loading"), workload.load(state); },
       .resume = [&] { reach("resuming"), tell_time("runs"), workload.resume(); },
       .touches_only_in_user_mode = true})};
  if (outcome.report.status != Status::kCompleted) return outcome;
  workload.pause();
  outcome.verified = workload.check().has_value();
  return outcome;
}

}  // namespace

int main(int count, char** words) {
  if (count != 5 && count != 8) return 2;
  const auto number = [&](int word, std::uint64_t usual) {
    return word < count ? std::stoull(words[word]) : usual;
  };
  const std::string_view mode = words[2];
  std::string stage = words[4];
  const auto reach = [&](std::string_view here) {
    if (here != stage) return;
    tell("at " + stage);
    std::getline(std::cin, stage);
  };

  const std::uint64_t size = number(5, 64) << 20;
  const cli::DemoCommand settings{.size = size,
                                  .dirty_set = count == 8 ? size / 2 : size / 8,
                                  .dirty_rate = number(7, 4) << 20,
                                  .tracking = Tracking::kBitmap};
  const std::span memory(static_cast<std::byte*>(mmap(nullptr, size, PROT_READ | PROT_WRITE,
                                                      MAP_PRIVATE | MAP_ANONYMOUS, -1, 0)),
                         size);
  cli::demo::Workload workload(memory, settings);
  SendOptions options{test::usual_options()};
  options.insecure = true;
  options.timeout = std::chrono::milliseconds(number(6, 30'000));
  options.on_log = tell;
  if (mode != "precopy") options.mode = mode == "auto" ? Mode::kAuto : Mode::kPostcopy;
  options.max_bandwidth = 64 << 20;
  options.on_progress = [&](const Progress& now) {
    if (now.round_done > size / 3) reach("streaming");
  };

  const cli::Outcome outcome = std::string_view(words[1]) == "send"
                                   ? depart(workload, memory, words[3], options)
                                   : arrive(workload, memory, words[3], options, reach);
  std::cout << cli::json_text(outcome) << '\n' << std::flush;
  // The writers may be waiting for pages that will never come, and cannot be ended.
  if (outcome.report.status == Status::kIncomplete) _exit(1);
  return outcome.report.error ? 1 : 0;
}
