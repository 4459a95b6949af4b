#include "device/os/settings.hpp"

namespace verbena::device {

const bool kIsRoceOnly = false;

}  // namespace verbena::device
