// ibv_start_poll, ibv_wr_start and their kin.

#include "device/abi/boundary.hpp"
#include "device/abi/context_operations.hpp"
#include "device/verbs/queue_pair_handle.hpp"

namespace verbena::device {
namespace {

template <auto Field, class Result>
Result read_field(ibv_cq_ex* queue) {
  return CompletionQueue::of(queue).cursor().wc.*Field;
}

int move_cursor(ibv_cq_ex* queue, bool (CompletionQueue::*move)(), const char* name) {
  const int error =
      data_path_error_of([&] { return (CompletionQueue::of(queue).*move)() ? 0 : ENOENT; }, name);
  if (error == 0) PostingOrder::on_completion();
  return error;
}

RequestBuilder& builder_of(ibv_qp_ex* qp) { return *QueuePairHandle::of(qp).builder(); }

// These calls cannot fail; ibv_wr_complete reports for them.
void build(ibv_qp_ex* qp, auto step) {
  if (const int error = data_path_error_of([&] { step(builder_of(qp)); }, "an ibv_wr_ call"))
    builder_of(qp).fail(error);
}

void add_request(ibv_qp_ex* qp, ibv_wr_opcode opcode, auto fill) {
  build(qp, [&](RequestBuilder& builder) { fill(builder.add(*qp, opcode)); });
}

void add_transfer(ibv_qp_ex* qp, ibv_wr_opcode opcode, std::uint32_t immediate = 0,
                  std::uint32_t rkey = 0, std::uint64_t address = 0) {
  add_request(qp, opcode, [=](ibv_send_wr& request) {
    request.imm_data = immediate;
    request.wr.rdma = {address, rkey};
  });
}

void add_operation_setters(ibv_qp_ex& to) {
  using std::uint32_t;
  using std::uint64_t;
  to.wr_send = [](ibv_qp_ex* qp) { add_transfer(qp, IBV_WR_SEND); };
  to.wr_send_imm = [](ibv_qp_ex* qp, __be32 data) { add_transfer(qp, IBV_WR_SEND_WITH_IMM, data); };
  to.wr_send_inv = [](ibv_qp_ex* qp, uint32_t rkey) {
    add_transfer(qp, IBV_WR_SEND_WITH_INV, rkey);
  };
  to.wr_local_inv = [](ibv_qp_ex* qp, uint32_t rkey) { add_transfer(qp, IBV_WR_LOCAL_INV, rkey); };
  to.wr_rdma_read = [](ibv_qp_ex* qp, uint32_t rkey, uint64_t address) {
    add_transfer(qp, IBV_WR_RDMA_READ, 0, rkey, address);
  };
  to.wr_rdma_write = [](ibv_qp_ex* qp, uint32_t rkey, uint64_t address) {
    add_transfer(qp, IBV_WR_RDMA_WRITE, 0, rkey, address);
  };
  to.wr_rdma_write_imm = [](ibv_qp_ex* qp, uint32_t rkey, uint64_t address, __be32 data) {
    add_transfer(qp, IBV_WR_RDMA_WRITE_WITH_IMM, data, rkey, address);
  };
  to.wr_atomic_cmp_swp = [](ibv_qp_ex* qp, uint32_t rkey, uint64_t address, uint64_t compare,
                            uint64_t swap) {
    add_request(qp, IBV_WR_ATOMIC_CMP_AND_SWP,
                [=](ibv_send_wr& request) { request.wr.atomic = {address, compare, swap, rkey}; });
  };
  to.wr_atomic_fetch_add = [](ibv_qp_ex* qp, uint32_t rkey, uint64_t address, uint64_t add) {
    add_request(qp, IBV_WR_ATOMIC_FETCH_AND_ADD,
                [=](ibv_send_wr& request) { request.wr.atomic = {address, add, 0, rkey}; });
  };
  to.wr_bind_mw = [](ibv_qp_ex* qp, ibv_mw* window, uint32_t rkey, const ibv_mw_bind_info* wish) {
    add_request(qp, IBV_WR_BIND_MW,
                [=](ibv_send_wr& request) { request.bind_mw = {window, rkey, given(wish)}; });
  };
  to.wr_send_tso = [](ibv_qp_ex* qp, void*, std::uint16_t, std::uint16_t) {
    add_transfer(qp, IBV_WR_TSO);
  };
  to.wr_atomic_write = [](ibv_qp_ex* qp, uint32_t, uint64_t, const void*) {
    add_transfer(qp, IBV_WR_ATOMIC_WRITE);
  };
}

void add_data_setters(ibv_qp_ex& to) {
  to.wr_set_ud_addr = [](ibv_qp_ex* qp, ibv_ah* handle, std::uint32_t number, std::uint32_t qkey) {
    builder_of(qp).current().wr.ud = {handle, number, qkey};
  };
  to.wr_set_xrc_srqn = [](ibv_qp_ex* qp, std::uint32_t number) {
    builder_of(qp).current().qp_type.xrc.remote_srqn = number;
  };
  to.wr_set_sge_list = [](ibv_qp_ex* qp, std::size_t count, const ibv_sge* sges) {
    build(qp, [=](RequestBuilder& builder) { builder.set_sges({sges, count}); });
  };
  to.wr_set_sge = [](ibv_qp_ex* qp, std::uint32_t lkey, std::uint64_t address, std::uint32_t size) {
    const ibv_sge sge{address, size, lkey};
    qp->wr_set_sge_list(qp, 1, &sge);
  };
  to.wr_set_inline_data_list = [](ibv_qp_ex* qp, std::size_t count, const ibv_data_buf* parts) {
    build(qp, [=](RequestBuilder& builder) { builder.set_inline_data({parts, count}); });
  };
  to.wr_set_inline_data = [](ibv_qp_ex* qp, void* address, std::size_t size) {
    const ibv_data_buf part{address, size};
    qp->wr_set_inline_data_list(qp, 1, &part);
  };
}

}  // namespace

void add_cursor_operations(ibv_cq_ex& queue) {
  queue.start_poll = [](ibv_cq_ex* self, ibv_poll_cq_attr* wish) {
    if (wish != nullptr && wish->comp_mask != 0) return EINVAL;
    return move_cursor(self, &CompletionQueue::start_cursor, "ibv_start_poll");
  };
  queue.next_poll = [](ibv_cq_ex* self) {
    return move_cursor(self, &CompletionQueue::advance_cursor, "ibv_next_poll");
  };
  queue.end_poll = [](ibv_cq_ex* self) { CompletionQueue::of(self).end_cursor(); };
  queue.read_opcode = read_field<&ibv_wc::opcode>;
  queue.read_vendor_err = read_field<&ibv_wc::vendor_err>;
  queue.read_byte_len = read_field<&ibv_wc::byte_len>;
  queue.read_imm_data = [](ibv_cq_ex* self) {
    return CompletionQueue::of(self).cursor().wc.imm_data;
  };
  queue.read_qp_num = read_field<&ibv_wc::qp_num>;
  queue.read_src_qp = read_field<&ibv_wc::src_qp>;
  queue.read_wc_flags = read_field<&ibv_wc::wc_flags>;
  queue.read_slid = read_field<&ibv_wc::slid>;
  queue.read_sl = read_field<&ibv_wc::sl>;
  queue.read_dlid_path_bits = read_field<&ibv_wc::dlid_path_bits>;
  queue.read_completion_ts = [](ibv_cq_ex* self) {
    return CompletionQueue::of(self).cursor().timestamp;
  };
  queue.read_completion_wallclock_ns = [](ibv_cq_ex* self) {
    return CompletionQueue::of(self).cursor().wall_clock;
  };
}

void add_builder_operations(ibv_qp* made) {
  QueuePairHandle& queue_pair = QueuePairHandle::of(made);
  if (queue_pair.builder() == nullptr) return;
  queue_pair.wr_start = [](ibv_qp_ex* qp) { builder_of(qp).start(); };
  queue_pair.wr_abort = [](ibv_qp_ex* qp) { builder_of(qp).abort(); };
  queue_pair.wr_complete = [](ibv_qp_ex* qp) {
    PostingOrder::on_post();
    return data_path_error_of(
        [qp] { return builder_of(qp).complete(*QueuePairHandle::of(qp).queue_pair()); },
        "ibv_wr_complete");
  };
  add_operation_setters(queue_pair);
  add_data_setters(queue_pair);
}

}  // namespace verbena::device
