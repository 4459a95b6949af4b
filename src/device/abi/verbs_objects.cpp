// libibverbs: making, changing and destroying objects.

#include "device/abi/boundary.hpp"
#include "device/verbs/device.hpp"
#include "device/verbs/queue_pair_handle.hpp"

#undef ibv_reg_mr
#undef ibv_reg_mr_iova

using namespace verbena::device;

namespace {

template <class T>
int destroy(const void* object, const char* name = __builtin_FUNCTION()) {
  return error_of([object] { objects::destroy<T>(object); }, name);
}

// The header's ibv_reg_mr and ibv_reg_mr_iova may come by any of the three exports.
ibv_mr* register_memory(ibv_pd* domain, void* address, std::size_t length, std::uint64_t iova,
                        unsigned access) {
  return null_on_error(
      [=] { return MemoryRegion::create(domain, address, length, iova, access); },
      iova == reinterpret_cast<std::uintptr_t>(address) ? "ibv_reg_mr" : "ibv_reg_mr_iova");
}

ibv_context* context_of(ibv_pd* domain) {
  return objects::find<ProtectionDomain>(domain)->c()->context;
}

}  // namespace

extern "C" {

ibv_pd* ibv_alloc_pd(ibv_context* context) {
  return null_on_error([=] { return ProtectionDomain::create(context); });
}

int ibv_dealloc_pd(ibv_pd* domain) { return destroy<ProtectionDomain>(domain); }

ibv_mr* ibv_reg_mr_iova2(ibv_pd* domain, void* address, std::size_t length, std::uint64_t iova,
                         unsigned access) {
  return register_memory(domain, address, length, iova, access);
}

ibv_mr* ibv_reg_mr_iova(ibv_pd* domain, void* address, std::size_t length, std::uint64_t iova,
                        int access) {
  return register_memory(domain, address, length, iova, access);
}

ibv_mr* ibv_reg_mr(ibv_pd* domain, void* address, std::size_t length, int access) {
  return register_memory(domain, address, length, reinterpret_cast<std::uintptr_t>(address),
                         access);
}

// libibverbs checks only the form of the call, and reports what the kernel refuses as a failed
// command. Here every failure leaves the region as it was.
int ibv_rereg_mr(ibv_mr* region, int changes, ibv_pd* domain, void* address, std::size_t length,
                 int access) {
  int failure = IBV_REREG_MR_ERR_INPUT;
  const int error = error_of([&] {
    require((changes & ~IBV_REREG_MR_FLAGS_SUPPORTED) == 0, EINVAL, "a flag is unknown");
    require((changes & IBV_REREG_MR_CHANGE_TRANSLATION) == 0 || (address != nullptr && length != 0),
            EINVAL, "the new range is empty");
    require(access == 0 || (changes & IBV_REREG_MR_CHANGE_ACCESS) != 0, EINVAL,
            "rights are given, but not the flag to change them");
    const auto found = objects::find<MemoryRegion>(region);
    failure = IBV_REREG_MR_ERR_CMD;
    require(changes != 0, EINVAL, "no flag is set");
    found->reregister(changes, domain, address, length, access);
  });
  return error == 0 ? 0 : failure;
}

int ibv_dereg_mr(ibv_mr* region) { return destroy<MemoryRegion>(region); }

ibv_comp_channel* ibv_create_comp_channel(ibv_context* context) {
  return null_on_error([=] { return CompletionChannel::create(context); });
}

int ibv_destroy_comp_channel(ibv_comp_channel* channel) {
  return destroy<CompletionChannel>(channel);
}

ibv_cq* ibv_create_cq(ibv_context* context, int entries, void* program_context,
                      ibv_comp_channel* channel, int vector) {
  const ibv_cq_init_attr_ex wish{static_cast<std::uint32_t>(entries), program_context, channel,
                                 static_cast<std::uint32_t>(vector)};
  return ibv_cq_ex_to_cq(null_on_error([&] { return CompletionQueue::create(context, wish); }));
}

int ibv_resize_cq(ibv_cq* queue, int entries) {
  return error_of([=] { objects::find<CompletionQueue>(queue)->resize(entries); });
}

int ibv_destroy_cq(ibv_cq* queue) { return destroy<CompletionQueue>(queue); }

int ibv_get_cq_event(ibv_comp_channel* channel, ibv_cq** queue, void** program_context) {
  return wait_for_event(
      [=] {
        given(queue), given(program_context);
        return objects::find<CompletionChannel>(channel)->c()->fd;
      },
      [=] {
        CompletionQueue* taken = objects::find<CompletionChannel>(channel)->take_event();
        if (taken == nullptr) return false;
        *queue = ibv_cq_ex_to_cq(taken);
        *program_context = taken->cq_context;
        return true;
      });
}

void ibv_ack_cq_events(ibv_cq* queue, unsigned count) {
  error_of([=] { CompletionQueue::of(&given(queue)).held_events().acknowledge(count); });
}

ibv_srq* ibv_create_srq(ibv_pd* domain, ibv_srq_init_attr* wish) {
  return null_on_error([=] {
    ibv_srq_init_attr_ex full{.srq_context = given(wish).srq_context,
                              .attr = wish->attr,
                              .comp_mask = IBV_SRQ_INIT_ATTR_PD,
                              .pd = domain};
    ibv_srq* queue = SharedReceiveQueue::create(context_of(domain), full);
    wish->attr = full.attr;
    return queue;
  });
}

int ibv_modify_srq(ibv_srq* queue, ibv_srq_attr* wish, int mask) {
  return error_of([=] { objects::find<SharedReceiveQueue>(queue)->modify(given(wish), mask); });
}

int ibv_query_srq(ibv_srq* queue, ibv_srq_attr* attributes) {
  return error_of([=] { given(attributes) = objects::find<SharedReceiveQueue>(queue)->query(); });
}

int ibv_destroy_srq(ibv_srq* queue) { return destroy<SharedReceiveQueue>(queue); }

ibv_qp* ibv_create_qp(ibv_pd* domain, ibv_qp_init_attr* wish) {
  return null_on_error([=] {
    ibv_qp_init_attr_ex full = extended(given(wish), domain);
    ibv_qp* qp = QueuePairHandle::create(context_of(domain), full);
    wish->cap = full.cap;
    return qp;
  });
}

ibv_qp_ex* ibv_qp_to_qp_ex(ibv_qp* qp) {
  return null_on_error([=]() -> ibv_qp_ex* {
    const auto handle = objects::find<QueuePairHandle>(qp);
    require(handle->builder() != nullptr, EOPNOTSUPP, "it was made without send_ops_flags");
    return handle.get();
  });
}

int ibv_modify_qp(ibv_qp* qp, ibv_qp_attr* wish, int mask) {
  return error_of([=] { objects::find<QueuePairHandle>(qp)->modify(given(wish), mask); });
}

int ibv_query_qp(ibv_qp* qp, ibv_qp_attr* attributes, int /*mask*/, ibv_qp_init_attr* setup) {
  return error_of(
      [=] { objects::find<QueuePairHandle>(qp)->query(given(attributes), given(setup)); });
}

// Only a message's last byte is sure to land in order.
int ibv_query_qp_data_in_order(ibv_qp* /*qp*/, ibv_wr_opcode /*opcode*/, std::uint32_t /*flags*/) {
  return 0;
}

int ibv_destroy_qp(ibv_qp* qp) { return destroy<QueuePairHandle>(qp); }

int ibv_attach_mcast(ibv_qp* qp, const ibv_gid* group, std::uint16_t /*lid*/) {
  return error_of([=] { objects::find<QueuePairHandle>(qp)->join_group(to_gid(given(group))); });
}

int ibv_detach_mcast(ibv_qp* qp, const ibv_gid* group, std::uint16_t /*lid*/) {
  return error_of([=] {
    require(objects::find<QueuePairHandle>(qp)->leave_group(to_gid(given(group))), EINVAL,
            "the queue pair is not in the group");
  });
}

ibv_ah* ibv_create_ah(ibv_pd* domain, ibv_ah_attr* attributes) {
  return null_on_error([=] { return AddressHandle::create(domain, given(attributes)); });
}

int ibv_init_ah_from_wc(ibv_context* /*context*/, std::uint8_t port, ibv_wc* completion,
                        ibv_grh* header, ibv_ah_attr* attributes) {
  return minus_one_on_error(
      [=] { given(attributes) = path_back(given(completion), header, port); });
}

ibv_ah* ibv_create_ah_from_wc(ibv_pd* domain, ibv_wc* completion, ibv_grh* header,
                              std::uint8_t port) {
  return null_on_error(
      [=] { return AddressHandle::create(domain, path_back(given(completion), header, port)); });
}

int ibv_destroy_ah(ibv_ah* handle) { return destroy<AddressHandle>(handle); }

}  // extern "C"
