// libverbena-roce.so is the device with this in place of any_link.cpp. A program that loads it has
// the RoCE link whatever its environment says, and can load the usual device beside it.

#include "device/os/settings.hpp"

namespace verbena::device {

const bool kIsRoceOnly = true;

}  // namespace verbena::device
