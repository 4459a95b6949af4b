#pragma once

#include <functional>

#include "errors/failure.hpp"
#include "qemu/save/ram_block.hpp"
#include "verbena/report.hpp"

namespace verbena::qemu {

// These make a migration file that `qemu -incoming` loads, and sync what they write.

// All up to the device state, with each page once. `go_on` is asked between chunks.
Expected<PageCounts> write_ram(int fd, const Outline& outline, std::span<const RamBlock> ram,
                               const std::function<Expected<>()>& go_on);
// Closes the RAM, and adds the rest of the stream as it came.
Expected<> write_tail(int fd, const Outline& outline, View tail);

}  // namespace verbena::qemu
