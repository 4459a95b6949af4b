#include "migration/source/state_sender.hpp"

#include "base/try.hpp"

namespace verbena::migration {
namespace {

// This much finds credit at once, and so saves the round trip of a READ. A push is better still,
// since a lane is up to speed and the control connection is not.
std::size_t longest_in_messages(const OfferWindow& window) {
  return (window.is_pushing() ? 1 : rdma::MessageChannel::kWindow / 2) * kMaxStatePart;
}

class StateSender {
 public:
  StateSender(session::ConnectionGroup& connections, OfferWindow& window)
      : connections_(connections), window_(window) {}

  Expected<> send_messages(std::span<const std::byte> state) {
    VERBENA_TRY(wait_for([&] { return !window_.has_unsent(); }));
    while (!state.empty()) {
      const std::span<const std::byte> part = state.first(std::min(state.size(), kMaxStatePart));
      window_.follow_limit();
      window_.schedule(part.size());
      VERBENA_TRY(wait_for([&] {
        return !window_.is_held() && connections_.backlog() < rdma::MessageChannel::kWindow;
      }));
      connections_.send(encode(StatePart{{part.begin(), part.end()}}));
      state = state.subspan(part.size());
    }
    return {};
  }

  Expected<> send_offers(std::span<std::byte> state) {
    VERBENA_TRY(wait_for([&] { return !window_.has_unsent(); }));
    connections_.send(encode(StateSize{state.size()}));
    OfferBuilder& builder = window_.builder();
    builder.begin_state(state);
    while (builder.has_state_left()) {
      VERBENA_TRY(wait_for(
          [&] { return window_.has_room() && !window_.is_held() && connections_.backlog() == 0; }));
      builder.add_state();
      VERBENA_TRY(window_.submit());
    }
    return wait_for([&] { return !window_.has_unsent(); });
  }

 private:
  Expected<> wait_for(const std::function<bool()>& is_done) {
    for (;;) {
      VERBENA_TRY(connections_.waiter().check_cancelled());
      const bool was_held = window_.is_held();
      if (is_done()) return {};
      if (VERBENA_TRY(window_.receive(was_held ? window_.due() : Time::max())))
        return out_of_turn();
    }
  }

  session::ConnectionGroup& connections_;
  OfferWindow& window_;
};

}  // namespace

Expected<> send_state(session::ConnectionGroup& connections, OfferWindow& window,
                      std::span<std::byte> state, bool takes_offers) {
  StateSender sender(connections, window);
  return takes_offers && state.size() > longest_in_messages(window) ? sender.send_offers(state)
                                                                    : sender.send_messages(state);
}

}  // namespace verbena::migration
