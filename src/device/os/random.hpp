#pragma once

#include <sys/random.h>

#include "device/os/errors.hpp"

namespace verbena::device {

template <class T>
T random_value() {
  T value;
  while (getrandom(&value, sizeof value, 0) != sizeof value) {
    require(errno == EINTR, errno, "the kernel gives no random numbers");
  }
  return value;
}

}  // namespace verbena::device
