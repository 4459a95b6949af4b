// librdmacm: an id's queues, and the calls that do several steps at once.

#include <rdma/rdma_cma.h>
#include <rdma/rdma_verbs.h>

#include "device/abi/boundary.hpp"
#include "device/abi/context_operations.hpp"
#include "device/cm/cm_id.hpp"

using namespace verbena::device;
using cm::CmId;

namespace {

// Keeps the cause of the failure in errno.
int abandon(rdma_cm_id* id) {
  const int error = errno;
  rdma_destroy_ep(id);
  errno = error;
  return -1;
}

int make_passive(rdma_cm_id* id, const rdma_addrinfo& address, ibv_pd* domain,
                 const ibv_qp_init_attr* pattern) {
  if (rdma_bind_addr(id, address.ai_src_addr) != 0) return -1;
  return minus_one_on_error(
      [=] {
        if (objects::find_unless_null<ProtectionDomain>(domain)) id->pd = domain;
        if (pattern == nullptr) return;
        CmId::find(id)->queue_pair_pattern.emplace(*pattern).qp_type = id->qp_type;
      },
      "rdma_create_ep");
}

int make_active(rdma_cm_id* id, const rdma_addrinfo& address, ibv_pd* domain,
                ibv_qp_init_attr* wish) {
  if (rdma_resolve_addr(id, address.ai_src_addr, address.ai_dst_addr, 0) != 0) return -1;
  if (rdma_resolve_route(id, 0) != 0) return -1;
  if (wish == nullptr) return 0;
  wish->qp_type = id->qp_type;
  return rdma_create_qp(id, domain, wish);
}

}  // namespace

extern "C" {

int rdma_create_qp_ex(rdma_cm_id* id, ibv_qp_init_attr_ex* wish) {
  return minus_one_on_error([=] {
    CmId::find(id)->make_queue_pair(given(wish));
    add_builder_operations(id->qp);
  });
}

int rdma_create_qp(rdma_cm_id* id, ibv_pd* domain, ibv_qp_init_attr* wish) {
  return minus_one_on_error([=] {
    ibv_qp_init_attr_ex full = extended(given(wish), domain);
    CmId::find(id)->make_queue_pair(full);
    wish->cap = full.cap;
  });
}

void rdma_destroy_qp(rdma_cm_id* id) {
  error_of([=] { objects::find<CmId>(id)->destroy_queue_pair(); });
}

int rdma_create_srq_ex(rdma_cm_id* id, ibv_srq_init_attr_ex* wish) {
  return minus_one_on_error([=] { CmId::find(id)->resources().make_shared_queue(given(wish)); });
}

int rdma_create_srq(rdma_cm_id* id, ibv_pd* domain, ibv_srq_init_attr* wish) {
  return minus_one_on_error([=] {
    ibv_srq_init_attr_ex full{.srq_context = given(wish).srq_context,
                              .attr = wish->attr,
                              .comp_mask = IBV_SRQ_INIT_ATTR_PD,
                              .pd = domain};
    CmId::find(id)->resources().make_shared_queue(full);
    wish->attr = full.attr;
  });
}

void rdma_destroy_srq(rdma_cm_id* id) {
  error_of([=] { objects::find<CmId>(id)->resources().destroy_shared_queue(); });
}

int rdma_create_ep(rdma_cm_id** id, rdma_addrinfo* address, ibv_pd* domain,
                   ibv_qp_init_attr* wish) {
  rdma_cm_id* made = nullptr;
  const int error = error_of([&] {
    given(id);
    const auto type = cm::queue_pair_type(given(address).ai_qp_type);
    require(type || address->ai_qp_type == 0, EINVAL, "the type of queue pair is unknown");
    made = CmId::create(nullptr, nullptr, cm::port_space(address->ai_port_space), type)->c();
  });
  if (error != 0) return -1;
  const bool is_passive = (address->ai_flags & RAI_PASSIVE) != 0;
  if ((is_passive ? make_passive(made, *address, domain, wish)
                  : make_active(made, *address, domain, wish)) != 0) {
    return abandon(made);
  }
  *id = made;
  return 0;
}

void rdma_destroy_ep(rdma_cm_id* id) {
  rdma_destroy_qp(id);
  rdma_destroy_srq(id);
  rdma_destroy_id(id);
}

int rdma_get_request(rdma_cm_id* listener, rdma_cm_id** id) {
  std::optional<ibv_qp_init_attr> pattern;
  const int error = error_of([&] {
    given(id);
    const auto found = CmId::find(listener);
    require(found->is_synchronous() && found->is_listening(), EINVAL,
            "the id is not a synchronous listener");
    pattern = found->queue_pair_pattern;
  });
  rdma_cm_event* request = nullptr;
  if (error != 0 || rdma_get_cm_event(listener->channel, &request) != 0) return -1;
  if (request->event != RDMA_CM_EVENT_CONNECT_REQUEST) {
    rdma_ack_cm_event(request);
    errno = ECONNREFUSED;
    return -1;
  }
  request->id->event = request;
  if (pattern && rdma_create_qp(request->id, listener->pd, &*pattern) != 0) {
    return abandon(request->id);
  }
  *id = request->id;
  return 0;
}

}  // extern "C"
