/* A child posts a burst of SENDs and exits at once. The parent prints how many arrived. */

#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>

#include <rdma/rdma_verbs.h>

enum { kSends = 200 };

static char buffer[8];

static void require(int holds) {
  if (!holds) abort();
}

static struct rdma_cm_id* endpoint(int flags) {
  const struct rdma_addrinfo hints = {.ai_flags = flags, .ai_port_space = RDMA_PS_TCP};
  struct ibv_qp_init_attr shape = {.cap = {512, 512, 1, 1, sizeof buffer}};
  struct rdma_addrinfo* address = NULL;
  struct rdma_cm_id* id = NULL;
  require(!rdma_getaddrinfo("127.0.0.1", "7174", &hints, &address));
  require(!rdma_create_ep(&id, address, NULL, &shape));
  return id;
}

static void send_all(int gate) {
  struct ibv_wc completion;
  require(read(gate, buffer, 1) == 1);
  struct rdma_cm_id* id = endpoint(0);
  require(!rdma_connect(id, NULL));
  for (int i = 0; i < kSends; ++i) {
    const int flags = IBV_SEND_INLINE | (i == 0 ? IBV_SEND_SIGNALED : 0);
    require(!rdma_post_send(id, NULL, buffer, sizeof buffer, NULL, flags));
    while (i == 0 && ibv_poll_cq(id->send_cq, 1, &completion) == 0) continue;
  }
}

int main(void) {
  int gate[2];
  require(!pipe(gate));
  if (fork() == 0) return send_all(gate[0]), 0;

  struct rdma_cm_id* listener = endpoint(RAI_PASSIVE);
  struct rdma_cm_id* id = NULL;
  require(!rdma_listen(listener, 1) && write(gate[1], buffer, 1) == 1);
  require(!rdma_get_request(listener, &id));
  struct ibv_mr* region = rdma_reg_msgs(id, buffer, sizeof buffer);
  for (int i = 0; i < kSends; ++i)
    require(!rdma_post_recv(id, NULL, buffer, sizeof buffer, region));
  require(!rdma_accept(id, NULL));

  struct rdma_cm_event* disconnected = NULL;
  require(!rdma_get_cm_event(id->channel, &disconnected));
  int arrived = 0;
  for (struct ibv_wc completion; ibv_poll_cq(id->recv_cq, 1, &completion) > 0;)
    arrived += completion.status == IBV_WC_SUCCESS;
  return printf("%d\n", arrived) < 0;
}
