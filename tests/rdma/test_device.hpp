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

}  // namespace verbena::test
