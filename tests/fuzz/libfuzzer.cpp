// libFuzzer's entry points. tools/fuzz sets the variables.

#include <fstream>

#include "fuzz/target.hpp"

namespace {

const verbena::fuzz::Target* chosen_target = nullptr;

void write_seeds(const std::string& folder) {
  for (int count = 0; const verbena::fuzz::Bytes& seed : chosen_target->seeds()) {
    std::ofstream(folder + "/seed-" + std::to_string(++count))
        .write(reinterpret_cast<const char*>(seed.data()), std::ssize(seed));
  }
}

}  // namespace

// Without a target, it lists them.
extern "C" int LLVMFuzzerInitialize(int* /*count*/, char*** /*arguments*/) {
  using verbena::fuzz::targets;
  const char* name = std::getenv("VERBENA_FUZZ_TARGET");
  if (name == nullptr || !targets().contains(name)) {
    for (const auto& [known, target] : targets()) std::puts(known.c_str());
    std::exit(name == nullptr ? 0 : 2);
  }
  if (!verbena::fuzz::enter_own_network()) {
    std::perror("fuzzing needs root or user namespaces, for a network of its own");
    std::exit(2);
  }
  chosen_target = &targets().at(name);
  if (const char* folder = std::getenv("VERBENA_FUZZ_SEEDS")) write_seeds(folder);
  return 0;
}

extern "C" int LLVMFuzzerTestOneInput(const std::uint8_t* data, std::size_t size) {
  chosen_target->run(std::as_bytes(std::span(data, size)));
  return 0;
}
