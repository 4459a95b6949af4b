#pragma once

#include <memory>
#include <mutex>

#include "device/verbs/memory_region.hpp"

namespace verbena::device {

class MemoryWindow final : public Object {
 public:
  static constexpr Kind kKind{"ibv_mw", limits::kWindows};

  // A bind, between its posting and its turn.
  struct Bind {
    std::shared_ptr<MemoryWindow> window;
    std::shared_ptr<MemoryRegion> region;
    std::uint32_t rkey;
    ibv_mw_bind_info wish;
  };

  static ibv_mw* create(ibv_pd* domain, ibv_mw_type type);
  // Both act for the queue pair that `by` names, and say whether the rules allowed it.
  static bool bind(const Bind& bind, const Access& by);
  static bool invalidate(std::uint32_t rkey, const Access& by);

  ibv_mw* c() { return &window_; }
  void retire() override;

 private:
  void unbind();

  ibv_mw window_{};  // The program changes the key in it.
  ibv_mw_type type_{};
  std::uint32_t domain_ = 0;

  std::mutex mutex_;        // Guards the rest.
  std::uint32_t rkey_ = 0;  // Zero once retired.
  std::uint32_t queue_pair_ = 0;
  std::shared_ptr<MemoryRegion> region_;  // Null unless bound.
};

}  // namespace verbena::device
