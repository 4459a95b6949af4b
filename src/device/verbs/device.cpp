#include "device/verbs/device.hpp"

#include <endian.h>

#include <cstdio>

#include "device/os/errors.hpp"
#include "device/verbs/deferral.hpp"
#include "device/verbs/hooks.hpp"
#include "device/verbs/limits.hpp"

namespace verbena::device {
namespace {

// Vendors' libraries look behind a device for a pointer of their own, and must find none.
struct PaddedDevice {
  ibv_device device{.node_type = IBV_NODE_CA,
                    .transport_type = IBV_TRANSPORT_IB,
                    .name = "verbena0",
                    .dev_name = "uverbs_verbena0",
                    .dev_path = "/sys/class/infiniband_verbs/uverbs_verbena0",
                    .ibdev_path = "/sys/class/infiniband/verbena0"};
  std::array<std::byte, 256> zeros{};
};

constexpr std::uint64_t kGuid = 0x0276'6572'6265'6e61;  // Locally administered; "verbena".
constexpr std::uint32_t kNoVendor = 0xffffff;

std::atomic<const Device*> latest_device;

}  // namespace

const Device& Device::instance() {
  const Device& device = per_process<Device>();
  if (latest_device.load(std::memory_order_relaxed) != &device) latest_device = &device;
  return device;
}

void Device::on_exit() {
  const Device* device = latest_device;
  if (device == nullptr || device->origin_.is_inherited()) return;
  per_process<Deferrals>().await_all();
  device->provider().on_exit();
}

ibv_device* Device::c() {
  static PaddedDevice padded;
  return &padded.device;
}

ibv_device_attr_ex Device::attributes() {
  constexpr unsigned kCapabilities = IBV_DEVICE_CURR_QP_STATE_MOD | IBV_DEVICE_SYS_IMAGE_GUID |
                                     IBV_DEVICE_RC_RNR_NAK_GEN | IBV_DEVICE_SRQ_RESIZE |
                                     IBV_DEVICE_MEM_WINDOW | IBV_DEVICE_MEM_WINDOW_TYPE_2B |
                                     IBV_DEVICE_MEM_MGT_EXTENSIONS | IBV_DEVICE_XRC;
  constexpr std::uint32_t kPagedMessages =
      IBV_ODP_SUPPORT_SEND | IBV_ODP_SUPPORT_RECV | IBV_ODP_SUPPORT_SRQ_RECV;
  constexpr std::uint32_t kPagedAll =
      kPagedMessages | IBV_ODP_SUPPORT_WRITE | IBV_ODP_SUPPORT_READ | IBV_ODP_SUPPORT_ATOMIC;
  return {
      .orig_attr = {.fw_ver = VERBENA_VERSION,
                    .node_guid = htobe64(kGuid),
                    .sys_image_guid = htobe64(kGuid),
                    .max_mr_size = limits::kRegionSize,
                    .page_size_cap = 0xfffff000,
                    .vendor_id = kNoVendor,
                    .max_qp = limits::kQueuePairs,
                    .max_qp_wr = limits::kWorkRequests,
                    .device_cap_flags = kCapabilities,
                    .max_sge = kMaxSge,
                    .max_sge_rd = kMaxSge,
                    .max_cq = limits::kCompletionQueues,
                    .max_cqe = limits::kCompletions,
                    .max_mr = limits::kRegions,
                    .max_pd = limits::kDomains,
                    .max_qp_rd_atom = limits::kReadDepth,
                    .max_res_rd_atom = limits::kReadDepth * limits::kQueuePairs,
                    .max_qp_init_rd_atom = limits::kReadDepth,
                    .atomic_cap = IBV_ATOMIC_HCA,
                    .max_mw = limits::kWindows,
                    .max_mcast_grp = limits::kMulticastGroups,
                    .max_mcast_qp_attach = limits::kGroupMembers,
                    .max_total_mcast_qp_attach = limits::kMulticastGroups * limits::kGroupMembers,
                    .max_ah = limits::kAddressHandles,
                    .max_srq = limits::kSharedQueues,
                    .max_srq_wr = limits::kWorkRequests,
                    .max_srq_sge = kMaxSge,
                    .max_pkeys = 1,
                    .local_ca_ack_delay = 15,
                    .phys_port_cnt = 1},
      .odp_caps = {.general_caps = IBV_ODP_SUPPORT | IBV_ODP_SUPPORT_IMPLICIT,
                   .per_transport_caps = {.rc_odp_caps = kPagedAll,
                                          .uc_odp_caps = kPagedMessages | IBV_ODP_SUPPORT_WRITE,
                                          .ud_odp_caps = kPagedMessages}},
      .completion_timestamp_mask = UINT64_MAX,
      .hca_core_clock = 1'000'000,  // In kHz: time stamps are nanoseconds.
      .device_cap_flags_ex = kCapabilities,
      .xrc_odp_caps = kPagedAll,
      .phys_port_cnt_ex = 1,
  };
}

void Device::check_port(std::uint32_t port) {
  require(port == limits::kPort, EINVAL, "the only port is number 1");
}

ibv_port_attr Device::port_attributes(std::uint32_t port) {
  constexpr std::uint8_t kFourLanes = 2;
  constexpr std::uint8_t k25Gigabit = 32;
  constexpr std::uint8_t kDisabled = 3;
  constexpr std::uint8_t kLinkUp = 5;
  constexpr std::uint8_t kNeedsGlobalRoute = 1;
  check_port(port);
  const DeviceFaultHooks* faults = device_fault_hooks();
  const bool is_down = faults != nullptr && faults->is_port_down();
  return {.state = is_down ? IBV_PORT_DOWN : IBV_PORT_ACTIVE,
          .max_mtu = IBV_MTU_4096,
          .active_mtu = instance().provider().port_mtu(),
          .gid_tbl_len = kGidCount,
          .port_cap_flags = IBV_PORT_CM_SUP | IBV_PORT_IP_BASED_GIDS,
          .max_msg_sz = limits::kMessage,
          .pkey_tbl_len = 1,
          .max_vl_num = 1,
          .active_width = kFourLanes,
          .active_speed = k25Gigabit,
          .phys_state = is_down ? kDisabled : kLinkUp,
          .link_layer = IBV_LINK_LAYER_ETHERNET,
          .flags = kNeedsGlobalRoute};
}

// With an address set, it is at both indexes, so that whichever a program picks can be reached.
Gid Device::gid_at(std::uint32_t index) const {
  require(index < kGidCount, EINVAL, "the GID indexes are 0 and 1");
  return to_gid(
      settings_.address.value_or(SocketAddress::loopback(index == 0 ? AF_INET6 : AF_INET)));
}

std::uint8_t Device::gid_index_for(const SocketAddress& address) {
  return unmapped(address).family() == AF_INET;
}

}  // namespace verbena::device
