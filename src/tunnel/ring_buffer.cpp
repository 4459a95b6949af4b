#include "tunnel/ring_buffer.hpp"

#include <algorithm>

#include "base/try.hpp"
#include "memory/pages.hpp"

namespace verbena::tunnel {
namespace {

std::counting_semaphore<RingBuffer::kMostLarge> first_segments_left(RingBuffer::kMostLarge);
std::counting_semaphore<RingBuffer::kMostLarge> further_segments_left(RingBuffer::kMostLarge / 2);

}  // namespace

bool RingBuffer::has_room(std::size_t size) const {
  return segments_.empty() || std::ranges::any_of(segments_, [size](auto& it) {
           return it.ring.find(size).has_value();
         });
}

Expected<> RingBuffer::add_segment(Share share) {
  rdma::Pages pages = VERBENA_TRY(share ? rdma::Pages::create(kLarge, memory::kHugePage)
                                        : rdma::Pages::create(kSmall));
  rdma::Registration registration = VERBENA_TRY(domain_->register_memory(pages.bytes(), access_));
  segments_.push_back({.share = std::move(share),
                       .pages = std::move(pages),
                       .registration = std::move(registration)});
  return {};
}

Expected<> RingBuffer::attach(const std::shared_ptr<rdma::ProtectionDomain>& domain) {
  domain_ = domain;
  if (segments_.empty()) {
    const bool may_be_large =
        !domain->enforced_limit_below(2 * kMostLarge * kLarge) && first_segments_left.try_acquire();
    return add_segment(Share(may_be_large ? &first_segments_left : nullptr));
  }
  for (Segment& segment : segments_) {
    if (segment.registration) continue;
    segment.registration = VERBENA_TRY(domain->register_memory(segment.pages.bytes(), access_));
  }
  return {};
}

void RingBuffer::detach() {
  for (Segment& segment : segments_) segment.registration.reset();
  domain_.reset();
}

void RingBuffer::grow_to(std::uint64_t size) {
  while (may_grow_ && domain_ && is_large() && segments_.size() < kMostSegments &&
         segments_.size() * kLarge < size && further_segments_left.try_acquire()) {
    may_grow_ = add_segment(Share(&further_segments_left)).has_value();
  }
}

// The first segment is preferred, since it is the likeliest to be in the cache.
std::span<std::byte> RingBuffer::take(std::size_t size) {
  Segment& segment =
      *std::ranges::find_if(segments_, [size](auto& it) { return it.ring.find(size).has_value(); });
  taken_from_.push_back(&segment);
  return segment.pages.bytes().subspan(segment.ring.take(size), size);
}

const ibv_mr& RingBuffer::registration_of(std::uint64_t address) const {
  return *std::ranges::find_if(segments_, [address](const Segment& it) {
            return address - reinterpret_cast<std::uintptr_t>(it.pages.bytes().data()) <
                   it.pages.bytes().size();
          })->registration;
}

void RingBuffer::release_oldest() {
  taken_from_.front()->ring.release_oldest();
  taken_from_.pop_front();
}

void RingBuffer::release_all() {
  while (!taken_from_.empty()) release_oldest();
}

}  // namespace verbena::tunnel
