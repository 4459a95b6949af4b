#include "device/cm/port.hpp"

#include <map>

#include "device/cm/cm_id.hpp"
#include "device/verbs/device.hpp"

namespace verbena::device::cm {
namespace {

// By their addresses. An id keeps its port here even if the provider lets go of it on connecting.
struct BoundPorts : std::map<std::string, std::weak_ptr<Port>> {};

}  // namespace

std::shared_ptr<Port> Port::bind(const SocketAddress& address, const Claim& claim, bool ipv6_only) {
  auto& bound = per_process<BoundPorts>();
  if (const auto found = bound.find(address.numeric_text()); found != bound.end()) {
    auto port = found->second.lock();
    for (const Claim& other : port->claims_) {
      require(other.space != claim.space ||
                  (other.allows_reuse && claim.allows_reuse && !other.is_listening),
              EADDRINUSE, "another id has the port");
    }
    port->claims_.push_back(claim);
    return port;
  }

  auto port = std::make_shared<Port>();
  port->claims_.push_back(claim);
  for (int attempt = 0; attempt < 1024; ++attempt) {
    port->endpoint_ = Device::instance().provider().bind(address, ipv6_only);
    if (bound.emplace(port->address().numeric_text(), port).second) return port;
  }
  refuse(EADDRNOTAVAIL, "no port is free");
}

void Port::release(const CmId& owner) {
  std::erase_if(claims_, [&owner](const Claim& claim) { return claim.owner == &owner; });
  if (std::ranges::none_of(claims_, &Claim::is_listening)) endpoint_->stop_listening();
  if (!claims_.empty()) return;
  per_process<BoundPorts>().erase(address().numeric_text());
  endpoint_.reset();
}

void Port::listen(const CmId& owner) {
  Claim& claim = *std::ranges::find(claims_, &owner, &Claim::owner);
  require(std::ranges::count(claims_, claim.space, &Claim::space) == 1, EADDRINUSE,
          "a listener cannot share its port");
  if (std::ranges::none_of(claims_, &Claim::is_listening)) {
    endpoint_->listen(std::bind_front(&Port::take_request, shared_from_this()));
  }
  claim.is_listening = true;
}

bool Port::take_request(const Request& request, const std::shared_ptr<Exchange>& exchange) {
  const auto claim = std::ranges::find_if(claims_, [&request](const Claim& one) {
    return one.is_listening && one.space == request.port_space;
  });
  const DeviceFaultHooks* faults = device_fault_hooks();
  std::uint16_t reason = kRejectNoListener;
  if (faults != nullptr && faults->is_port_down()) {
    reason = kRejectPortDown;
  } else if (claim != claims_.end()) {
    try {
      require(request.shortage == 0, request.shortage, "cannot keep its link");
      reason = claim->owner->take_request(request, exchange);
    } catch (const VerbsError& failure) {
      explain("the listener on ", address().text(), " rejects a request with ",
              error_name(failure.error), ": ", describe(failure));
      reason = kRejectNoResources;
    }
  }
  if (reason != 0) exchange->reject(reason, {});
  return reason == 0;
}

}  // namespace verbena::device::cm
