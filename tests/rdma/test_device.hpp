#pragma once

#include <cstdlib>
#include <string>

#include "verbena/options.hpp"

namespace verbena::test {

// Tests use Verbena's device on loopback, or the system's if this names one of its addresses.
inline const char* const kSystemAddress = std::getenv("VERBENA_TEST_SYSTEM_ADDRESS");
inline const Device kDevice = kSystemAddress != nullptr ? Device::kSystem : Device::kSoft;
inline const std::string kAnyPort =
    std::string(kSystemAddress != nullptr ? kSystemAddress : "127.0.0.1") + ":0";

// With VERBENA_TEST_KEY set, every migration that does not say otherwise is encrypted.
inline Options usual_options() {
  Options options{.device = kDevice, .insecure = kSystemAddress != nullptr};
  if (const char* text = std::getenv("VERBENA_TEST_KEY")) options.key = Key::parse(text).value();
  return options;
}

}  // namespace verbena::test
