#include "device/verbs/address_handle.hpp"

#include <netinet/ip.h>

#include "device/verbs/context.hpp"
#include "device/verbs/device.hpp"

namespace verbena::device {
namespace {

struct HeaderForIpv4 {
  std::array<std::byte, sizeof(ibv_grh) - sizeof(iphdr)> unused;
  iphdr ip;
};

// UDP, the two transport headers of a datagram, and the checksum after it.
constexpr std::size_t kInnerHeaders = 8 + 12 + 8 + 4;

std::uint32_t ipv4_of(const Gid& gid) { return std::bit_cast<in6_addr>(gid).s6_addr32[3]; }

std::uint16_t checksum_of(const iphdr& header) {
  std::uint32_t sum = 0;
  for (const auto word : std::bit_cast<std::array<std::uint16_t, sizeof header / 2>>(header)) {
    sum += word;
  }
  while (sum > 0xffff) sum = (sum & 0xffff) + (sum >> 16);
  return static_cast<std::uint16_t>(~sum);
}

}  // namespace

Path Path::from(const ibv_ah_attr& attributes) {
  Device::check_port(attributes.port_num);
  require(attributes.is_global != 0, EINVAL, "a RoCE address needs is_global and a GID");
  const ibv_global_route& route = attributes.grh;
  require(to_gid(route.dgid) != Gid{}, EINVAL, "the destination GID is zero");
  return {Device::instance().gid_at(route.sgid_index), to_gid(route.dgid),
          route.flow_label & IB_GRH_FLOWLABEL_MASK, route.traffic_class, route.hop_limit};
}

ibv_ah* AddressHandle::create(ibv_pd* domain, const ibv_ah_attr& attributes) {
  objects::find<ProtectionDomain>(domain);
  return objects::add(std::make_shared<AddressHandle>(domain, Path::from(attributes)),
                      {domain->context, domain});
}

ibv_grh network_header(const Path& path, std::size_t payload_size) {
  const auto inner_size = static_cast<std::uint16_t>(kInnerHeaders + (payload_size + 3) / 4 * 4);
  if (path.is_ipv4()) {
    HeaderForIpv4 header{.ip = {.tos = path.traffic_class,
                                .tot_len = htons(inner_size + sizeof(iphdr)),
                                .frag_off = htons(IP_DF),
                                .ttl = path.hop_limit,
                                .protocol = IPPROTO_UDP,
                                .saddr = ipv4_of(path.source),
                                .daddr = ipv4_of(path.target)}};
    header.ip.version = 4;
    header.ip.ihl = sizeof(iphdr) / 4;
    header.ip.check = checksum_of(header.ip);
    return std::bit_cast<ibv_grh>(header);
  }
  return {.version_tclass_flow = htonl(6U << 28 | std::uint32_t{path.traffic_class} << 20 |
                                       (path.flow_label & IB_GRH_FLOWLABEL_MASK)),
          .paylen = htons(inner_size),
          .next_hdr = IPPROTO_UDP,
          .hop_limit = path.hop_limit,
          .sgid = std::bit_cast<ibv_gid>(path.source),
          .dgid = std::bit_cast<ibv_gid>(path.target)};
}

ibv_ah_attr path_back(const ibv_wc& completion, const void* received, std::uint8_t port) {
  require(received != nullptr, EINVAL, "the GRH is null");
  ibv_grh header;
  std::memcpy(&header, received, sizeof header);
  Device::check_port(port);
  require((completion.wc_flags & IBV_WC_GRH) != 0, EINVAL, "the completion has no GRH");
  ibv_ah_attr path{.grh = {.hop_limit = 0xff}, .is_global = 1, .port_num = port};
  if (const std::uint32_t first = ntohl(header.version_tclass_flow); first >> 28 == 6) {
    path.grh.dgid = header.sgid;
    path.grh.flow_label = first & IB_GRH_FLOWLABEL_MASK;
    path.grh.traffic_class = static_cast<std::uint8_t>(first >> 20);
  } else {
    const iphdr ip = std::bit_cast<HeaderForIpv4>(header).ip;
    require(ip.version == 4 && checksum_of(ip) == 0, EINVAL, "the GRH is not an IP header");
    const std::array<std::uint32_t, 4> mapped{0, 0, htonl(0xffff), ip.saddr};
    path.grh.dgid = std::bit_cast<ibv_gid>(mapped);
    path.grh.traffic_class = ip.tos;
  }
  path.grh.sgid_index = Device::gid_index_for(to_address(to_gid(path.grh.dgid)));
  return path;
}

}  // namespace verbena::device
