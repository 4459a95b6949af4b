#pragma once

#include "verbena/error.hpp"

namespace verbena::migration {

// For `verbena receive`, whose last step can fail and must not come before the commit. Thrown by a
// `resume` hook in precopy that has changed nothing, it refuses the commit: the source hears the
// error in place of the confirmation, and keeps what it has.
struct CommitRefusal {
  Error error;
};

}  // namespace verbena::migration
