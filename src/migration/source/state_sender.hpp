#pragma once

#include "migration/transfer/offer_window.hpp"

namespace verbena::migration {

// Sends the workload's state. A long one travels as pages do, if the peer `takes_offers` of it, and
// must then outlive the window. It returns once all has left, so that Finish may follow.
Expected<> send_state(session::ConnectionGroup& connections, OfferWindow& window,
                      std::span<std::byte> state, bool takes_offers);

}  // namespace verbena::migration
