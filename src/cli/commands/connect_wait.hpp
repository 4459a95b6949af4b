#pragma once

#include <functional>

#include "cli/output/results.hpp"
#include "cli/settings.hpp"

namespace verbena::cli {

// Calls `send` again while it reaches nobody, for as long as --connect-wait says. A call that
// reached nobody must have consumed nothing.
Outcome await_receiver(const SendCommand& command, const SendOptions& options,
                       const std::function<Outcome()>& send);

}  // namespace verbena::cli
