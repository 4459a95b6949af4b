#pragma once

#include "device/os/reactor.hpp"
#include "device/verbs/context.hpp"
#include "device/verbs/provider.hpp"

namespace verbena::device {

class QueuePair;

// A domain exists while some process holds a lock on its file, so it needs no daemon and ends with
// its last process. The file itself is never read or written.
class XrcDomain final : public Object {
 public:
  static constexpr Kind kKind{"ibv_xrcd", limits::kDomains};
  static ibv_xrcd* open(ibv_context* context, const ibv_xrcd_init_attr& wish);

  ibv_xrcd* c() { return &domain_; }
  [[nodiscard]] const XrcDomainId& id() const { return id_; }

  // Other processes can keep the queue pair alive only until this domain is closed.
  void adopt(const std::shared_ptr<QueuePair>& queue_pair);
  void retire() override;

 private:
  void join_file(int fd, int flags);

  ibv_xrcd domain_{};
  XrcDomainId id_;
  PrivateFd file_;
  Origin origin_;
  std::optional<Reactor::Lease> lease_{std::in_place};
  std::mutex mutex_;  // Guards the rest.
  std::vector<std::weak_ptr<QueuePair>> queue_pairs_;
};

}  // namespace verbena::device
