#pragma once

#include <cstdint>
#include <deque>
#include <functional>
#include <map>
#include <memory>
#include <mutex>
#include <stop_token>
#include <thread>
#include <vector>

#include "migration/transfer/lane.hpp"
#include "session/connection_group.hpp"
#include "stats/stats.hpp"

namespace verbena::migration {

// The threads that fetch offers, one for each of the session's lanes. Whichever has room takes the
// next offer. The migrating thread makes every call, and is woken as offers land.
class LanePool {
 public:
  struct InFlight {
    Offer offer;
    Tally tally;
  };

  // While `must_spare_a_core` holds, which any thread may ask, fewer lanes than cores take offers.
  // A page fault would otherwise wait for the scheduler to take a core from a lane.
  LanePool(session::ConnectionGroup& connections, std::span<const memory::Region> regions,
           std::function<bool()> must_spare_a_core = {});
  LanePool(const LanePool&) = delete;
  LanePool& operator=(const LanePool&) = delete;
  ~LanePool();

  // How many lanes suit this host, and how many pushes these connections.
  static std::uint8_t suitable_count(bool for_postcopy);
  static std::uint8_t suitable_pushes(const session::ConnectionGroup& connections);

  Expected<> start(std::chrono::milliseconds timeout, std::uint8_t pushes,
                   const std::function<Expected<std::unique_ptr<PageSink>>()>& make_sink);
  // From now on, offers may be of the state. It follows the last region, and outlives this.
  void expect_state(const memory::Region& state) { regions_.back() = state; }
  // Fails unless the peer may make this offer now.
  [[nodiscard]] Expected<> check(const Offer& offer) const;
  // For an offer that has passed that. It may leave out pages that need no work.
  void submit(Offer offer, const Tally& tally);
  // Tells the source which offers have landed since the last call, and returns them; or a lane's
  // failure.
  Expected<std::vector<InFlight>> acknowledge_landed();

  [[nodiscard]] const PageCodec& codec() const { return *codec_; }
  [[nodiscard]] bool is_idle() const { return in_flight_.empty(); }
  [[nodiscard]] std::uint64_t payload_in_flight() const { return sum_in_flight(&Tally::payload); }
  [[nodiscard]] std::uint64_t saved_in_flight() const { return sum_in_flight(&Tally::saved); }

 private:
  static constexpr std::chrono::milliseconds kRest{4};
  static constexpr std::uint64_t kLargestWindows = 16 << 20;  // Of all lanes together.

  [[nodiscard]] std::uint64_t sum_in_flight(std::uint64_t Tally::* field) const;
  void run(Lane& lane, bool is_spare);
  Expected<> work(Lane& lane, bool is_spare);
  // Null if there is none for that lane. It is then woken when there may be.
  const Offer* next_for(Lane& lane, bool wants_any);
  void report(std::vector<std::uint64_t>& landed);

  session::ConnectionGroup& connections_;
  std::vector<memory::Region> regions_;  // And then the state, which is empty until it is expected.
  const std::unique_ptr<const PageCodec> codec_ = PageCodec::create(connections_.data_key(), true);
  const std::function<bool()> must_spare_a_core_;
  std::optional<rdma::RegistrationCache> state_registrations_;
  std::optional<rdma::Buffer> push_space_;
  std::uint8_t pushes_left_ = 0;
  std::map<std::uint64_t, InFlight> in_flight_;  // A lane reads its offer here until it has landed.

  std::mutex mutex_;  // Guards the next five.
  std::deque<const Offer*> waiting_;
  std::deque<const Offer*> pushed_;    // They are the first lane's.
  std::deque<const Lane*> with_room_;  // The first is woken first, and idle ones come first.
  std::vector<std::uint64_t> landed_;
  Expected<> health_;

  std::stop_source stop_;
  std::deque<Lane> lanes_;
  std::vector<std::jthread> threads_;
};

}  // namespace verbena::migration
