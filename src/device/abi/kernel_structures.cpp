// libibverbs' conversions between its structures and the kernel's. The device does not use them.

#include <cstring>

#include <infiniband/sa.h>
#include <rdma/ib_user_sa.h>
#include <rdma/ib_user_verbs.h>

namespace {

template <class To, class From>
void convert(To& to, const From& from) {
  to = static_cast<To>(from);
}

// The two structures name their fields alike.
template <class To, class From>
void copy_path_record(To& to, const From& from) {
  std::memcpy(&to.dgid, &from.dgid, sizeof to.dgid);
  std::memcpy(&to.sgid, &from.sgid, sizeof to.sgid);
  to.dlid = from.dlid;
  to.slid = from.slid;
  to.raw_traffic = from.raw_traffic;
  to.flow_label = from.flow_label;
  to.hop_limit = from.hop_limit;
  to.traffic_class = from.traffic_class;
  to.reversible = from.reversible;
  to.numb_path = from.numb_path;
  to.pkey = from.pkey;
  to.sl = from.sl;
  to.mtu_selector = from.mtu_selector;
  convert(to.mtu, from.mtu);
  to.rate_selector = from.rate_selector;
  to.rate = from.rate;
  to.packet_life_time_selector = from.packet_life_time_selector;
  to.packet_life_time = from.packet_life_time;
  to.preference = from.preference;
}

ibv_ah_attr path_of(const ib_uverbs_ah_attr& from) {
  const ib_uverbs_global_route& route = from.grh;
  ibv_ah_attr path{{{}, route.flow_label, route.sgid_index, route.hop_limit, route.traffic_class},
                   from.dlid,
                   from.sl,
                   from.src_path_bits,
                   from.static_rate,
                   from.is_global,
                   from.port_num};
  std::memcpy(&path.grh.dgid, route.dgid, sizeof route.dgid);
  return path;
}

}  // namespace

extern "C" {

void ibv_copy_path_rec_from_kern(ibv_sa_path_rec* to, ib_user_path_rec* from) {
  copy_path_record(*to, *from);
}

void ibv_copy_path_rec_to_kern(ib_user_path_rec* to, ibv_sa_path_rec* from) {
  copy_path_record(*to, *from);
}

void ibv_copy_ah_attr_from_kern(ibv_ah_attr* to, ib_uverbs_ah_attr* from) { *to = path_of(*from); }

void ibv_copy_qp_attr_from_kern(ibv_qp_attr* to, ib_uverbs_qp_attr* from) {
  convert(to->cur_qp_state, from->cur_qp_state);
  convert(to->path_mtu, from->path_mtu);
  convert(to->path_mig_state, from->path_mig_state);
  to->qkey = from->qkey;
  to->rq_psn = from->rq_psn;
  to->sq_psn = from->sq_psn;
  to->dest_qp_num = from->dest_qp_num;
  to->qp_access_flags = from->qp_access_flags;
  to->cap = {from->max_send_wr, from->max_recv_wr, from->max_send_sge, from->max_recv_sge,
             from->max_inline_data};
  to->ah_attr = path_of(from->ah_attr);
  to->alt_ah_attr = path_of(from->alt_ah_attr);
  to->pkey_index = from->pkey_index;
  to->alt_pkey_index = from->alt_pkey_index;
  // The fields of one byte each lie in the same order.
  constexpr std::size_t kByteFields =
      offsetof(ibv_qp_attr, alt_timeout) + 1 - offsetof(ibv_qp_attr, en_sqd_async_notify);
  std::memcpy(reinterpret_cast<char*>(to) + offsetof(ibv_qp_attr, en_sqd_async_notify),
              reinterpret_cast<char*>(from) + offsetof(ib_uverbs_qp_attr, en_sqd_async_notify),
              kByteFields);
}

}  // extern "C"
