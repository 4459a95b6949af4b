#pragma once

// The whole C++ API. Failures are values: a Result, or the error of a Report. The library prints
// nothing and installs no signal handler.

#include "verbena/destination.hpp"
#include "verbena/key.hpp"
#include "verbena/migration.hpp"
#include "verbena/qemu.hpp"
#include "verbena/source.hpp"
#include "verbena/steering.hpp"
