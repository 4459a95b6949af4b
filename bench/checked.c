/* checked send|write|read|atomic BYTES DEPTH: perftest never looks at the data. This posts the same
 * requests between two processes, DEPTH at a time, and exits with 1 unless every byte is right. */

#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/socket.h>
#include <sys/wait.h>
#include <unistd.h>

#include <infiniband/verbs.h>

enum { kMostRounds = 300, kMostBytes = 64 << 20 };

struct card {
  uint32_t number;
  union ibv_gid gid;
  uint64_t address;
  uint32_t key;
};

struct end {
  int line;
  size_t size;
  unsigned depth;
  unsigned char* memory;
  struct ibv_mr* region;
  struct ibv_cq* queue;
  struct ibv_qp* qp;
  struct card peer;
};

static void must(int holds, const char* what) {
  if (holds) return;
  fprintf(stderr, "checked: failed: %s\n", what);
  exit(1);
}

static void swap_with_peer(const struct end* end, void* bytes, size_t size) {
  must(write(end->line, bytes, size) == (ssize_t)size &&
           read(end->line, bytes, size) == (ssize_t)size,
       "the other process is there");
}

static void meet(const struct end* end) { swap_with_peer(end, &(char){0}, 1); }

static void connect_end(struct end* end) {
  const int rights = IBV_ACCESS_LOCAL_WRITE | IBV_ACCESS_REMOTE_WRITE | IBV_ACCESS_REMOTE_READ |
                     IBV_ACCESS_REMOTE_ATOMIC;
  struct ibv_context* context = ibv_open_device(ibv_get_device_list(NULL)[0]);
  struct ibv_pd* domain = ibv_alloc_pd(context);
  end->memory = calloc(end->depth, end->size);
  end->region = ibv_reg_mr(domain, end->memory, end->depth * end->size, rights);
  end->queue = ibv_create_cq(context, (int)end->depth, NULL, NULL, 0);
  struct ibv_qp_init_attr shape = {
      NULL, end->queue, end->queue, NULL, {end->depth, end->depth, 1, 1, 0}, IBV_QPT_RC, 0};
  end->qp = ibv_create_qp(domain, &shape);
  must(end->region != NULL && end->qp != NULL, "making a queue pair");
  end->peer = (struct card){end->qp->qp_num, {{0}}, (uintptr_t)end->memory, end->region->rkey};
  must(ibv_query_gid(context, 1, 1, &end->peer.gid) == 0, "ibv_query_gid");
  swap_with_peer(end, &end->peer, sizeof end->peer);

  struct ibv_qp_attr to = {.qp_state = IBV_QPS_INIT,
                           .path_mtu = IBV_MTU_4096,
                           .dest_qp_num = end->peer.number,
                           .qp_access_flags = rights,
                           .ah_attr = {.grh = {end->peer.gid, .sgid_index = 1, .hop_limit = 1},
                                       .is_global = 1,
                                       .port_num = 1},
                           .max_rd_atomic = 16,
                           .max_dest_rd_atomic = 16,
                           .port_num = 1,
                           .timeout = 18,
                           .retry_cnt = 6};
  const int masks[] = {IBV_QP_PKEY_INDEX | IBV_QP_PORT | IBV_QP_ACCESS_FLAGS,
                       IBV_QP_AV | IBV_QP_PATH_MTU | IBV_QP_DEST_QPN | IBV_QP_RQ_PSN |
                           IBV_QP_MAX_DEST_RD_ATOMIC | IBV_QP_MIN_RNR_TIMER,
                       IBV_QP_SQ_PSN | IBV_QP_TIMEOUT | IBV_QP_RETRY_CNT | IBV_QP_RNR_RETRY |
                           IBV_QP_MAX_QP_RD_ATOMIC};
  for (int step = 0; step < 3; ++step, ++to.qp_state) {
    must(ibv_modify_qp(end->qp, &to, IBV_QP_STATE | masks[step]) == 0, "ibv_modify_qp");
  }
}

static void post_all(const struct end* end, enum ibv_wr_opcode opcode, int is_receive) {
  for (unsigned i = 0; i < end->depth; ++i) {
    const size_t offset = i * end->size;
    struct ibv_sge part = {(uintptr_t)end->memory + offset, (uint32_t)end->size, end->region->lkey};
    struct ibv_recv_wr receive = {.sg_list = &part, .num_sge = 1};
    struct ibv_send_wr request = {.sg_list = &part,
                                  .num_sge = 1,
                                  .opcode = opcode,
                                  .send_flags = i + 1 == end->depth ? IBV_SEND_SIGNALED : 0,
                                  .wr.rdma = {end->peer.address + offset, end->peer.key}};
    if (opcode == IBV_WR_ATOMIC_FETCH_AND_ADD) request.wr.atomic.rkey = end->peer.key;
    if (opcode == IBV_WR_ATOMIC_FETCH_AND_ADD) request.wr.atomic.compare_add = 0;
    must((is_receive ? ibv_post_recv(end->qp, &receive, &(struct ibv_recv_wr*){NULL})
                     : ibv_post_send(end->qp, &request, &(struct ibv_send_wr*){NULL})) == 0,
         "posting");
  }
}

static void await(const struct end* end, unsigned completions) {
  for (struct ibv_wc completion; completions != 0; --completions) {
    while (ibv_poll_cq(end->queue, 1, &completion) == 0) continue;
    must(completion.status == IBV_WC_SUCCESS, "a request succeeds");
  }
}

static unsigned char value_at(size_t at, size_t round) {
  return (unsigned char)((at + round) * 2654435761U >> 16);
}

static void run(const struct end* end, enum ibv_wr_opcode opcode, int is_active) {
  const size_t total = end->depth * end->size;
  const int has_data =
      is_active != (opcode == IBV_WR_RDMA_READ || opcode == IBV_WR_ATOMIC_FETCH_AND_ADD);
  const int receives = opcode == IBV_WR_SEND && !is_active;
  for (size_t round = 0; round < kMostRounds && round * total < kMostBytes; ++round) {
    for (size_t at = 0; has_data && at < total; ++at) end->memory[at] = value_at(at, round);
    if (receives) post_all(end, opcode, 1);
    meet(end);
    if (is_active) post_all(end, opcode, 0);
    await(end, is_active ? 1 : receives ? end->depth : 0);
    meet(end);
    for (size_t at = 0; at < total; ++at)
      must(end->memory[at] == value_at(at, round), "the bytes are right");
  }
  meet(end);
}

int main(int count, char** words) {
  must(count == 4, "usage: checked send|write|read|atomic BYTES DEPTH");
  const enum ibv_wr_opcode opcode = strcmp(words[1], "send") == 0    ? IBV_WR_SEND
                                    : strcmp(words[1], "write") == 0 ? IBV_WR_RDMA_WRITE
                                    : strcmp(words[1], "read") == 0  ? IBV_WR_RDMA_READ
                                                                     : IBV_WR_ATOMIC_FETCH_AND_ADD;
  int line[2];
  must(socketpair(AF_UNIX, SOCK_SEQPACKET, 0, line) == 0, "socketpair");
  const pid_t child = fork();
  close(line[child != 0]);
  struct end end = {.line = line[child == 0],
                    .size = strtoul(words[2], NULL, 10),
                    .depth = (unsigned)strtoul(words[3], NULL, 10)};
  connect_end(&end);
  run(&end, opcode, child != 0);
  int status = 0;
  if (child != 0) waitpid(child, &status, 0);
  return status != 0;
}
