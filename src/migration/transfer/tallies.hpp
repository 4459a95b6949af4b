#pragma once

// Between the protocol's messages and the statistics.

#include <span>

#include "memory/region.hpp"
#include "migration/protocol/messages.hpp"
#include "session/session.hpp"
#include "stats/stats.hpp"

namespace verbena::migration {

bool is_of_the_state(const Offer& offer, std::span<const memory::Region> regions);
Tally tally_of(const Offer& offer, std::span<const memory::Region> regions);
void count_session(const session::Session& session, Report& report);

// Only the destination sees what happens in postcopy, and tells the source at the end.
Complete summary_of(const Report& report);
void take_summary(const Complete& summary, Report& report);

}  // namespace verbena::migration
