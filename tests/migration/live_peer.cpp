// live_peer send|receive MODE ADDRESS STAGE: one end of a live migration of 64 MiB at 64 MiB/s.
// At STAGE it says so and waits for a line of input. It prints its report as JSON, and the receiver
// checks every byte.

#include <sys/mman.h>

#include <iostream>

#include "cli/demo/workload.hpp"
#include "cli/json.hpp"
#include "verbena/verbena.hpp"

using namespace verbena;

int main(int count, char** words) {
  if (count != 5) return 2;
  const std::string_view mode = words[2];
  std::string stage = words[4];
  const auto reach = [&](std::string_view here) {
    if (here != stage) return;
    std::cerr << "at " << here << '\n';
    std::getline(std::cin, stage);
  };

  cli::DemoCommand settings{.size = 64 << 20, .dirty_set = 8 << 20, .dirty_rate = 4 << 20};
  const std::span memory(
      static_cast<std::byte*>(
          mmap(nullptr, settings.size, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0)),
      settings.size);
  settings.tracking = Tracking::kBitmap;
  cli::demo::Workload workload(memory, settings);
  SendOptions options{{.mode = mode == "postcopy" ? Mode::kPostcopy : Mode::kPrecopy}};
  options.max_bandwidth = settings.size;
  options.on_notice = [](const std::string& text) { std::cerr << text << '\n'; };
  options.on_progress = [&](const Progress& now) {
    if (now.round_done > settings.size / 3) reach("streaming");
  };

  cli::Outcome outcome;
  if (std::string_view(words[1]) == "send") {
    workload.fill({});
    workload.resume();
    outcome.report = send(
        {.regions = {{"ram", memory}},
         .pause = [&] { return workload.pause(), Result<>(); },
         .save_state = [&] { return workload.save(); },
         .resume = [&] { workload.resume(); },
         .tracking = Tracking::kBitmap,
         .collect_dirty = [&](auto, auto log) { return workload.collect_dirty(log), Result<>(); }},
        words[3], options);
  } else {
    Receiver receiver = Receiver::listen(words[3], static_cast<Options&>(options)).value();
    std::cerr << "listening\n";
    outcome.report = receiver.receive(
        {.place = [&](auto) { return std::vector<DestinationRegion>{{memory}}; },
         .load_state = [&](auto state) { return reach("loading"), workload.load(state); },
         .resume = [&] { reach("resuming"), workload.resume(); },
         .touches_only_in_user_mode = true});
    workload.pause();
    outcome.verified = !outcome.report.error && workload.check();
  }
  std::cout << cli::json_text(outcome) << '\n';
  return outcome.report.error ? 1 : 0;
}
