#include "tunnel/ring_buffer.hpp"

#include <semaphore>

#include "base/try.hpp"
#include "memory/pages.hpp"

namespace verbena::tunnel {
namespace {

std::counting_semaphore<RingBuffer::kMostLarge> large_buffers_left(RingBuffer::kMostLarge);

}  // namespace

RingBuffer::~RingBuffer() {
  if (is_large_) large_buffers_left.release();
}

Expected<const ibv_mr*> RingBuffer::attach(const std::shared_ptr<rdma::ProtectionDomain>& domain) {
  if (!pages_) {
    is_large_ = is_large_ || (!domain->enforced_limit_below(2 * kMostLarge * kLarge) &&
                              large_buffers_left.try_acquire());
    pages_ = VERBENA_TRY(is_large_ ? rdma::Pages::create(kLarge, memory::kHugePage)
                                   : rdma::Pages::create(kSmall));
    ring_ = Ring(pages_->bytes().size());
  }
  if (!registration_) {
    domain_ = domain;
    registration_ = VERBENA_TRY(domain->register_memory(pages_->bytes(), access_));
  }
  return registration_.get();
}

void RingBuffer::detach() {
  registration_.reset();
  domain_.reset();
}

}  // namespace verbena::tunnel
