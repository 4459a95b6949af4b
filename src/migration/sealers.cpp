#include "migration/sealers.hpp"

#include <pthread.h>

#include "base/cores.hpp"
#include "migration/staging.hpp"

namespace verbena::migration {
namespace {

Result<> seal_all(Sealers::Job& job, PageCipher& cipher) {
  auto plain = job.plain.begin();
  for (Extent& extent : job.offer.extents) {
    if (!extent.seal) continue;
    VERBENA_TRY(
        cipher.seal(extent, *plain, {reinterpret_cast<std::byte*>(extent.address), plain->size()}));
    ++plain;
  }
  return {};
}

}  // namespace

Sealers::Sealers(const Key& key, const rdma::Waiter& owner) : owner_(owner), owners_cipher_(key) {
  while (threads_.size() < std::min(usable_cores(), Staging::kSlots)) {
    threads_.emplace_back([this, cipher = PageCipher(key)](const std::stop_token& stop) mutable {
      work(stop, cipher);
    });
  }
}

void Sealers::submit(Job job) {
  {
    const std::scoped_lock lock(mutex_);
    entries_.push_back({std::move(job)});
  }
  has_work_.notify_one();
}

Result<std::optional<Offer>> Sealers::take_sealed() {
  const std::scoped_lock lock(mutex_);
  if (entries_.empty() || !entries_.front().outcome) return std::nullopt;
  Entry entry = std::move(entries_.front());
  entries_.pop_front();
  --begun_;
  VERBENA_TRY(entry.outcome.value());
  return std::move(entry.job.offer);
}

Result<Offer> Sealers::seal_now(Job job) {
  VERBENA_TRY(seal_all(job, owners_cipher_));
  return std::move(job.offer);
}

void Sealers::work(const std::stop_token& stop, PageCipher& cipher) {
  pthread_setname_np(pthread_self(), "verbena-sealer");
  std::unique_lock lock(mutex_);
  while (has_work_.wait(lock, stop, [this] { return begun_ < entries_.size(); }) &&
         !stop.stop_requested()) {
    Entry& entry = entries_[begun_++];
    lock.unlock();
    Result<> outcome = seal_all(entry.job, cipher);
    lock.lock();
    entry.outcome = std::move(outcome);
    owner_.wake();
  }
}

}  // namespace verbena::migration
