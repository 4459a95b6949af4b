#pragma once

// The whole C++ API.

#include "verbena/destination.hpp"
#include "verbena/source.hpp"
