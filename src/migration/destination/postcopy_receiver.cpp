#include "migration/destination/postcopy_receiver.hpp"

#include "migration/destination/postcopy_sink.hpp"
#include "migration/transfer/tallies.hpp"

namespace verbena::migration {

Expected<> PostcopyReceiver::prepare(session::ConnectionGroup& connections,
                                     std::function<Expected<>()> after_commit) {
  arrivals_.emplace(VERBENA_TRY(memory::Placer::create(regions_)));
  outage_handler_ = VERBENA_TRY(memory::OutageFaultHandler::create(placer()));
  thread_.emplace(std::move(after_commit));
  return attach(connections, false);
}

Expected<> PostcopyReceiver::attach(session::ConnectionGroup& connections, bool is_committed) {
  outage_handler_->set_active(false);
  fault_handler_ =
      VERBENA_TRY(FaultHandler::start(connections, regions_, *arrivals_, timeout_, is_committed));
  lanes_.emplace(connections, regions_, [&placer = placer()] { return placer.is_faulting(); });
  return lanes_->start(timeout_, 0, [&]() -> Expected<std::unique_ptr<PageSink>> {
    return std::make_unique<PostcopySink>(
        *connections.domain(), *arrivals_,
        VERBENA_TRY(rdma::Pages::create(memory::kHugePage, memory::kHugePage)));
  });
}

Expected<> PostcopyReceiver::take(const Offer& offer) {
  if (is_of_the_state(offer, regions_)) return violation("pages outside the regions");
  VERBENA_TRY(lanes_->check(offer));
  lanes_->submit(offer, tally_of(offer, regions_));
  return {};
}

Expected<bool> PostcopyReceiver::poll() {
  for (const LanePool::InFlight& landed : VERBENA_TRY(lanes_->acknowledge_landed())) {
    stats_.report().bytes.saved += landed.tally.saved;
  }
  VERBENA_TRY(fault_handler_->health());
  return count_arrivals();
}

bool PostcopyReceiver::count_arrivals() {
  const Tally tally = arrivals_->take_tally();
  if (tally.covered != 0) stats_.landed(tally);
  return tally.covered != 0;
}

std::uint64_t PostcopyReceiver::detach() {
  const std::uint64_t in_flight = lanes_ ? lanes_->payload_in_flight() : 0;
  lanes_.reset();
  fault_handler_.reset();
  if (arrivals_) {
    count_arrivals();
    stats_.report().faults = placer().faults();
  }
  return in_flight;
}

void PostcopyReceiver::release() {
  // The last page can be in place before the lanes have reported the last offers.
  if (lanes_) stats_.report().bytes.saved += lanes_->saved_in_flight();
  detach();
  outage_handler_.reset();
  arrivals_.reset();
}

}  // namespace verbena::migration
