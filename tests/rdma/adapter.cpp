// A librdmacm.so.1 that puts an adapter's habits before Verbena's device, so that the engine's
// branches for the system's devices run where there is none. Registration allocates the pages, and
// counts them as Linux does. Unlike an adapter, it does not go on using a page that was discarded.

#include "rdma/adapter.hpp"

#include <dlfcn.h>
#include <sys/mman.h>
#include <sys/resource.h>
#include <unistd.h>

#include <map>
#include <mutex>
#include <string>

#include <rdma/rdma_cma.h>

#undef ibv_reg_mr
#define REAL(name) reinterpret_cast<decltype(&::name)>(dlsym(device(), #name))

AdapterSettings adapter;

namespace {

void* device() {
  static void* const handle = dlopen(VERBENA_DEVICE, RTLD_NOW | RTLD_LOCAL);
  return handle;
}

struct Books {
  std::mutex mutex;  // Guards the rest.
  std::map<ibv_pd*, std::uint64_t> pinned;
  std::map<rdma_cm_id*, std::string> requests;
} books;

}  // namespace

ibv_mr* ibv_reg_mr(ibv_pd* pd, void* addr, size_t length, int access) {
  const std::scoped_lock lock(books.mutex);
  rlimit limit{};
  getrlimit(RLIMIT_MEMLOCK, &limit);
  if (adapter.enforces_limit && books.pinned[pd] + length > limit.rlim_cur) {
    errno = ENOMEM;
    return nullptr;
  }
  const std::size_t skew = reinterpret_cast<std::uintptr_t>(addr) % getpagesize();
  const bool writes = (access & IBV_ACCESS_LOCAL_WRITE) != 0;
  if (madvise(static_cast<char*>(addr) - skew, length + skew,
              writes ? MADV_POPULATE_WRITE : MADV_POPULATE_READ) != 0) {
    errno = EFAULT;
    return nullptr;
  }
  ibv_mr* registration = REAL(ibv_reg_mr)(pd, addr, length, access);
  if (registration == nullptr) return nullptr;
  adapter.most_pinned = std::max(adapter.most_pinned.load(), books.pinned[pd] += length);
  return registration;
}

int ibv_dereg_mr(ibv_mr* mr) {
  {
    const std::scoped_lock lock(books.mutex);
    books.pinned[mr->pd] -= mr->length;
  }
  return REAL(ibv_dereg_mr)(mr);
}

int rdma_connect(rdma_cm_id* id, rdma_conn_param* conn_param) {
  {
    const std::scoped_lock lock(books.mutex);
    books.requests[id].assign(static_cast<const char*>(conn_param->private_data),
                              conn_param->private_data_len);
  }
  return REAL(rdma_connect)(id, conn_param);
}

int rdma_get_cm_event(rdma_event_channel* channel, rdma_cm_event** event) {
  const int result = REAL(rdma_get_cm_event)(channel, event);
  if (result != 0 || !adapter.echoes_requests || (*event)->event != RDMA_CM_EVENT_REJECTED) {
    return result;
  }
  constexpr int kRejectedByListener = 28;
  if ((*event)->status != kRejectedByListener) {
    const std::scoped_lock lock(books.mutex);
    const std::string& request = books.requests[(*event)->id];
    (*event)->param.conn.private_data = request.data();
    (*event)->param.conn.private_data_len = static_cast<std::uint8_t>(request.size());
  }
  (*event)->status = -ECONNREFUSED;
  return 0;
}
