#include "device/abi/context_operations.hpp"

#include "device/abi/boundary.hpp"
#include "device/abi/future_calls.hpp"
#include "device/debug/run_record.hpp"
#include "device/verbs/device.hpp"
#include "device/verbs/queue_pair_handle.hpp"
#include "device/verbs/xrc_domain.hpp"

namespace verbena::device {
namespace {

// The program's headers may be older or newer than ours.
template <class T>
void copy_out(const T& value, T* to, std::size_t size) {
  std::memset(&given(to), 0, size);
  std::memcpy(to, &value, std::min(size, sizeof value));
}

template <class Request>
int post_to(ibv_qp* qp, Request* requests, Request** refused, auto post, const char* name) {
  PostingOrder::on_post();
  return data_path_error_of(
      [&] {
        QueuePair* queue_pair = QueuePairHandle::of(qp).queue_pair().get();
        if (queue_pair != nullptr) return (queue_pair->*post)(requests, refused);
        explain("queue pair ", Hex{qp->qp_num}, " was opened, not made here, and takes no request");
        return post_each(requests, refused, [](const Request&) { return EINVAL; });
      },
      name);
}

ibv_context_ops basic_operations() {
  return {
      .alloc_mw =
          [](ibv_pd* domain, ibv_mw_type type) {
            return null_on_error([&] { return MemoryWindow::create(domain, type); },
                                 "ibv_alloc_mw");
          },
      .bind_mw =
          [](ibv_qp* qp, ibv_mw* window, ibv_mw_bind* bind) {
            return error_of(
                [&] {
                  return objects::find<QueuePairHandle>(qp)->bind_window(*window, given(bind));
                },
                "ibv_bind_mw");
          },
      .dealloc_mw =
          [](ibv_mw* window) {
            return error_of([&] { objects::destroy<MemoryWindow>(window); }, "ibv_dealloc_mw");
          },
      .poll_cq =
          [](ibv_cq* queue, int count, ibv_wc* into) {
            int taken = 0;
            const int error = data_path_error_of(
                [&] {
                  require(count >= 0, EINVAL, "the number of completions is negative");
                  taken = CompletionQueue::of(queue).poll({into, static_cast<std::size_t>(count)});
                },
                "ibv_poll_cq");
            if (taken != 0) PostingOrder::on_completion();
            return error != 0 ? -error : taken;
          },
      .req_notify_cq =
          [](ibv_cq* queue, int solicited_only) {
            return data_path_error_of([&] { CompletionQueue::of(queue).arm(solicited_only != 0); },
                                      "ibv_req_notify_cq");
          },
      .post_srq_recv =
          [](ibv_srq* queue, ibv_recv_wr* requests, ibv_recv_wr** refused) {
            PostingOrder::on_post();
            return data_path_error_of(
                [&] { return static_cast<SharedReceiveQueue*>(queue)->post(requests, refused); },
                "ibv_post_srq_recv");
          },
      .post_send =
          [](ibv_qp* qp, ibv_send_wr* requests, ibv_send_wr** refused) {
            return post_to(qp, requests, refused, &QueuePair::post_send, "ibv_post_send");
          },
      .post_recv =
          [](ibv_qp* qp, ibv_recv_wr* requests, ibv_recv_wr** refused) {
            return post_to(qp, requests, refused, &QueuePair::post_receive, "ibv_post_recv");
          },
  };
}

void add_queries(verbs_context& verbs) {
  verbs.query_port = [](ibv_context*, std::uint8_t port, ibv_port_attr* to, std::size_t size) {
    return error_of([&] { copy_out(Device::port_attributes(port), to, size); }, "ibv_query_port");
  };
  verbs.query_device_ex = [](ibv_context*, const ibv_query_device_ex_input*, ibv_device_attr_ex* to,
                             std::size_t size) {
    return error_of([&] { copy_out(Device::attributes(), to, size); }, "ibv_query_device_ex");
  };
  verbs.query_rt_values = [](ibv_context*, ibv_values_ex* values) {
    return error_of(
        [&] {
          require(given(values).comp_mask < IBV_VALUES_MASK_RESERVED, EINVAL, "a value is unknown");
          values->raw_clock = {.tv_nsec = Clock::now().time_since_epoch().count()};
        },
        "ibv_query_rt_values_ex");
  };
  verbs.get_srq_num = [](ibv_srq* queue, std::uint32_t* number) {
    return error_of([&] { given(number) = objects::find<SharedReceiveQueue>(queue)->number(); },
                    "ibv_get_srq_num");
  };
}

void add_makers(verbs_context& verbs) {
  verbs.create_cq_ex = [](ibv_context* context, ibv_cq_init_attr_ex* wish) {
    ibv_cq_ex* queue = null_on_error([&] { return CompletionQueue::create(context, given(wish)); },
                                     "ibv_create_cq_ex");
    if (queue != nullptr) add_cursor_operations(*queue);
    return queue;
  };
  verbs.create_qp_ex = [](ibv_context* context, ibv_qp_init_attr_ex* wish) {
    ibv_qp* qp = null_on_error([&] { return QueuePairHandle::create(context, given(wish)); },
                               "ibv_create_qp_ex");
    if (qp != nullptr) add_builder_operations(qp);
    return qp;
  };
  verbs.open_qp = [](ibv_context* context, ibv_qp_open_attr* wish) {
    return null_on_error([&] { return QueuePairHandle::open(context, given(wish)); },
                         "ibv_open_qp");
  };
  verbs.create_srq_ex = [](ibv_context* context, ibv_srq_init_attr_ex* wish) {
    return null_on_error([&] { return SharedReceiveQueue::create(context, given(wish)); },
                         "ibv_create_srq_ex");
  };
  verbs.open_xrcd = [](ibv_context* context, ibv_xrcd_init_attr* wish) {
    return null_on_error([&] { return XrcDomain::open(context, given(wish)); }, "ibv_open_xrcd");
  };
  verbs.close_xrcd = [](ibv_xrcd* domain) {
    return error_of([&] { objects::destroy<XrcDomain>(domain); }, "ibv_close_xrcd");
  };
}

}  // namespace

ibv_context* open_context() {
  Device::instance();  // So that a mistake in the settings shows now.
  verbs_context verbs{.priv = table_for_future_calls(),
                      .sz = sizeof verbs,
                      .context = {.device = Device::c(),
                                  .ops = basic_operations(),
                                  .num_comp_vectors = limits::kCompletionVectors,
                                  .abi_compat = __VERBS_ABI_IS_EXTENDED}};
  add_queries(verbs);
  add_makers(verbs);
  verbs.advise_mr = [](ibv_pd* domain, ibv_advise_mr_advice advice, std::uint32_t flags,
                       ibv_sge* sges, std::uint32_t count) {
    return error_of([&] { MemoryRegion::advise(domain, advice, flags, {&given(sges), count}); },
                    "ibv_advise_mr");
  };
  const auto context = std::make_shared<Context>(verbs);
  context->watch_port();
  RunRecord::of_this_process();  // This counts the process as one that uses the device.
  return objects::add(context, {});
}

}  // namespace verbena::device
