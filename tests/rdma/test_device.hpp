#pragma once

#include <cstdlib>
#include <string>

#include "base/free_port.hpp"
#include "verbena/options.hpp"

namespace verbena::test {

// Tests use Verbena's device on loopback, or the system's if this names one of its addresses.
inline const char* const kSystemAddress = std::getenv("VERBENA_TEST_SYSTEM_ADDRESS");
inline const Device kDevice = kSystemAddress != nullptr ? Device::kSystem : Device::kSoft;
inline const std::string kHost = kSystemAddress != nullptr ? kSystemAddress : "127.0.0.1";
inline const std::string kAnyPort = kHost + ":0";

// For a test that still counts on it after its listener has gone.
inline std::string free_address() { return kHost + ":" + std::to_string(ports::free_port()); }

// With VERBENA_TEST_KEY set, every migration that does not say otherwise is encrypted.
inline Options usual_options() {
  Options options{.device = kDevice, .insecure = kSystemAddress != nullptr};
  if (const char* text = std::getenv("VERBENA_TEST_KEY")) options.key = Key::parse(text).value();
  return options;
}

}  // namespace verbena::test
