#pragma once

// The conformance tests' hold on verbs. Nothing here knows which device it runs on.

#include <sys/mman.h>

#include <chrono>
#include <cstring>
#include <memory>
#include <optional>
#include <random>
#include <stdexcept>
#include <string>
#include <vector>

#include <gtest/gtest.h>
#include <infiniband/verbs.h>

namespace conformance {

using namespace std::chrono_literals;
using Clock = std::chrono::steady_clock;
using Data = std::vector<std::uint8_t>;

inline constexpr int kAllRights = IBV_ACCESS_LOCAL_WRITE | IBV_ACCESS_REMOTE_READ |
                                  IBV_ACCESS_REMOTE_WRITE | IBV_ACCESS_REMOTE_ATOMIC;
inline constexpr std::uint32_t kQueueKey = 0x1234;
inline constexpr auto kDeadline = 20s;
// How long a test looks for something that must not happen.
inline constexpr auto kQuiet = 30ms;

inline void must(int result, const char* what = "a call") {
  if (result != 0) {
    throw std::runtime_error(std::string(what) + " gave " + std::to_string(result) + ", errno " +
                             std::to_string(errno));
  }
}

template <class T, class Destroy>
std::shared_ptr<T> own(T* object, Destroy destroy) {
  must(object == nullptr, "making an object");
  return {object, destroy};
}

// The errno of a call that makes an object and should not.
inline int error_of(const void* object) { return object == nullptr ? errno : 0; }

inline Data pattern(std::size_t size, unsigned seed = 1) {
  Data data(size);
  std::minstd_rand random(seed);
  const std::size_t period = std::min<std::size_t>(size, 4099);
  for (std::size_t i = 0; i < period; ++i) data[i] = static_cast<std::uint8_t>(random() % 255 + 1);
  for (std::size_t i = period; i < size; i += period) {
    std::memcpy(&data[i], data.data(), std::min(period, size - i));
  }
  return data;
}

inline std::shared_ptr<ibv_context> open_device() {
  const auto list = own(ibv_get_device_list(nullptr), ibv_free_device_list);
  must(*list == nullptr, "finding a device");
  return own(ibv_open_device(*list), ibv_close_device);
}

inline std::optional<ibv_wc> poll_for(ibv_cq* queue, Clock::duration time) {
  ibv_wc completion{};
  for (const auto end = Clock::now() + time; Clock::now() < end;) {
    if (ibv_poll_cq(queue, 1, &completion) > 0) return completion;
  }
  return ibv_poll_cq(queue, 1, &completion) > 0 ? std::optional(completion) : std::nullopt;
}

inline ibv_wc next_completion(ibv_cq* queue) {
  const auto completion = poll_for(queue, kDeadline);
  must(!completion, "waiting for a completion");
  return *completion;
}

// Registered memory, zero at first.
struct Buffer {
  Buffer(ibv_pd* domain, std::size_t bytes, int rights = kAllRights)
      : size(bytes),
        memory(static_cast<std::uint8_t*>(mmap(nullptr, bytes, PROT_READ | PROT_WRITE,
                                               MAP_PRIVATE | MAP_ANONYMOUS, -1, 0)),
               [bytes](void* address) { munmap(address, bytes); }),
        region(own(ibv_reg_mr(domain, memory.get(), bytes, rights), ibv_dereg_mr)) {}

  [[nodiscard]] std::uint64_t address(std::size_t offset = 0) const {
    return reinterpret_cast<std::uintptr_t>(memory.get()) + offset;
  }
  [[nodiscard]] ibv_sge part(std::size_t offset, std::size_t length) const {
    return {address(offset), static_cast<std::uint32_t>(length), region->lkey};
  }
  void fill(const Data& data, std::size_t offset = 0) const {
    std::copy(data.begin(), data.end(), memory.get() + offset);
  }
  [[nodiscard]] Data read(std::size_t offset, std::size_t length) const {
    return {memory.get() + offset, memory.get() + offset + length};
  }
  [[nodiscard]] bool holds(const Data& data, std::size_t offset = 0) const {
    return data.empty() || std::memcmp(memory.get() + offset, data.data(), data.size()) == 0;
  }
  [[nodiscard]] bool is_untouched() const { return holds(Data(size)); }

  std::size_t size;
  std::shared_ptr<std::uint8_t> memory;
  std::shared_ptr<ibv_mr> region;
};

// What one end tells the other.
struct Card {
  std::uint32_t number;
  ibv_gid gid;
  std::uint64_t address;
  std::uint32_t key;
};

struct Request {
  ibv_wr_opcode opcode = IBV_WR_SEND;
  std::vector<ibv_sge> parts;
  std::uint64_t address = 0;
  std::uint32_t key = 0;
  unsigned flags = IBV_SEND_SIGNALED;
  std::uint64_t id = 0;
  std::uint32_t immediate = 0;
  std::uint64_t compare_or_add = 0;
  std::uint64_t swap = 0;
  ibv_ah* handle = nullptr;  // With it, `key` is the Q_Key.
  std::uint32_t target = 0;  // A datagram's queue pair, or an XRC receive queue.
};

inline int post(ibv_qp* qp, Request request) {
  ibv_send_wr wr{.wr_id = request.id,
                 .sg_list = request.parts.data(),
                 .num_sge = static_cast<int>(request.parts.size()),
                 .opcode = request.opcode,
                 .send_flags = request.flags,
                 .imm_data = request.immediate};
  if (request.handle != nullptr) {
    wr.wr.ud = {request.handle, request.target, request.key};
  } else if (wr.opcode == IBV_WR_ATOMIC_CMP_AND_SWP || wr.opcode == IBV_WR_ATOMIC_FETCH_AND_ADD) {
    wr.wr.atomic = {request.address, request.compare_or_add, request.swap, request.key};
  } else {
    wr.wr.rdma = {request.address, request.key};
  }
  wr.qp_type.xrc.remote_srqn = request.target;
  ibv_send_wr* refused = nullptr;
  return ibv_post_send(qp, &wr, &refused);
}

template <class Queue>
int post_receive(Queue* queue, std::vector<ibv_sge> parts, std::uint64_t id = 0) {
  ibv_recv_wr wr{id, nullptr, parts.data(), static_cast<int>(parts.size())};
  ibv_recv_wr* refused = nullptr;
  if constexpr (std::is_same_v<Queue, ibv_srq>) {
    return ibv_post_srq_recv(queue, &wr, &refused);
  } else {
    return ibv_post_recv(queue, &wr, &refused);
  }
}

inline ibv_ah_attr path_to(const ibv_gid& gid) {
  return {.grh = {.dgid = gid, .sgid_index = 1, .hop_limit = 64}, .is_global = 1, .port_num = 1};
}

inline ibv_qp_state state_of(ibv_qp* qp) {
  ibv_qp_attr attributes{};
  ibv_qp_init_attr setup{};
  must(ibv_query_qp(qp, &attributes, IBV_QP_STATE, &setup));
  return attributes.qp_state;
}

inline int move_to(ibv_qp* qp, ibv_qp_state state) {
  ibv_qp_attr attributes{.qp_state = state};
  return ibv_modify_qp(qp, &attributes, IBV_QP_STATE);
}

struct Tuning {
  unsigned rights = kAllRights;
  std::uint8_t timeout = 18;  // 7.5 s with the retries.
  std::uint8_t rnr_retry = 7;
  std::uint8_t rnr_timer = 12;
  std::optional<ibv_qp_type> masks_of;  // If not the queue pair's own type.
};

// Takes a queue pair from RESET as far as `goal`.
inline void connect(ibv_qp* qp, const Card& peer, const Tuning& tuning = {},
                    ibv_qp_state goal = IBV_QPS_RTS) {
  const ibv_qp_type type = tuning.masks_of.value_or(qp->qp_type);
  const bool responds = type == IBV_QPT_RC || type == IBV_QPT_XRC_RECV;
  const bool requests = type == IBV_QPT_RC || type == IBV_QPT_XRC_SEND;
  ibv_qp_attr attributes{.path_mtu = IBV_MTU_4096,
                         .qkey = kQueueKey,
                         .dest_qp_num = peer.number,
                         .qp_access_flags = tuning.rights,
                         .ah_attr = path_to(peer.gid),
                         .max_rd_atomic = 16,
                         .max_dest_rd_atomic = 16,
                         .min_rnr_timer = tuning.rnr_timer,
                         .port_num = 1,
                         .timeout = tuning.timeout,
                         .retry_cnt = 6,  // Soft-RoCE takes 7 for endless.
                         .rnr_retry = tuning.rnr_retry};
  const auto step = [&](ibv_qp_state state, int mask) {
    attributes.qp_state = state;
    if (state > qp->state && state <= goal) {
      must(ibv_modify_qp(qp, &attributes, IBV_QP_STATE | mask), "ibv_modify_qp");
    }
  };
  const auto when = [](bool condition, int mask) { return condition ? mask : 0; };
  step(IBV_QPS_INIT,
       IBV_QP_PKEY_INDEX | IBV_QP_PORT | (type == IBV_QPT_UD ? IBV_QP_QKEY : IBV_QP_ACCESS_FLAGS));
  step(IBV_QPS_RTR,
       when(type != IBV_QPT_UD, IBV_QP_AV | IBV_QP_PATH_MTU | IBV_QP_DEST_QPN | IBV_QP_RQ_PSN) |
           when(responds, IBV_QP_MAX_DEST_RD_ATOMIC | IBV_QP_MIN_RNR_TIMER));
  step(IBV_QPS_RTS,
       IBV_QP_SQ_PSN | when(requests || responds, IBV_QP_TIMEOUT) |
           when(requests, IBV_QP_RETRY_CNT | IBV_QP_RNR_RETRY | IBV_QP_MAX_QP_RD_ATOMIC));
}

struct Shape {
  ibv_qp_type type = IBV_QPT_RC;
  std::size_t buffer = 64 << 10;
  std::uint32_t depth = 63;
  int completions = 255;
  bool has_shared_queue = false;
};

// One end: a queue pair and all that it needs. The members die bottom-up.
struct Node {
  explicit Node(const Shape& shape = {})
      : sends(make_queue(shape.completions)),
        receives(make_queue(shape.completions)),
        buffer(domain.get(), shape.buffer) {
    if (shape.has_shared_queue) {
      ibv_srq_init_attr wish{.attr = {.max_wr = shape.depth, .max_sge = 4}};
      shared_queue = own(ibv_create_srq(domain.get(), &wish), ibv_destroy_srq);
    }
    qp = make_queue_pair(shape);
  }

  [[nodiscard]] std::shared_ptr<ibv_cq> make_queue(int size) {
    return own(ibv_create_cq(context.get(), size, this, channel.get(), 0), ibv_destroy_cq);
  }
  [[nodiscard]] ibv_qp_init_attr wish_for(const Shape& shape) const {
    return {nullptr,
            sends.get(),
            receives.get(),
            shared_queue.get(),
            {shape.depth, shape.depth, 4, 4, 64},
            shape.type};
  }
  [[nodiscard]] std::shared_ptr<ibv_qp> make_queue_pair(const Shape& shape = {}) const {
    ibv_qp_init_attr wish = wish_for(shape);
    return own(ibv_create_qp(domain.get(), &wish), ibv_destroy_qp);
  }
  [[nodiscard]] Card card() const {
    Card card{qp->qp_num, {}, buffer.address(), buffer.region->rkey};
    must(ibv_query_gid(context.get(), 1, 1, &card.gid));
    return card;
  }

  // Posts the request and waits for it.
  [[nodiscard]] ibv_wc_status run(const Request& request) const {
    must(post(qp.get(), request), "ibv_post_send");
    return next_completion(sends.get()).status;
  }
  void expect(std::size_t offset, std::size_t length, std::uint64_t id = 0) const {
    must(shared_queue ? post_receive(shared_queue.get(), {buffer.part(offset, length)}, id)
                      : post_receive(qp.get(), {buffer.part(offset, length)}, id));
  }
  [[nodiscard]] ibv_wc received() const { return next_completion(receives.get()); }

  std::shared_ptr<ibv_context> context = open_device();
  std::shared_ptr<ibv_pd> domain = own(ibv_alloc_pd(context.get()), ibv_dealloc_pd);
  std::shared_ptr<ibv_comp_channel> channel =
      own(ibv_create_comp_channel(context.get()), ibv_destroy_comp_channel);
  std::shared_ptr<ibv_cq> sends;
  std::shared_ptr<ibv_cq> receives;
  Buffer buffer;
  std::shared_ptr<ibv_srq> shared_queue;
  std::shared_ptr<ibv_qp> qp;
};

// Two ends, connected by hand. `a` usually asks and `b` answers.
struct Pair {
  explicit Pair(const Shape& shape = {}, const Tuning& tuning = {}) : a(shape), b(shape) {
    connect(a.qp.get(), b.card(), tuning);
    connect(b.qp.get(), a.card(), tuning);
  }

  // From the start of a's buffer to the start of b's.
  [[nodiscard]] Request request(ibv_wr_opcode opcode, std::size_t length) const {
    return {opcode, {a.buffer.part(0, length)}, b.buffer.address(), b.buffer.region->rkey};
  }

  Node a;
  Node b;
};

struct Datagrams : Pair {
  explicit Datagrams(const Shape& shape = {.type = IBV_QPT_UD}) : Pair(shape) {}

  [[nodiscard]] std::shared_ptr<ibv_ah> handle_for(const ibv_gid& gid) const {
    ibv_ah_attr path = path_to(gid);
    return own(ibv_create_ah(a.domain.get(), &path), ibv_destroy_ah);
  }
  [[nodiscard]] Request datagram(std::size_t size, std::uint32_t key = kQueueKey) const {
    return {.parts = {a.buffer.part(0, size)},
            .key = key,
            .handle = to_b.get(),
            .target = b.qp->qp_num};
  }

  std::shared_ptr<ibv_ah> to_b = handle_for(b.card().gid);
};

}  // namespace conformance
