#pragma once

#include "cli/settings.hpp"

namespace verbena::cli::demo {

// The two processes of the demo. `command.size` is whole pages, and covers the dirty set.
ExitStatus be_source(const DemoCommand& command);
ExitStatus be_destination(const DemoCommand& command);

}  // namespace verbena::cli::demo
