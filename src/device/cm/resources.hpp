#pragma once

#include <memory>

#include <rdma/rdma_cma.h>

#include "device/verbs/queue_pair_handle.hpp"

namespace verbena::device::cm {

// The context and protection domain that all ids share. They last as long as the process.
ibv_context* shared_context();
ibv_pd* shared_domain();

// The verbs objects that the manager makes for one id, and shows in its public fields.
//
// Destroying them can wait for the program, so they are made and destroyed without the manager's
// lock, by the one thread that has the id in hand.
class Resources {
 public:
  explicit Resources(rdma_cm_id& id) : id_(id) {}

  // Leaves `id.qp` for the caller to set.
  std::shared_ptr<QueuePairHandle> make_queue_pair(ibv_qp_init_attr_ex& wish);
  void destroy_queue_pair(const std::shared_ptr<QueuePairHandle>& queue_pair);
  void make_shared_queue(ibv_srq_init_attr_ex& wish);
  void destroy_shared_queue();
  void release_xrc_domain() { shared_xrc_domain_.reset(); }

 private:
  void make_completion_queue(ibv_cq*& queue, ibv_comp_channel*& channel, std::uint32_t size);
  void destroy_unused_completion_queues();
  ibv_xrcd* xrc_domain();

  rdma_cm_id& id_;
  std::shared_ptr<ibv_xrcd> shared_xrc_domain_;
  ibv_xrcd* given_xrc_domain_ = nullptr;
};

}  // namespace verbena::device::cm
