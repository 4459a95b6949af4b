#include "migration/destination/attempt.hpp"

#include <fmt/format.h>

namespace verbena::migration {

Expected<> Attempt::begin_precopy() {
  auto receiver =
      std::make_unique<PrecopyReceiver>(connections_, setting_.stats, setting_.received);
  return phase_.emplace<Copying>(std::move(receiver))
      .receiver->start(setting_.welcome.pin_all, setting_.wishes.pushes, setting_.timeout);
}

PrecopyReceiver* Attempt::precopy() {
  if (auto* copying = std::get_if<Copying>(&phase_)) return copying->receiver.get();
  auto* ending = std::get_if<EndingInPrecopy>(&phase_);
  return ending != nullptr ? ending->receiver.get() : nullptr;
}

PostcopyReceiver* Attempt::postcopy() {
  if (auto* switched = std::get_if<Switched>(&phase_)) return switched->receiver.get();
  return ending_in_postcopy() != nullptr ? ending_in_postcopy()->receiver.get() : nullptr;
}

const Attempt::Ending* Attempt::finished() {
  const Ending* ending = nullptr;
  if (ending_in_postcopy() != nullptr && postcopy()->lanes().is_idle())
    ending = ending_in_postcopy();
  if (const auto* in_precopy = std::get_if<EndingInPrecopy>(&phase_)) {
    if (in_precopy->receiver->is_idle()) ending = in_precopy;
  }
  return ending != nullptr && ending->finish ? ending : nullptr;
}

Expected<> Attempt::advance(const std::optional<Message>& message) {
  if (message) VERBENA_TRY(std::visit([&](auto& phase) { return take(phase, *message); }, phase_));
  if (ending_in_postcopy() != nullptr) VERBENA_TRY(postcopy()->lanes().acknowledge_landed());
  return precopy() != nullptr ? precopy()->acknowledge_landed() : Expected<>();
}

Expected<> Attempt::take(Copying& phase, const Message& message) {
  if (const auto* offer = std::get_if<Offer>(&message)) return phase.receiver->take(*offer);
  if (const auto* round = std::get_if<Round>(&message)) {
    VERBENA_TRY(phase.receiver->take(*round));
    if (!round->is_paused) return {};
    setting_.stats.paused();
    std::unique_ptr<PrecopyReceiver> receiver = std::move(phase.receiver);
    phase_.emplace<EndingInPrecopy>().receiver = std::move(receiver);
    return {};
  }
  if (!setting_.welcome.allows_postcopy || !phase.receiver->is_idle()) return out_of_turn();
  // This ends the receiver: a device that pins must let go of the pages before they are dropped.
  return take(phase_.emplace<Switching>(), message);
}

Expected<> Attempt::take(Switching& /*phase*/, const Message& message) {
  if (const auto* stale = std::get_if<Stale>(&message)) return setting_.received.forget(*stale);
  if (!std::holds_alternative<Switch>(message)) return out_of_turn();
  VERBENA_TRY(setting_.received.drop_missing());
  auto receiver = std::make_unique<PostcopyReceiver>(setting_.received.regions(), setting_.stats,
                                                     setting_.timeout);
  VERBENA_TRY(receiver->prepare(connections_, setting_.after_commit));
  phase_.emplace<Switched>(std::move(receiver));
  connections_.send(encode(migration::Switched{}));
  return {};
}

Expected<> Attempt::take(Switched& phase, const Message& message) {
  const auto* round = std::get_if<Round>(&message);
  if (round == nullptr || !round->is_paused) return out_of_turn();
  setting_.stats.paused();
  std::unique_ptr<PostcopyReceiver> receiver = std::move(phase.receiver);
  phase_.emplace<EndingInPostcopy>().receiver = std::move(receiver);
  return {};
}

Expected<> Attempt::take(EndingInPrecopy& phase, const Message& message) {
  const auto* offer = std::get_if<Offer>(&message);
  return offer != nullptr && !phase.finish && !phase.state_to_come
             ? phase.receiver->take(*offer)
             : take_state(phase, phase.receiver->lanes(), message);
}

Expected<> Attempt::take(EndingInPostcopy& phase, const Message& message) {
  const auto* stale = std::get_if<Stale>(&message);
  return stale != nullptr ? setting_.received.forget(*stale)
                          : take_state(phase, phase.receiver->lanes(), message);
}

Expected<> Attempt::take_state(Ending& ending, LanePool& lanes, const Message& message) const {
  if (ending.finish) return out_of_turn();
  if (const auto* finish = std::get_if<Finish>(&message)) {
    if (ending.state_to_come && !ending.state_to_come->empty()) {
      return violation("only part of the workload");
    }
    ending.finish = *finish;
    return {};
  }
  if (ending.state_to_come) {
    const auto* offer = std::get_if<Offer>(&message);
    return offer != nullptr ? take_state_offer(ending, lanes, *offer) : out_of_turn();
  }
  if (const auto* part = std::get_if<StatePart>(&message)) {
    VERBENA_TRY(check_state_size(ending.state.bytes().size() + part->bytes.size()));
    return ending.state.append(part->bytes);
  }
  const auto* announced = std::get_if<StateSize>(&message);
  if (announced == nullptr || !ending.state.bytes().empty()) return out_of_turn();
  VERBENA_TRY(check_state_size(announced->size));
  const memory::Region state{.memory = VERBENA_TRY(ending.state.allocate(announced->size)),
                             .grid = {setting_.stats.report().page_size, 0, announced->size}};
  lanes.expect_state(state);
  ending.state_to_come = state.grid.all();
  return {};
}

Expected<> Attempt::take_state_offer(Ending& ending, LanePool& lanes, const Offer& offer) const {
  VERBENA_TRY(lanes.check(offer));
  memory::PageRun& rest = ending.state_to_come.value();
  Report& report = setting_.stats.report();
  const memory::PageGrid grid{report.page_size, 0, ending.state.bytes().size()};
  for (const Extent& extent : offer.extents) {
    if (extent.kind != Extent::Kind::kData || extent.region != setting_.received.regions().size() ||
        extent.pages.first != rest.first) {
      return violation("a part of the state out of turn");
    }
    rest = memory::PageRun::between(extent.pages.end(), rest.end());
    const std::uint64_t size = grid.bytes_of(extent.pages).size;
    report.bytes.control += size;
    report.bytes.saved += size - extent.encoded_size(size);
  }
  lanes.submit(offer, {});
  return {};
}

Expected<> Attempt::check_state_size(std::uint64_t size) const {
  if (size <= setting_.max_state_size) return {};
  return tl::unexpected(
      Failure(ErrorCode::kRefused,
              fmt::format("the state is longer than the {} bytes that the receiver takes",
                          setting_.max_state_size),
              Cause::kRefusal));
}

}  // namespace verbena::migration
