#include "migration/protocol/introduction.hpp"

#include "base/try.hpp"

namespace verbena::migration {

Expected<bool> Introduction::operator()(std::span<const std::byte> bytes) {
  if (session::is_of_a_stream(bytes)) {
    return fail(ErrorCode::kRefused, "the receiver takes a workload, and not a pipe or a tunnel");
  }
  const Message message = VERBENA_TRY(decode(bytes));
  if (const auto* name = std::get_if<Label>(&message); name != nullptr && !label && !hello) {
    label = *name;
    return false;
  }
  if (const auto* first = std::get_if<Hello>(&message); first != nullptr && !hello) {
    hello = *first;
    return hello->region_count == 0;
  }
  const auto* list = std::get_if<Regions>(&message);
  if (list == nullptr || !hello) return out_of_turn();
  for (const RegionEntry& entry : list->entries) {
    total_size += entry.size;
    if (regions.size() == hello->region_count || entry.skew >= hello->page_size ||
        total_size > kMaxTotalSize) {
      return violation("an impossible list of regions");
    }
    regions.push_back(entry);
  }
  return regions.size() == hello->region_count;
}

}  // namespace verbena::migration
