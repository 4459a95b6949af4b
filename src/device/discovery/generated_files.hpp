#pragma once

#include <string_view>

namespace verbena::discovery {

// Some files of the tree depend on the host or on the settings. For those, this returns a new
// descriptor with the right text. It returns -1 if the file on disk is to be used.
int generate_file(std::string_view shown_path);

}  // namespace verbena::discovery
