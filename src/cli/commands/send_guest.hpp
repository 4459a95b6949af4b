#pragma once

#include "cli/settings.hpp"

namespace verbena::cli {

// `verbena send --qemu`: starts a saved guest in a waiting QEMU.
ExitStatus send_guest(const SendCommand& command);

}  // namespace verbena::cli
