#pragma once

// The whole C++ API.

#include "verbena/destination.hpp"
#include "verbena/key.hpp"
#include "verbena/qemu.hpp"
#include "verbena/source.hpp"
