#pragma once

#include <cstdint>
#include <functional>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "errors/failure.hpp"

namespace verbena::memory {

// A sign that the kernel or a device holds pins on this process's pages. A write through a pin that
// was taken before the page was write-protected leaves no trace in the page tables.
struct PinSign {
  std::string cause;  // Such as "descriptor 5 is open with O_DIRECT".
  std::optional<std::span<const std::byte>> memory;  // Nothing, if it could be any page.
};

// The signs that there are now. `own_pins` gives the bytes that the engine may have pinned itself.
Expected<std::vector<PinSign>> find_pin_signs(const std::function<std::uint64_t()>& own_pins);

}  // namespace verbena::memory
