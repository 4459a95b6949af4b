// An XRC client and server on rdma_create_ep, in plain librdmacm.
//
//   verbena run -- xrc server 127.0.0.1 7472 &
//   verbena run -- xrc client 127.0.0.1 7472
//
// An XRC connection goes one way. The receiving side has no queues of its own: each message names
// the shared receive queue that it is for, whose number the server tells when it accepts.

#define _GNU_SOURCE  // NOLINT(bugprone-reserved-identifier): the C library's own switch.

#include <arpa/inet.h>
#include <err.h>
#include <netdb.h>
#include <stdbool.h>
#include <stdio.h>
#include <string.h>

#include <rdma/rdma_verbs.h>

static void require(bool has_succeeded, const char* action) {
  if (!has_succeeded) err(1, "cannot %s", action);
}

static void require_success(int count, const struct ibv_wc* completion) {
  require(count > 0, "get a completion");
  if (completion->status != IBV_WC_SUCCESS) errx(1, "%s", ibv_wc_status_str(completion->status));
}

static struct rdma_cm_id* create_endpoint(const char* host, const char* port, bool is_server) {
  const struct rdma_addrinfo hints = {.ai_flags = is_server ? RAI_PASSIVE : 0,
                                      .ai_qp_type = is_server ? IBV_QPT_XRC_RECV : IBV_QPT_XRC_SEND,
                                      .ai_port_space = RDMA_PS_IB};
  struct rdma_addrinfo* address = NULL;
  if (rdma_getaddrinfo(host, port, &hints, &address) != 0) errx(1, "cannot resolve %s", host);
  struct ibv_qp_init_attr shape = {.sq_sig_all = 1};
  if (!is_server) shape.cap = (struct ibv_qp_cap){.max_send_wr = 1, .max_send_sge = 1};
  struct rdma_cm_id* id = NULL;
  require(rdma_create_ep(&id, address, NULL, &shape) == 0, "create an endpoint");
  rdma_freeaddrinfo(address);
  return id;
}

static void be_server(struct rdma_cm_id* listener) {
  struct rdma_cm_id* id = NULL;
  require(rdma_listen(listener, 1) == 0 && rdma_get_request(listener, &id) == 0, "get a request");

  struct ibv_srq_init_attr shape = {.attr = {.max_wr = 1, .max_sge = 1}};
  uint32_t queue_number = 0;
  require(rdma_create_srq(id, NULL, &shape) == 0 && ibv_get_srq_num(id->srq, &queue_number) == 0,
          "create a shared receive queue");
  char message[64] = "";
  struct ibv_mr* region = rdma_reg_msgs(id, message, sizeof message);
  require(region && rdma_post_recv(id, NULL, message, sizeof message - 1, region) == 0,
          "post a receive");

  const uint32_t told = htonl(queue_number);
  struct rdma_conn_param terms = {.private_data = &told, .private_data_len = sizeof told};
  require(rdma_accept(id, &terms) == 0, "accept");
  struct ibv_wc completion;
  require_success(rdma_get_recv_comp(id, &completion), &completion);
  printf("received: %s\n", message);

  rdma_disconnect(id);
  rdma_dereg_mr(region);
  rdma_destroy_ep(id);
}

static void be_client(struct rdma_cm_id* id) {
  require(rdma_connect(id, NULL) == 0, "connect");
  uint32_t told = 0;
  if (id->event->param.conn.private_data_len < sizeof told) errx(1, "the server named no queue");
  memcpy(&told, id->event->param.conn.private_data, sizeof told);

  char message[] = "hello over XRC";
  struct ibv_mr* region = rdma_reg_msgs(id, message, sizeof message);
  require(region, "register the message");
  struct ibv_sge bytes = {(uintptr_t)message, sizeof message, region->lkey};
  struct ibv_send_wr request = {.sg_list = &bytes,
                                .num_sge = 1,
                                .opcode = IBV_WR_SEND,
                                .qp_type.xrc.remote_srqn = ntohl(told)};
  struct ibv_send_wr* refused = NULL;
  errno = ibv_post_send(id->qp, &request, &refused);
  require(errno == 0, "send");
  struct ibv_wc completion;
  require_success(rdma_get_send_comp(id, &completion), &completion);
  printf("sent: %s\n", message);

  rdma_disconnect(id);
  rdma_dereg_mr(region);
}

int main(int count, char** words) {
  if (count != 4) errx(2, "usage: xrc server|client HOST PORT");
  const bool is_server = strcmp(words[1], "server") == 0;
  struct rdma_cm_id* id = create_endpoint(words[2], words[3], is_server);
  (is_server ? be_server : be_client)(id);
  rdma_destroy_ep(id);
  return 0;
}
