#pragma once

// The calls that <infiniband/verbs.h> compiles into the program. They reach the device through
// pointers in its structures, which these functions and `open_context` fill in.

#include <infiniband/verbs.h>

namespace verbena::device {

void add_cursor_operations(ibv_cq_ex& queue);
// Does nothing unless the queue pair was made with send_ops_flags.
void add_builder_operations(ibv_qp* made);

}  // namespace verbena::device
