#pragma once

// The structures of the C API, as those of the C++ API and back.

#include "verbena/verbena.h"
#include "verbena/verbena.hpp"

namespace verbena::c {

Result<SendOptions> options_from(const verbena_options* given);
Result<Source> source_from(const verbena_source* given);
Result<Destination> destination_from(const verbena_destination* given);

verbena_code code_of(ErrorCode code);
// Its strings are those of `report`.
verbena_report view_of(const Report& report);

}  // namespace verbena::c
