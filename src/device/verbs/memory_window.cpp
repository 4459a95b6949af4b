#include "device/verbs/memory_window.hpp"

#include <unordered_map>

#include "device/memory/key_table.hpp"

namespace verbena::device {
namespace {

// By the name in their keys. Guarded by ForkLock::kObjects.
auto& all_windows() {
  static auto& windows = *new std::unordered_map<std::uint32_t, std::shared_ptr<MemoryWindow>>;
  return windows;
}

std::shared_ptr<MemoryWindow> window_with(std::uint32_t rkey) {
  const std::scoped_lock lock(fork_lock(ForkLock::kObjects));
  const auto found = all_windows().find(KeyLevels::name_of(rkey));
  return found == all_windows().end() ? nullptr : found->second;
}

}  // namespace

ibv_mw* MemoryWindow::create(ibv_pd* domain, ibv_mw_type type) {
  objects::find<ProtectionDomain>(domain);
  require(type == IBV_MW_TYPE_1 || type == IBV_MW_TYPE_2, EINVAL, "the window type is unknown");
  auto window = std::make_shared<MemoryWindow>();
  window->type_ = type;
  window->domain_ = domain->handle;
  window->rkey_ = KeyTable::instance().reserve();
  window->window_ = {domain->context, domain, window->rkey_, 0, type};
  {
    const std::scoped_lock lock(fork_lock(ForkLock::kObjects));
    all_windows().emplace(KeyLevels::name_of(window->rkey_), window);
  }
  return objects::add(window, {domain->context, domain});
}

bool MemoryWindow::bind(const Bind& bind, const Access& by) {
  MemoryWindow& window = *bind.window;
  const std::scoped_lock lock(window.mutex_);
  if (window.rkey_ == 0 || window.domain_ != by.domain) return false;
  const bool is_type_2 = window.type_ == IBV_MW_TYPE_2;
  if (is_type_2 && (window.region_ || bind.wish.length == 0)) return false;
  if (!is_type_2 && (bind.wish.mw_access_flags & IBV_ACCESS_ZERO_BASED) != 0) return false;

  std::optional<Grant> grant;
  if (bind.wish.length != 0) {
    if (bind.region) grant = bind.region->lend(bind.wish, by.domain);
    if (!grant) return false;
  }
  window.unbind();
  window.rkey_ = (window.rkey_ & ~0xffU) | (bind.rkey & 0xff);
  if (grant) {
    window.region_ = bind.region;
    window.queue_pair_ = grant->queue_pair = is_type_2 ? by.queue_pair : 0;
    KeyTable::instance().grant(window.rkey_, *grant);
  }
  return true;
}

bool MemoryWindow::invalidate(std::uint32_t rkey, const Access& by) {
  const auto window = window_with(rkey);
  if (!window) return false;
  const std::scoped_lock lock(window->mutex_);
  if (window->type_ != IBV_MW_TYPE_2 || window->rkey_ != rkey || window->domain_ != by.domain) {
    return false;
  }
  if (window->region_ && window->queue_pair_ != by.queue_pair) return false;
  window->unbind();
  return true;
}

void MemoryWindow::unbind() {
  if (!region_) return;
  KeyTable::instance().revoke(rkey_);
  std::exchange(region_, nullptr)->end_loan();
}

void MemoryWindow::retire() {
  const std::scoped_lock lock(mutex_);
  unbind();
  {
    const std::scoped_lock objects_lock(fork_lock(ForkLock::kObjects));
    all_windows().erase(KeyLevels::name_of(rkey_));
  }
  KeyTable::instance().release(std::exchange(rkey_, 0));
}

}  // namespace verbena::device
