// A correct program with habits that could mislead valgrind or ThreadSanitizer. Its two ends are
// threads or processes, as its argument says. With "race" or "uninitialised", it has that bug.

#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/wait.h>
#include <unistd.h>

#include <rdma/rdma_verbs.h>

enum { kSize = 1 << 20, kRounds = 8 };

struct Offer {
  uint64_t address;
  uint32_t key;  // Padding follows, which is sent without being set.
};

static int listening[2];
static int round_written;  // Between threads, only the messages order its uses.
static int unguarded;
static const char* mode;

static void must(int result, const char* what) {
  if (result < 0) perror(what), exit(2);
}

static struct rdma_cm_id* make_id(int flags) {
  struct rdma_addrinfo hints = {.ai_flags = flags, .ai_port_space = RDMA_PS_TCP};
  struct rdma_addrinfo* address;
  struct ibv_qp_init_attr pattern = {.cap = {4, 4, 1, 1, 0}, .sq_sig_all = 1};
  struct rdma_cm_id* id;
  must(rdma_getaddrinfo("127.0.0.1", "7471", &hints, &address), "rdma_getaddrinfo");
  must(rdma_create_ep(&id, address, NULL, &pattern), "rdma_create_ep");
  rdma_freeaddrinfo(address);
  return id;
}

static void await(int (*get)(struct rdma_cm_id*, struct ibv_wc*), struct rdma_cm_id* id) {
  struct ibv_wc completion;
  must(get(id, &completion) == 1 && completion.status == IBV_WC_SUCCESS ? 0 : -1, "a completion");
}

static void* serve(void* unused) {
  struct rdma_cm_id* listener = make_id(RAI_PASSIVE);
  struct rdma_cm_id* id;
  must(rdma_listen(listener, 1), "rdma_listen");
  must(write(listening[1], "", 1), "write");
  must(rdma_get_request(listener, &id), "rdma_get_request");
  char* data = malloc(kSize);
  struct Offer* offer = malloc(sizeof *offer);
  struct ibv_mr* data_region = rdma_reg_write(id, data, kSize);
  struct ibv_mr* offer_region = rdma_reg_msgs(id, offer, sizeof *offer);
  offer->address = (uintptr_t)data;
  offer->key = data_region->rkey;
  if (strcmp(mode, "uninitialised") == 0 && data[5] == 1) puts("one");
  must(rdma_accept(id, NULL), "rdma_accept");

  for (int round = 1; round <= kRounds; ++round) {
    must(rdma_post_recvv(id, NULL, NULL, 0), "rdma_post_recvv");
    must(rdma_post_send(id, NULL, offer, sizeof *offer, offer_region, 0), "rdma_post_send");
    await(rdma_get_send_comp, id);
    await(rdma_get_recv_comp, id);
    for (int i = 0; i < kSize; i += 4099) must(data[i] == round ? 0 : -1, "the data");
    if (strcmp(mode, "threads") == 0) must(round_written == round ? 0 : -1, "the round");
  }
  rdma_dereg_mr(data_region), rdma_dereg_mr(offer_region);
  rdma_destroy_ep(id), rdma_destroy_ep(listener);
  free(data), free(offer);
  if (strcmp(mode, "race") == 0) ++unguarded;
  return unused;
}

static void write_to_server(void) {
  char ready;
  must(read(listening[0], &ready, 1), "read");
  struct rdma_cm_id* id = make_id(0);
  char* data = malloc(kSize);
  struct Offer* offer = malloc(sizeof *offer);
  struct ibv_mr* data_region = rdma_reg_msgs(id, data, kSize);
  struct ibv_mr* offer_region = rdma_reg_msgs(id, offer, sizeof *offer);
  must(rdma_post_recv(id, NULL, offer, sizeof *offer, offer_region), "rdma_post_recv");
  must(rdma_connect(id, NULL), "rdma_connect");

  for (int round = 1; round <= kRounds; ++round) {
    await(rdma_get_recv_comp, id);
    memset(data, round, kSize);
    must(rdma_post_write(id, NULL, data, kSize, data_region, 0, offer->address, offer->key),
         "rdma_post_write");
    await(rdma_get_send_comp, id);
    round_written = round;
    must(rdma_post_recv(id, NULL, offer, sizeof *offer, offer_region), "rdma_post_recv");
    must(rdma_post_sendv(id, NULL, NULL, 0, 0), "rdma_post_sendv");
    await(rdma_get_send_comp, id);
  }
  rdma_dereg_mr(data_region), rdma_dereg_mr(offer_region);
  rdma_destroy_ep(id);
  free(data), free(offer);
  if (strcmp(mode, "race") == 0) ++unguarded;
}

int main(int count, char** words) {
  mode = words[count - 1];
  must(pipe(listening), "pipe");
  if (strcmp(mode, "threads") == 0 || strcmp(mode, "race") == 0) {
    pthread_t server;
    pthread_create(&server, NULL, serve, NULL);
    write_to_server();
    return pthread_join(server, NULL) + (unguarded > 2);
  }
  if (fork() == 0) return serve(NULL) != NULL;
  write_to_server();
  int status = 0;
  must(wait(&status), "wait");
  return WIFEXITED(status) ? WEXITSTATUS(status) : 2;
}
