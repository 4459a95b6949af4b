#include "device/roce/protocol/manager_messages.hpp"

#include "device/roce/protocol/icrc.hpp"

namespace verbena::device::roce {
namespace {

constexpr std::uint64_t kGuidPrefix = 0x02'76'62;  // Locally administered; "vb".
constexpr unsigned kGuidOwnBits = 40;
constexpr std::uint8_t kOneSecond = 18;

Gid in_ip_header(Gid address) {
  if (is_ipv4(address)) std::fill_n(address.begin(), 12, 0);
  return address;
}

std::uint8_t type_of_requester(const Mad& request) {
  if (request.attribute == Attribute::kLookupRequest) return IBV_QPT_UD;
  if (request.transport == TransportType::kRc) return IBV_QPT_RC;
  if (request.transport == TransportType::kUc) return IBV_QPT_UC;
  const bool is_xrc =
      request.transport == TransportType::kExtended && request.extended_transport == kExtendedXrc;
  return is_xrc ? IBV_QPT_XRC_SEND : 0;
}

}  // namespace

std::uint64_t guid_for(const Gid& address) {
  const std::size_t hash = std::hash<std::string_view>()(
      {reinterpret_cast<const char*>(address.data()), address.size()});
  return kGuidPrefix << kGuidOwnBits | hash >> (64 - kGuidOwnBits);
}

bool is_verbenas(std::uint64_t guid) { return guid >> kGuidOwnBits == kGuidPrefix; }

Mad request_message(const cm::Request& request) {
  const std::uint8_t type = request.params.queue_pair_type;
  const Gid own = to_gid(request.source);
  const Gid peer = to_gid(request.destination);
  Mad mad{.attribute = type == IBV_QPT_UD ? Attribute::kLookupRequest : Attribute::kRequest,
          .port_space = request.port_space,
          .port = request.destination.port(),
          .guid = guid_for(own),
          .transport = type == IBV_QPT_UC         ? TransportType::kUc
                       : type == IBV_QPT_XRC_SEND ? TransportType::kExtended
                                                  : TransportType::kRc,
          .extended_transport = type == IBV_QPT_XRC_SEND ? kExtendedXrc : std::uint8_t(),
          .answer_timeout = kOneSecond,
          .local_gid = own,
          .remote_gid = peer,
          .ip_version = static_cast<std::uint8_t>(is_ipv4(own) ? 4 : 6),
          .source_port = request.source.port(),
          .source_ip = in_ip_header(own),
          .destination_ip = in_ip_header(peer)};
  put_params(request.params, mad);
  put_private_data(request.private_data, mad);
  return mad;
}

// The addresses are those of the packet, since no others could be reached.
cm::Request request_in(const Mad& mad, const Route& route) {
  return {.port_space = mad.port_space,
          .source = to_address(route.peer).with_port(mad.source_port),
          .destination = to_address(route.own).with_port(mad.port),
          .params = params_in(mad, mad, route.peer),
          .private_data = mad.private_data};
}

void put_params(const cm::ConnParams& params, Mad& mad) {
  mad.qkey = params.queue_pair_type == IBV_QPT_UD ? params.qkey : 0;
  mad.queue_pair = params.queue_pair;
  mad.starting_psn = params.starting_psn;
  mad.responder_resources = params.responder_resources;
  mad.initiator_depth = params.initiator_depth;
  mad.flow_control = params.flow_control;
  mad.retry_count = params.retry_count;
  mad.rnr_retry_count = params.rnr_retry_count;
  mad.has_shared_queue = params.has_shared_queue;
  mad.path_mtu = params.path_mtu;
  mad.traffic_class = params.traffic_class;
  mad.ack_timeout = params.ack_timeout;
}

cm::ConnParams params_in(const Mad& mad, const Mad& request, const Gid& sender) {
  const std::uint8_t type = type_of_requester(request);
  const bool receives_xrc = type == IBV_QPT_XRC_SEND && !mad.opens_exchange();
  return {.queue_pair = mad.queue_pair,
          .qkey = mad.qkey,
          .queue_pair_type = receives_xrc ? std::uint8_t{IBV_QPT_XRC_RECV} : type,
          .responder_resources = mad.responder_resources,
          .initiator_depth = mad.initiator_depth,
          .flow_control = mad.flow_control,
          .retry_count = mad.retry_count,
          .rnr_retry_count = mad.rnr_retry_count,
          .has_shared_queue = mad.has_shared_queue,
          .gid = sender,
          .starting_psn = mad.starting_psn,
          .path_mtu = request.path_mtu,
          .traffic_class = request.traffic_class,
          .ack_timeout = request.ack_timeout};
}

void put_private_data(Bytes data, Mad& mad) { std::ranges::copy(data, mad.private_data.begin()); }

LookupStatus status_for(std::uint16_t reason) {
  if (reason == cm::kRejectByProgram) return LookupStatus::kRejected;
  return reason == cm::kRejectNoResources ? LookupStatus::kNoQueuePair : LookupStatus::kUnsupported;
}

std::uint16_t reason_for(LookupStatus status) {
  if (status == LookupStatus::kRejected) return cm::kRejectByProgram;
  return status == LookupStatus::kNoQueuePair ? cm::kRejectNoResources : cm::kRejectNoListener;
}

}  // namespace verbena::device::roce
