// A random walk over verbs calls: the objects are valid, the arguments and the order are not.

#include <fcntl.h>

#include "fuzz/guarded_memory.hpp"

namespace verbena::fuzz::verbs_walk {
namespace {

using namespace conformance;

constexpr std::uint32_t kArea = GuardedMemory::kAreaSize;

template <class T, int (*Destroy)(T*)>
struct Pool {
  void add(T* object) {
    if (object != nullptr) live.push_back(object);
  }
  // The first stays to the end, so that there is always one.
  T* pick(Choices& choices) const { return live[choices.below(live.size())]; }
  void destroy_one(Choices& choices) {
    T* object = pick(choices);
    if (object != live.front() && Destroy(object) == 0) std::erase(live, object);
  }
  ~Pool() {
    for (T* object : live) require(Destroy(object) == 0, "what nothing uses can be destroyed");
  }

  std::vector<T*> live;
};

int dealloc_window(ibv_mw* window) { return ibv_dealloc_mw(window); }

class Walk {
 public:
  explicit Walk(View input) : choices_(input) {
    must(ibv_query_gid(context_.get(), 1, 1, &gid_));
    fcntl(context_->async_fd, F_SETFL, O_NONBLOCK);
    fcntl(channel_->fd, F_SETFL, O_NONBLOCK);
    // With no choices, each call is a sound one.
    const Choices given = std::exchange(choices_, Choices({}));
    for (const auto make : {&Walk::make_domain, &Walk::make_queue, &Walk::make_region,
                            &Walk::make_window, &Walk::make_shared_queue, &Walk::make_handle,
                            &Walk::make_queue_pair, &Walk::make_queue_pair}) {
      (this->*make)();
    }
    choices_ = given;
  }

  // True if a work request has succeeded.
  bool run() {
    static constexpr std::array kSteps{
        &Walk::connect_two, &Walk::post_send,   &Walk::post_receives,     &Walk::poll,
        &Walk::modify,      &Walk::tune_queues, &Walk::take_events,       &Walk::bind_window,
        &Walk::destroy,     &Walk::reregister,  &Walk::make_domain,       &Walk::make_queue,
        &Walk::make_region, &Walk::make_window, &Walk::make_shared_queue, &Walk::make_queue_pair,
        &Walk::make_handle};
    while (choices_.any_left()) (this->*kSteps[choices_.below(kSteps.size())])();
    return has_succeeded_;
  }

 private:
  int near_int(int honest) { return static_cast<int>(choices_.near<std::uint32_t>(honest)); }
  // A size that is small, or beyond every limit: the largest allowed would only cost memory.
  std::uint32_t depth(std::uint32_t honest) {
    const std::uint32_t wish = choices_.near(honest);
    return wish < 2048 ? wish : wish | 1U << 23;
  }
  std::span<std::byte> some_memory() {
    const std::span area(memory_.area(choices_.below(GuardedMemory::kAreas)), kArea);
    return area.last(std::min(choices_.near(kArea), kArea));
  }
  ibv_sge some_part() {
    const ibv_mr* region = regions_.pick(choices_);
    const std::uint32_t length = choices_.near(choices_.one_of({8U, 0U, 100U, 5000U, kArea}));
    const std::uint64_t end = reinterpret_cast<std::uintptr_t>(region->addr) + region->length;
    return {end - length + choices_.near<std::uint64_t>(0), length, choices_.near(region->lkey)};
  }
  std::vector<ibv_sge> some_parts() {
    std::vector<ibv_sge> parts(choices_.one_of({1, 0, 2, 5}));
    for (ibv_sge& part : parts) part = some_part();
    return parts;
  }
  std::uint32_t some_key(std::uint32_t honest) {
    return choices_.flag() ? windows_.pick(choices_)->rkey : honest;
  }
  ibv_mw_bind_info some_binding() {
    const ibv_sge part = some_part();
    return {regions_.pick(choices_), part.addr, part.length,
            choices_.near<unsigned>(IBV_ACCESS_REMOTE_READ | IBV_ACCESS_REMOTE_WRITE)};
  }
  ibv_ah_attr some_path() {
    ibv_ah_attr path = path_to(gid_);
    path.grh.sgid_index = choices_.near(path.grh.sgid_index);
    path.is_global = choices_.near(path.is_global);
    path.port_num = choices_.near(path.port_num);
    return path;
  }

  void make_domain() { domains_.add(ibv_alloc_pd(context_.get())); }
  void make_queue() {
    const auto size = static_cast<int>(depth(16));
    queues_.add(ibv_create_cq(context_.get(), size, nullptr, channel_.get(), near_int(0)));
  }
  void make_region() {
    const std::span memory = some_memory();
    ibv_pd* domain = domains_.pick(choices_);
    const unsigned rights = near_int(kAllRights | IBV_ACCESS_MW_BIND);
    regions_.add(ibv_reg_mr_iova2(domain, memory.data(), memory.size(),
                                  choices_.near(reinterpret_cast<std::uintptr_t>(memory.data())),
                                  rights));
  }
  void make_window() {
    ibv_pd* domain = domains_.pick(choices_);
    windows_.add(ibv_alloc_mw(domain, choices_.one_of({IBV_MW_TYPE_1, IBV_MW_TYPE_2})));
  }
  void make_shared_queue() {
    ibv_srq_init_attr wish{.attr = {depth(4), choices_.near(2U), choices_.near(0U)}};
    shared_queues_.add(ibv_create_srq(domains_.pick(choices_), &wish));
  }
  void make_handle() {
    ibv_ah_attr path = some_path();
    handles_.add(ibv_create_ah(domains_.pick(choices_), &path));
  }
  void make_queue_pair() {
    ibv_qp_init_attr wish{
        .send_cq = queues_.pick(choices_),
        .recv_cq = queues_.pick(choices_),
        .srq = choices_.flag() ? shared_queues_.pick(choices_) : nullptr,
        .cap = {depth(4), depth(4), choices_.near(2U), choices_.near(2U), choices_.near(64U)},
        .qp_type = choices_.one_of({IBV_QPT_RC, IBV_QPT_UC, IBV_QPT_UD, IBV_QPT_RAW_PACKET}),
        .sq_sig_all = choices_.flag()};
    queue_pairs_.add(ibv_create_qp(domains_.pick(choices_), &wish));
  }

  void destroy() {
    const auto in_one_of = [this](auto&... pools) {
      int left = choices_.below(sizeof...(pools));
      ((left-- == 0 ? pools.destroy_one(choices_) : void()), ...);
    };
    in_one_of(domains_, queues_, regions_, windows_, shared_queues_, handles_, queue_pairs_);
  }

  void reregister() {
    const std::span memory = some_memory();
    ibv_mr* region = regions_.pick(choices_);
    ibv_pd* domain = domains_.pick(choices_);
    const int changes = choices_.below(16);
    ibv_rereg_mr(region, changes, domain, memory.data(), memory.size(), near_int(kAllRights));
  }

  void connect_two() try {
    ibv_qp* one = queue_pairs_.pick(choices_);
    ibv_qp* other = queue_pairs_.pick(choices_);
    connect(one, {other->qp_num, gid_}, {.rnr_retry = choices_.below(8), .rnr_timer = 1});
    connect(other, {one->qp_num, gid_});
  } catch (const std::runtime_error&) {
    return;  // One was in no state for it.
  }

  void modify() {
    ibv_qp* qp = queue_pairs_.pick(choices_);
    ibv_qp_attr attributes{};
    ibv_qp_init_attr setup{};
    ibv_query_qp(qp, &attributes, near_int(IBV_QP_STATE), &setup);
    const Bytes spoiled = choices_.spoiled(std::as_bytes(std::span(&attributes, 1)));
    std::copy_n(spoiled.begin(), std::min(spoiled.size(), sizeof attributes),
                reinterpret_cast<std::byte*>(&attributes));
    attributes.qp_state = static_cast<ibv_qp_state>(choices_.below(8));
    attributes.ah_attr = attributes.alt_ah_attr = some_path();
    attributes.dest_qp_num = queue_pairs_.pick(choices_)->qp_num;
    ibv_modify_qp(qp, &attributes, near_int(IBV_QP_STATE));
  }

  void tune_queues() {
    ibv_cq* queue = queues_.pick(choices_);
    ibv_srq_attr limits{depth(4), 0, choices_.near(1U)};
    if (choices_.flag()) ibv_resize_cq(queue, static_cast<int>(depth(4)));
    if (choices_.flag()) ibv_req_notify_cq(queue, choices_.flag());
    const int mask = choices_.below(8);
    if (mask != 0) ibv_modify_srq(shared_queues_.pick(choices_), &limits, mask);
  }

  void post_send() {
    ibv_qp* qp = queue_pairs_.pick(choices_);
    const auto opcode = static_cast<ibv_wr_opcode>(choices_.below(16));
    std::vector<ibv_sge> parts = some_parts();
    const ibv_sge target = some_part();
    const std::uint32_t key = some_key(target.lkey);
    ibv_send_wr request{.sg_list = parts.data(),
                        .num_sge = static_cast<int>(parts.size()),
                        .opcode = opcode,
                        .send_flags = choices_.number() ^ unsigned{IBV_SEND_SIGNALED},
                        .invalidate_rkey = key};
    // Inline data has no key, so its address is the program's word.
    if ((request.send_flags & IBV_SEND_INLINE) != 0) {
      for (ibv_sge& part : parts) part = {memory_.address(0), std::min(part.length, kArea)};
    }
    if (qp->qp_type == IBV_QPT_UD) {
      request.wr.ud = {handles_.pick(choices_), queue_pairs_.pick(choices_)->qp_num,
                       choices_.near(kQueueKey)};
    } else if (opcode == IBV_WR_ATOMIC_CMP_AND_SWP || opcode == IBV_WR_ATOMIC_FETCH_AND_ADD) {
      request.wr.atomic = {target.addr, 1, 2, key};
    } else {
      request.wr.rdma = {target.addr, key};
    }
    if (opcode == IBV_WR_BIND_MW) {
      ibv_mw* window = windows_.pick(choices_);
      request.bind_mw = {window, choices_.near(window->rkey), some_binding()};
    }
    ibv_send_wr* refused = nullptr;
    require((ibv_post_send(qp, &request, &refused) == 0) == (refused == nullptr),
            "a refusal names the request");
  }

  void post_receives() {
    const std::vector<ibv_sge> parts = some_parts();
    std::ignore = choices_.flag() ? post_receive(shared_queues_.pick(choices_), parts)
                                  : post_receive(queue_pairs_.pick(choices_), parts);
  }

  void bind_window() {
    ibv_mw_bind bind{.send_flags = choices_.number(), .bind_info = some_binding()};
    ibv_mw* window = windows_.pick(choices_);
    ibv_bind_mw(queue_pairs_.pick(choices_), window, &bind);
  }

  void poll() {
    ibv_cq* queue = queues_.pick(choices_);
    const auto completion = poll_for(queue, choices_.flag() ? 300us : 0us);
    has_succeeded_ = has_succeeded_ || (completion && completion->status == IBV_WC_SUCCESS);
  }

  void take_events() {
    for (ibv_async_event event{}; ibv_get_async_event(context_.get(), &event) == 0;) {
      ibv_ack_async_event(&event);
    }
    void* unused = nullptr;
    for (ibv_cq* queue = nullptr; ibv_get_cq_event(channel_.get(), &queue, &unused) == 0;) {
      ibv_ack_cq_events(queue, 1);
    }
  }

  Choices choices_;
  bool has_succeeded_ = false;
  ibv_gid gid_{};
  // Members die bottom-up, so each goes before what it uses.
  GuardedMemory memory_;
  std::shared_ptr<ibv_context> context_ = open_device();
  std::shared_ptr<ibv_comp_channel> channel_ =
      own(ibv_create_comp_channel(context_.get()), ibv_destroy_comp_channel);
  Pool<ibv_pd, ibv_dealloc_pd> domains_;
  Pool<ibv_cq, ibv_destroy_cq> queues_;
  Pool<ibv_mr, ibv_dereg_mr> regions_;
  Pool<ibv_mw, dealloc_window> windows_;
  Pool<ibv_srq, ibv_destroy_srq> shared_queues_;
  Pool<ibv_ah, ibv_destroy_ah> handles_;
  Pool<ibv_qp, ibv_destroy_qp> queue_pairs_;
};

bool run(View input) { return Walk(input).run(); }

std::vector<Bytes> seeds() {
  std::vector<Bytes> all;
  for (const std::uint8_t opcode : {IBV_WR_RDMA_WRITE, IBV_WR_SEND, IBV_WR_RDMA_READ}) {
    // Connect, post a receive and a request, and poll.
    Bytes& seed =
        all.emplace_back(bytes_from({0, 0, 1, 0, 2, 0, 0, 0, 0, 0, 0, 0, 1, 1, 0, opcode}));
    append(seed, Bytes(13));
    append(seed, bytes_from({3, 0, 1, 3, 0, 1}));
  }
  // Binding a window needs no peer, so it has succeeded by the time of the poll.
  Bytes& binding = all.emplace_back(bytes_from({0, 0, 1, 0, 7, IBV_SEND_SIGNALED}));
  append(binding, Bytes(9));
  append(binding, bytes_from({3}));
  return all;
}

const bool is_added = add_target("verbs_walk", {run, seeds});

}  // namespace
}  // namespace verbena::fuzz::verbs_walk
