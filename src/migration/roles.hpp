#pragma once

// The two ends of a migration in Verbena's own protocol.

#include <string_view>

#include "migration/protocol/introduction.hpp"
#include "session/acceptor.hpp"
#include "verbena/destination.hpp"

namespace verbena::migration {

// A receiver that can take a label is told it.
Report send(const Source& source, std::string_view address, const SendOptions& options,
            std::string_view label = {});
// `sender` was awaited with an Introduction.
Report receive(session::Acceptor& acceptor, const rdma::Waiter& waiter,
               session::PendingConnection sender, const Destination& destination);

}  // namespace verbena::migration
