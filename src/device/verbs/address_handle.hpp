#pragma once

#include <infiniband/verbs.h>

#include "device/os/addresses.hpp"
#include "device/verbs/limits.hpp"
#include "device/verbs/objects.hpp"

namespace verbena::device {

// A checked ibv_ah_attr.
struct Path {
  static Path from(const ibv_ah_attr& attributes);

  [[nodiscard]] bool is_ipv4() const {
    return to_address(source).family() == AF_INET && to_address(target).family() == AF_INET;
  }

  Gid source;
  Gid target;
  std::uint32_t flow_label;
  std::uint8_t traffic_class;
  std::uint8_t hop_limit;
};

class AddressHandle final : public Object, public ibv_ah {
 public:
  static constexpr Kind kKind{"ibv_ah", limits::kAddressHandles};
  static ibv_ah* create(ibv_pd* domain, const ibv_ah_attr& attributes);

  AddressHandle(ibv_pd* domain, const Path& path) : ibv_ah{domain->context, domain}, path_(path) {}
  ibv_ah* c() { return this; }
  [[nodiscard]] const Path& path() const { return path_; }

 private:
  Path path_;
};

// The 40 bytes before a datagram. RoCE v2 puts an IPv6 header there, or an IPv4 one in the second
// half.
ibv_grh network_header(const Path& path, std::size_t payload_size);
// `received` is where the program had the header land, which need not be aligned.
ibv_ah_attr path_back(const ibv_wc& completion, const void* received, std::uint8_t port);

}  // namespace verbena::device
