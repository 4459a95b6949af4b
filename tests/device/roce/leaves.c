/* Connects to rping's port on loopback, and exits without disconnecting. */

#include <rdma/rdma_cma.h>

int main(void) {
  const struct rdma_addrinfo hints = {.ai_port_space = RDMA_PS_TCP};
  struct ibv_qp_init_attr shape = {.cap = {1, 1, 1, 1, 0}};
  struct rdma_addrinfo* address = NULL;
  struct rdma_cm_id* id = NULL;
  return rdma_getaddrinfo("127.0.0.1", "7174", &hints, &address) ||
         rdma_create_ep(&id, address, NULL, &shape) || rdma_connect(id, NULL);
}
