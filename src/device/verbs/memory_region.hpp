#pragma once

#include <atomic>
#include <mutex>

#include "device/memory/grant.hpp"
#include "device/verbs/context.hpp"

namespace verbena::device {

class MemoryRegion final : public Object {
 public:
  static constexpr Kind kKind{"ibv_mr", limits::kRegions};

  static ibv_mr* create(ibv_pd* domain, void* address, std::size_t length, std::uint64_t start,
                        unsigned access);
  static void advise(ibv_pd* domain, ibv_advise_mr_advice advice, std::uint32_t flags,
                     SgeList sges);

  ibv_mr* c() { return &region_; }
  // Changes nothing if it refuses.
  void reregister(int changes, ibv_pd* domain, void* address, std::size_t length, unsigned access);

  // What a window may grant of this region, if anything. The region then stays until `end_loan`.
  std::optional<Grant> lend(const ibv_mw_bind_info& wish, std::uint32_t domain);
  void end_loan() { --loans_; }

  [[nodiscard]] bool is_busy() const override { return loans_ != 0; }
  void retire() override;

 private:
  void lock_pages(const Grant& grant);

  std::mutex mutex_;  // Guards the rest.
  ibv_mr region_{};
  std::uint32_t key_ = 0;  // Zero once retired.
  Grant grant_;
  std::uint64_t locked_ = 0;  // As a fault counts it.
  std::atomic<std::uint32_t> loans_ = 0;
};

}  // namespace verbena::device
