// What the device lacks. These must exist all the same: the real libraries are loaded too, and
// would take our objects for their own.

#include <cerrno>
#include <cstdint>

#include <rdma/rdma_cma.h>

namespace {

int unsupported() { return errno = EOPNOTSUPP; }

int minus_one() {
  unsupported();
  return -1;
}

std::nullptr_t no_object() {
  unsupported();
  return nullptr;
}

}  // namespace

extern "C" {

ibv_context* ibv_import_device(int) { return no_object(); }
ibv_pd* ibv_import_pd(ibv_context*, std::uint32_t) { return no_object(); }
ibv_mr* ibv_import_mr(ibv_pd*, std::uint32_t) { return no_object(); }
ibv_dm* ibv_import_dm(ibv_context*, std::uint32_t) { return no_object(); }
void ibv_unimport_pd(ibv_pd*) {}
void ibv_unimport_mr(ibv_mr*) {}
void ibv_unimport_dm(ibv_dm*) {}

ibv_mr* ibv_reg_dmabuf_mr(ibv_pd*, std::uint64_t, std::size_t, std::uint64_t, int, int) {
  return no_object();
}

int ibv_resolve_eth_l2_from_gid(ibv_context*, ibv_ah_attr*, std::uint8_t[ETHERNET_LL_SIZE],
                                std::uint16_t*) {
  return -unsupported();
}

// Enhanced connection establishment has no options to offer.
int ibv_set_ece(ibv_qp*, ibv_ece*) { return unsupported(); }
int ibv_query_ece(ibv_qp*, ibv_ece*) { return unsupported(); }

int rdma_set_local_ece(rdma_cm_id*, ibv_ece*) { return minus_one(); }

int rdma_get_remote_ece(rdma_cm_id* id, ibv_ece* options) {
  if (id == nullptr || options == nullptr) {
    errno = EINVAL;
    return -1;
  }
  *options = {};
  return 0;
}

}  // extern "C"

// These came after rdma-core 44, so labels name them, as in recent_calls.cpp. None of them needs to
// look at its arguments.
#define LACKS(result, name, failure) \
  result lacks_##name() asm(#name);  \
  result lacks_##name() { return failure; }

LACKS(void*, ibv_alloc_dmah, no_object())
LACKS(int, ibv_dealloc_dmah, unsupported())
LACKS(int, ibv_dm_export_dmabuf_fd, minus_one())
LACKS(int, ibv_export_buf_dmabuf_fd, minus_one())
LACKS(int, _ibv_query_comp_cntr_caps, unsupported())
LACKS(void*, ibv_create_comp_cntr, no_object())
LACKS(int, ibv_destroy_comp_cntr, unsupported())
LACKS(int, ibv_set_comp_cntr, unsupported())
LACKS(int, ibv_set_err_comp_cntr, unsupported())
LACKS(int, ibv_inc_comp_cntr, unsupported())
LACKS(int, ibv_inc_err_comp_cntr, unsupported())
LACKS(int, ibv_read_comp_cntr, unsupported())
LACKS(int, ibv_read_err_comp_cntr, unsupported())
LACKS(int, ibv_qp_attach_comp_cntr, unsupported())
