#pragma once

#include <functional>

#include "errors/failure.hpp"
#include "qemu/format/bytes.hpp"

namespace verbena::cli {

// Gives the next bytes, which stay valid until the next call; none at the end.
using Input = std::function<Expected<qemu::View>()>;
// Takes the next bytes.
using Output = std::function<Expected<>(qemu::View)>;

}  // namespace verbena::cli
