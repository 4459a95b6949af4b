// The libraries' tables of names and rates.

#include <algorithm>
#include <array>
#include <bit>

#include <rdma/rdma_cma.h>

namespace {

// The program may pass any number for an enumeration.
template <class Enum, std::size_t Size>
const char* name_of(Enum value, const std::array<const char*, Size>& names,
                    const char* otherwise = "unknown") {
  const auto index = std::bit_cast<unsigned>(value);
  return index < Size ? names[index] : otherwise;
}

struct Rate {
  ibv_rate rate;
  int multiple;  // Of 2.5 Gbit/s; -1 where there is none.
  int megabits;
};

constexpr std::array<Rate, 23> kRates{{
    {IBV_RATE_2_5_GBPS, 1, 2'500},        {IBV_RATE_5_GBPS, 2, 5'000},
    {IBV_RATE_10_GBPS, 4, 10'000},        {IBV_RATE_20_GBPS, 8, 20'000},
    {IBV_RATE_30_GBPS, 12, 30'000},       {IBV_RATE_40_GBPS, 16, 40'000},
    {IBV_RATE_60_GBPS, 24, 60'000},       {IBV_RATE_80_GBPS, 32, 80'000},
    {IBV_RATE_120_GBPS, 48, 120'000},     {IBV_RATE_14_GBPS, -1, 14'062},
    {IBV_RATE_56_GBPS, -1, 56'250},       {IBV_RATE_112_GBPS, -1, 112'500},
    {IBV_RATE_168_GBPS, -1, 168'750},     {IBV_RATE_25_GBPS, -1, 25'781},
    {IBV_RATE_100_GBPS, -1, 103'125},     {IBV_RATE_200_GBPS, -1, 206'250},
    {IBV_RATE_300_GBPS, -1, 309'375},     {IBV_RATE_28_GBPS, 11, 28'125},
    {IBV_RATE_50_GBPS, 20, 53'125},       {IBV_RATE_400_GBPS, 160, 425'000},
    {IBV_RATE_600_GBPS, 240, 637'500},    {IBV_RATE_800_GBPS, 320, 850'000},
    {IBV_RATE_1200_GBPS, 480, 1'275'000},
}};

Rate rate_with(auto field, auto value) {
  const auto* found = std::ranges::find(kRates, value, field);
  return found != kRates.end() && static_cast<int>(value) > 0 ? *found : Rate{IBV_RATE_MAX, -1, -1};
}

}  // namespace

extern "C" {

int ibv_rate_to_mult(ibv_rate rate) { return rate_with(&Rate::rate, rate).multiple; }
int ibv_rate_to_mbps(ibv_rate rate) { return rate_with(&Rate::rate, rate).megabits; }
ibv_rate mult_to_ibv_rate(int multiple) { return rate_with(&Rate::multiple, multiple).rate; }
ibv_rate mbps_to_ibv_rate(int megabits) { return rate_with(&Rate::megabits, megabits).rate; }

// Programs and their tests match these texts, so they are the real libraries'.
const char* ibv_wc_status_str(ibv_wc_status status) {
  static constexpr std::array kNames{"success",
                                     "local length error",
                                     "local QP operation error",
                                     "local EE context operation error",
                                     "local protection error",
                                     "Work Request Flushed Error",
                                     "memory management operation error",
                                     "bad response error",
                                     "local access error",
                                     "remote invalid request error",
                                     "remote access error",
                                     "remote operation error",
                                     "transport retry counter exceeded",
                                     "RNR retry counter exceeded",
                                     "local RDD violation error",
                                     "remote invalid RD request",
                                     "aborted error",
                                     "invalid EE context number",
                                     "invalid EE context state",
                                     "fatal error",
                                     "response timeout error",
                                     "general error",
                                     "TM error",
                                     "TM software rendezvous"};
  return name_of(status, kNames);
}

const char* ibv_event_type_str(ibv_event_type event) {
  static constexpr std::array kNames{"CQ error",
                                     "local work queue catastrophic error",
                                     "invalid request local work queue error",
                                     "local access violation work queue error",
                                     "communication established",
                                     "send queue drained",
                                     "path migrated",
                                     "path migration request error",
                                     "local catastrophic error",
                                     "port active",
                                     "port error",
                                     "LID change",
                                     "P_Key change",
                                     "SM change",
                                     "SRQ catastrophic error",
                                     "SRQ limit reached",
                                     "last WQE reached",
                                     "client reregistration",
                                     "GID table change",
                                     "WQ fatal",
                                     "Device link speed change"};
  return name_of(event, kNames);
}

const char* ibv_node_type_str(ibv_node_type type) {
  static constexpr std::array kNames{"unknown",           "InfiniBand channel adapter",
                                     "InfiniBand switch", "InfiniBand router",
                                     "iWARP NIC",         "usNIC",
                                     "usNIC UDP",         "unspecified"};
  return name_of(type, kNames);
}

const char* ibv_port_state_str(ibv_port_state state) {
  static constexpr std::array kNames{"no state change (NOP)", "down", "init", "armed", "active",
                                     "active defer"};
  return name_of(state, kNames);
}

const char* rdma_event_str(rdma_cm_event_type event) {
  static constexpr std::array kNames{"RDMA_CM_EVENT_ADDR_RESOLVED",
                                     "RDMA_CM_EVENT_ADDR_ERROR",
                                     "RDMA_CM_EVENT_ROUTE_RESOLVED",
                                     "RDMA_CM_EVENT_ROUTE_ERROR",
                                     "RDMA_CM_EVENT_CONNECT_REQUEST",
                                     "RDMA_CM_EVENT_CONNECT_RESPONSE",
                                     "RDMA_CM_EVENT_CONNECT_ERROR",
                                     "RDMA_CM_EVENT_UNREACHABLE",
                                     "RDMA_CM_EVENT_REJECTED",
                                     "RDMA_CM_EVENT_ESTABLISHED",
                                     "RDMA_CM_EVENT_DISCONNECTED",
                                     "RDMA_CM_EVENT_DEVICE_REMOVAL",
                                     "RDMA_CM_EVENT_MULTICAST_JOIN",
                                     "RDMA_CM_EVENT_MULTICAST_ERROR",
                                     "RDMA_CM_EVENT_ADDR_CHANGE",
                                     "RDMA_CM_EVENT_TIMEWAIT_EXIT",
                                     "RDMA_CM_EVENT_ADDRINFO_RESOLVED",
                                     "RDMA_CM_EVENT_ADDRINFO_ERROR",
                                     "RDMA_CM_EVENT_USER"};
  return name_of(event, kNames, "UNKNOWN EVENT");
}

}  // extern "C"
