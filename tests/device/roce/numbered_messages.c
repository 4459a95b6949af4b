/* Sends numbered messages of many sizes between two RC queue pairs, and checks that each arrives
 * once, whole and in order. */

#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include <infiniband/verbs.h>

enum { kMessages = 64, kLongest = 6000 };
static unsigned char memory[2][kMessages + 1][kLongest];

static void must(int holds, const char* what) {
  if (holds) return;
  fprintf(stderr, "failed: %s\n", what);
  exit(1);
}

static unsigned size_of(unsigned number) { return 1 + number * 2654435761U % kLongest; }

static void connect_to(struct ibv_qp* own, const struct ibv_qp* peer) {
  struct ibv_qp_attr to = {.qp_state = IBV_QPS_INIT,
                           .path_mtu = IBV_MTU_1024,
                           .rq_psn = 0xffffa0,
                           .sq_psn = 0xffffa0,
                           .dest_qp_num = peer->qp_num,
                           .ah_attr = {.grh = {.sgid_index = 1}, .is_global = 1, .port_num = 1},
                           .port_num = 1,
                           .timeout = 15,
                           .retry_cnt = 7};
  const int masks[] = {IBV_QP_PKEY_INDEX | IBV_QP_PORT | IBV_QP_ACCESS_FLAGS,
                       IBV_QP_AV | IBV_QP_PATH_MTU | IBV_QP_DEST_QPN | IBV_QP_RQ_PSN |
                           IBV_QP_MAX_DEST_RD_ATOMIC | IBV_QP_MIN_RNR_TIMER,
                       IBV_QP_SQ_PSN | IBV_QP_TIMEOUT | IBV_QP_RETRY_CNT | IBV_QP_RNR_RETRY |
                           IBV_QP_MAX_QP_RD_ATOMIC};
  must(ibv_query_gid(own->context, 1, 1, &to.ah_attr.grh.dgid) == 0, "ibv_query_gid");
  for (int step = 0; step < 3; ++step, ++to.qp_state) {
    must(ibv_modify_qp(own, &to, IBV_QP_STATE | masks[step]) == 0, "ibv_modify_qp");
  }
}

int main(void) {
  struct ibv_context* context = ibv_open_device(ibv_get_device_list(NULL)[0]);
  struct ibv_pd* domain = ibv_alloc_pd(context);
  struct ibv_comp_channel* channel = ibv_create_comp_channel(context);
  struct ibv_cq* queue = ibv_create_cq(context, 4 * kMessages, NULL, channel, 0);
  const struct ibv_mr* region = ibv_reg_mr(domain, memory, sizeof memory, IBV_ACCESS_LOCAL_WRITE);
  struct ibv_qp_init_attr shape = {
      NULL, queue, queue, NULL, {kMessages, kMessages + 1, 1, 1, 0}, IBV_QPT_RC, 1};
  struct ibv_qp* ends[] = {ibv_create_qp(domain, &shape), ibv_create_qp(domain, &shape)};
  connect_to(ends[0], ends[1]);
  connect_to(ends[1], ends[0]);

  /* The last receive is for a duplicate, which must not come. */
  for (unsigned i = 0; i <= kMessages; ++i) {
    struct ibv_sge space = {(uintptr_t)memory[1][i], kLongest, region->lkey};
    struct ibv_recv_wr receive = {i, NULL, &space, 1}, *refused = NULL;
    must(ibv_post_recv(ends[1], &receive, &refused) == 0, "ibv_post_recv");
  }
  for (unsigned i = 0; i < kMessages; ++i) {
    for (unsigned at = 0; at < size_of(i); ++at) memory[0][i][at] = (unsigned char)(at / 7 + i + 1);
    struct ibv_sge bytes = {(uintptr_t)memory[0][i], size_of(i), region->lkey};
    struct ibv_send_wr send = {i, NULL, &bytes, 1, IBV_WR_SEND}, *refused = NULL;
    must(ibv_post_send(ends[0], &send, &refused) == 0, "ibv_post_send");
  }

  unsigned sent = 0, received = 0;
  while (sent < kMessages || received < kMessages) {
    struct ibv_wc done;
    void* unused = NULL;
    ibv_req_notify_cq(queue, 0);
    if (ibv_poll_cq(queue, 1, &done) == 0) {
      must(ibv_get_cq_event(channel, &queue, &unused) == 0, "ibv_get_cq_event");
      continue;
    }
    must(done.status == IBV_WC_SUCCESS, ibv_wc_status_str(done.status));
    must(done.wr_id == (done.opcode == IBV_WC_RECV ? received++ : sent++), "the order");
    must(done.opcode != IBV_WC_RECV || done.byte_len == size_of(done.wr_id), "the length");
  }
  must(memcmp(memory[0], memory[1], sizeof memory[0]) == 0, "the bytes");
  return 0;
}
