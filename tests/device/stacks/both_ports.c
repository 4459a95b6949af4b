// Takes one port number with TCP and with RDMA, in the order of the letters given: "t" and "r"
// bind, "T" and "R" listen, and "u" sets SO_REUSEADDR. With an RDMA listener, it then serves
// rdma_client.

#include <arpa/inet.h>
#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>

#include <rdma/rdma_verbs.h>

static void must(int result, const char* what) {
  if (result < 0) perror(what), exit(1);
}

static struct rdma_cm_id* bind_with_rdma(void) {
  struct rdma_addrinfo hints = {.ai_flags = RAI_PASSIVE, .ai_port_space = RDMA_PS_TCP};
  struct rdma_addrinfo* address;
  struct ibv_qp_init_attr pattern = {.cap = {1, 1, 1, 1, 16}, .sq_sig_all = 1};
  struct rdma_cm_id* listener;
  must(rdma_getaddrinfo("0.0.0.0", "7471", &hints, &address), "rdma_getaddrinfo");
  must(rdma_create_ep(&listener, address, NULL, &pattern), "rdma_create_ep");
  return listener;
}

int main(int count, char** words) {
  const struct sockaddr_in address = {AF_INET, htons(7471)};
  const int tcp = socket(AF_INET, SOCK_STREAM, 0);
  struct rdma_cm_id* listener = NULL;
  for (const char* letter = words[count - 1]; *letter != '\0'; ++letter) {
    if (*letter == 'u') setsockopt(tcp, SOL_SOCKET, SO_REUSEADDR, &(int){1}, sizeof(int));
    if (*letter == 't') must(bind(tcp, (const struct sockaddr*)&address, sizeof address), "bind");
    if (*letter == 'T') must(listen(tcp, 1), "listen");
    if (*letter == 'r') listener = bind_with_rdma();
    if (*letter == 'R') must(rdma_listen(listener, 1), "rdma_listen");
  }
  fputs("listening\n", stderr);
  if (listener == NULL) pause();

  static char message[16];
  struct rdma_cm_id* id;
  struct ibv_wc completion;
  must(rdma_get_request(listener, &id), "rdma_get_request");
  struct ibv_mr* region = rdma_reg_msgs(id, message, sizeof message);
  must(rdma_post_recv(id, NULL, message, sizeof message, region), "rdma_post_recv");
  must(rdma_accept(id, NULL), "rdma_accept");
  must(rdma_get_recv_comp(id, &completion), "rdma_get_recv_comp");
  must(rdma_post_send(id, NULL, message, sizeof message, region, 0), "rdma_post_send");
  must(rdma_get_send_comp(id, &completion), "rdma_get_send_comp");
  return 0;
}
