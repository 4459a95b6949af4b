#pragma once

#include <memory>
#include <vector>

#include <rdma/rdma_cma.h>

#include "device/cm/provider.hpp"

namespace verbena::device::cm {

class CmId;

// A bound address and port number. The ids of one process share it if they are in different port
// spaces, or all allow reuse. The manager's lock guards it.
class Port : public std::enable_shared_from_this<Port> {
 public:
  struct Claim {
    CmId* owner;
    rdma_port_space space;
    bool allows_reuse;
    bool is_listening = false;
  };

  // Port number zero takes a free one.
  static std::shared_ptr<Port> bind(const SocketAddress& address, const Claim& claim,
                                    bool ipv6_only);
  void release(const CmId& owner);

  [[nodiscard]] const SocketAddress& address() const { return endpoint_->address(); }
  void listen(const CmId& owner);
  std::shared_ptr<Exchange> connect(const Request& request, ExchangeHandler& handler) {
    return endpoint_->connect(request, claims_.size() != 1, handler);
  }

 private:
  bool take_request(const Request& request, const std::shared_ptr<Exchange>& exchange);

  std::unique_ptr<Endpoint> endpoint_;  // Null once nobody claims it.
  std::vector<Claim> claims_;
};

}  // namespace verbena::device::cm
