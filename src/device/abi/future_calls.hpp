#pragma once

#include <infiniband/verbs.h>

namespace verbena::device {

// For `verbs_context::priv`. A call that a later rdma-core adds reaches the real library with our
// context, and jumps through some entry of this table. Every entry fails with EOPNOTSUPP.
verbs_ex_private* table_for_future_calls();

}  // namespace verbena::device
