// A client and an echo server in plain librdmacm, with a bug that adapters show only now and then.
// docs/faults.md finds it.

#include <cstdio>
#include <cstdlib>
#include <string>
#include <thread>

#include <rdma/rdma_cma.h>
#include <rdma/rdma_verbs.h>

namespace {

constexpr int kQuestions = 3;

void must(bool succeeded, const char* what) {
  if (succeeded) return;
  std::fprintf(stderr, "failed: %s\n", what);
  std::_Exit(1);
}

ibv_wc next_completion(ibv_cq* queue) {
  ibv_wc completion{};
  while (ibv_poll_cq(queue, 1, &completion) == 0) std::this_thread::yield();
  must(completion.status == IBV_WC_SUCCESS, ibv_wc_status_str(completion.status));
  return completion;
}

// One end: a queue pair whose sends and receives share a completion queue, and two numbers.
struct End {
  explicit End(rdma_cm_id* its_id) : id(its_id) {
    queue = ibv_create_cq(id->verbs, 16, nullptr, nullptr, 0);
    ibv_qp_init_attr shape{.send_cq = queue,
                           .recv_cq = queue,
                           .cap = {4, 4, 1, 1, sizeof(int)},
                           .qp_type = IBV_QPT_RC,
                           .sq_sig_all = 1};
    must(queue != nullptr && rdma_create_qp(id, nullptr, &shape) == 0, "making a queue pair");
    region = rdma_reg_msgs(id, &received, sizeof received);
    must(region != nullptr, "registering");
  }

  ~End() {
    rdma_disconnect(id);
    rdma_dereg_mr(region);
    rdma_destroy_ep(id);
    ibv_destroy_cq(queue);
  }

  void expect() {
    must(rdma_post_recv(id, nullptr, &received, sizeof received, region) == 0, "posting");
  }
  void send(int number) const {
    must(rdma_post_send(id, nullptr, &number, sizeof number, nullptr, IBV_SEND_INLINE) == 0,
         "posting");
  }

  rdma_cm_id* id;
  ibv_cq* queue;
  ibv_mr* region;
  int received = 0;
};

void serve(rdma_cm_id* listener) {
  rdma_cm_id* id = nullptr;
  must(rdma_get_request(listener, &id) == 0, "waiting for a client");
  End server(id);
  server.expect();
  must(rdma_accept(id, nullptr) == 0, "accepting");
  for (int answered = 0; answered < kQuestions;) {
    if (next_completion(server.queue).opcode != IBV_WC_RECV) {
      ++answered;
      continue;
    }
    const int question = server.received;
    server.expect();
    server.send(question * question);
  }
}

void ask(rdma_cm_id* id) {
  End client(id);
  must(rdma_connect(id, nullptr) == 0, "connecting");
  for (int question = 1; question <= kQuestions; ++question) {
    client.expect();
    client.send(question);
    // The bug: nothing orders a send's completion before that of the reply to it.
    must(next_completion(client.queue).opcode == IBV_WC_SEND, "the send should complete first");
    must(next_completion(client.queue).opcode == IBV_WC_RECV, "the reply should come second");
    std::printf("%d squared is %d\n", question, client.received);
  }
}

rdma_cm_id* endpoint(const char* port, int flags) {
  rdma_addrinfo hints{.ai_flags = flags, .ai_port_space = RDMA_PS_TCP};
  rdma_addrinfo* address = nullptr;
  rdma_cm_id* id = nullptr;
  must(rdma_getaddrinfo("127.0.0.1", port, &hints, &address) == 0 &&
           rdma_create_ep(&id, address, nullptr, nullptr) == 0,
       "making an endpoint");
  rdma_freeaddrinfo(address);
  return id;
}

}  // namespace

int main() {
  rdma_cm_id* listener = endpoint("0", RAI_PASSIVE);
  must(rdma_listen(listener, 1) == 0, "listening");
  std::thread server(serve, listener);
  ask(endpoint(std::to_string(ntohs(rdma_get_src_port(listener))).c_str(), 0));
  server.join();
  rdma_destroy_ep(listener);
}
