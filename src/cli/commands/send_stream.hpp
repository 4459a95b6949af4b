#pragma once

// What `verbena send` sends in order, from the first byte to the last.

#include <sys/types.h>

#include "cli/output/results.hpp"
#include "cli/settings.hpp"
#include "tunnel/local_end.hpp"

namespace verbena::cli {

// A receiver that stores the data as a file takes the name and the permissions as hints.
Outcome send_stream(const tunnel::LocalEnd& end, const std::string& name, mode_t permissions,
                    const std::string& address, const SendOptions& options);

Outcome send_standard_input(const std::string& address, const SendOptions& options);

}  // namespace verbena::cli
