#pragma once

#include <string>
#include <vector>

#include <infiniband/verbs.h>
#include <rdma/rdma_cma.h>

#include "errors/failure.hpp"

namespace verbena::rdma {

// The exported functions that the engine calls, from rdma-core or from Verbena's device. Posting
// and polling are absent: the verbs headers reach those through each object's context.
struct Library {
  bool is_soft = false;

  decltype(&::ibv_get_device_list) get_device_list;
  decltype(&::ibv_free_device_list) free_device_list;
  decltype(&::ibv_get_device_name) get_device_name;
  decltype(&::ibv_query_device) query_device;
  int (*query_port)(ibv_context*, std::uint8_t port, ibv_port_attr*);
  decltype(&::ibv_alloc_pd) alloc_pd;
  decltype(&::ibv_dealloc_pd) dealloc_pd;
  decltype(&::ibv_reg_mr) reg_mr;
  decltype(&::ibv_dereg_mr) dereg_mr;
  decltype(&::ibv_create_comp_channel) create_comp_channel;
  decltype(&::ibv_destroy_comp_channel) destroy_comp_channel;
  decltype(&::ibv_create_cq) create_cq;
  decltype(&::ibv_destroy_cq) destroy_cq;
  decltype(&::ibv_get_cq_event) get_cq_event;
  decltype(&::ibv_ack_cq_events) ack_cq_events;
  decltype(&::ibv_wc_status_str) wc_status_str;

  decltype(&::rdma_create_event_channel) create_event_channel;
  decltype(&::rdma_destroy_event_channel) destroy_event_channel;
  decltype(&::rdma_get_cm_event) get_cm_event;
  decltype(&::rdma_ack_cm_event) ack_cm_event;
  decltype(&::rdma_create_id) create_id;
  decltype(&::rdma_destroy_id) destroy_id;
  decltype(&::rdma_migrate_id) migrate_id;
  decltype(&::rdma_bind_addr) bind_addr;
  decltype(&::rdma_listen) listen;
  decltype(&::rdma_resolve_addr) resolve_addr;
  decltype(&::rdma_resolve_route) resolve_route;
  decltype(&::rdma_create_qp) create_qp;
  decltype(&::rdma_destroy_qp) destroy_qp;
  decltype(&::rdma_connect) connect;
  decltype(&::rdma_accept) accept;
  decltype(&::rdma_reject) reject;
  decltype(&::rdma_disconnect) disconnect;
};

// Each is opened on first use and stays loaded; the pointer is never null.
Expected<const Library*> system_library();
Expected<const Library*> soft_library();
// A second copy of that device, which always takes the RoCE link.
Expected<const Library*> roce_library();

// Whether the program's own verbs calls go to Verbena's device, as under `verbena run`.
bool is_soft_device_preloaded();

// The absolute path of libverbena-device.so: $VERBENA_DEVICE_LIBRARY, or else lib/verbena/ in the
// tree that holds the running program or library.
Expected<std::string> soft_library_path();

// Empty if the library has no device, or the kernel has no RDMA support.
std::vector<std::string> device_names(const Library& library);

}  // namespace verbena::rdma
