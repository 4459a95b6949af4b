#pragma once

#include <sys/stat.h>

// What `verbena send` sends in order, from the first byte to the last.

#include <sys/types.h>

#include "cli/output/results.hpp"
#include "cli/settings.hpp"
#include "tunnel/local_end.hpp"

namespace verbena::cli {

inline bool is_unchanged(const struct stat& before, const struct stat& now) {
  return now.st_size == before.st_size && now.st_mtim.tv_sec == before.st_mtim.tv_sec &&
         now.st_mtim.tv_nsec == before.st_mtim.tv_nsec;
}

// A receiver that stores the data as a file takes the name and the permissions as hints.
Outcome send_stream(const tunnel::LocalEnd& end, const std::string& name, mode_t permissions,
                    const std::string& address, const SendOptions& options);

Outcome send_standard_input(const std::string& address, const SendOptions& options);

}  // namespace verbena::cli
