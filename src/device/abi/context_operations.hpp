#pragma once

// The calls that <infiniband/verbs.h> compiles into the program. They reach the device through
// pointers in its structures, which these functions fill in.

#include <infiniband/verbs.h>

namespace verbena::device {

ibv_context* open_context();
void add_cursor_operations(ibv_cq_ex& queue);
void add_builder_operations(ibv_qp_ex& queue_pair);

}  // namespace verbena::device
