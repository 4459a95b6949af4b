#include "fuzz/victim.hpp"

#include <netinet/tcp.h>

#include "base/unique_fd.hpp"

namespace verbena::fuzz {
namespace {

constexpr std::uint32_t kArea = GuardedMemory::kAreaSize;

enum Step : std::uint8_t {
  kSendRequest,
  kSendData,
  kSendAck,
  kSendNak,
  kSendDatagram,
  kSendAnyFrame,
  kSendAnyBytes,
  kPostReceive,
  kPostRequest,
  kPoll,
  kDeregister,
  kStop,
  kStepCount
};

std::uint32_t some_length(Choices& choices) {
  return choices.near(choices.one_of({8U, 0U, 100U, 8192U, kArea}));
}

View filler(std::size_t size) {
  static const Bytes longest(2 * kArea, std::byte{0xee});
  return View(longest).first(std::min(size, longest.size()));
}

class RawTcpLink final : public RawLink {
 public:
  explicit RawTcpLink(int socket) : socket_(socket) {
    const int yes = 1;
    setsockopt(socket, IPPROTO_TCP, TCP_NODELAY, &yes, sizeof yes);
  }

  // It reads meanwhile, so that neither end waits for the other.
  void send(View bytes) override {
    while (!bytes.empty()) {
      pollfd ready{socket_.get(), POLLIN | POLLOUT};
      poll(&ready, 1, -1);
      if ((ready.revents & POLLIN) != 0 && !receive()) return;
      const ssize_t sent =
          ::send(socket_.get(), bytes.data(), bytes.size(), MSG_NOSIGNAL | MSG_DONTWAIT);
      if (sent < 0 && errno != EAGAIN && errno != EINTR) return;
      bytes = bytes.subspan(std::max<ssize_t>(sent, 0));
    }
  }

  Bytes finish() override {
    shutdown(socket_.get(), SHUT_WR);
    while (receive()) continue;
    return std::move(received_);
  }

 private:
  bool receive() {
    std::array<std::byte, 16 << 10> part;
    const ssize_t size = recv(socket_.get(), part.data(), part.size(), 0);
    if (size > 0) append(received_, View(part).first(size));
    return size > 0 || (size < 0 && errno == EINTR);
  }

  UniqueFd socket_;
  Bytes received_;
};

}  // namespace

std::unique_ptr<RawLink> raw_tcp_link(int socket) { return std::make_unique<RawTcpLink>(socket); }

int dial_loopback(std::uint16_t port) {
  const int fd = socket(AF_INET, SOCK_STREAM | SOCK_CLOEXEC, 0);
  if (fd < 0) throw std::runtime_error("cannot make a socket");
  while (connect(fd, conformance::Address(port, "127.0.0.1").get(), sizeof(sockaddr_in)) != 0 &&
         errno != EISCONN) {
    require(errno == EINTR, "the device listens");
  }
  return fd;
}

void RawLink::send_frame(wire::Kind kind, View body, View more) {
  Bytes frame;
  append(frame, wire::bytes_of(wire::Header::of(kind, body.size() + more.size())));
  append(frame, body);
  append(frame, more);
  send(frame);
}

void RawLink::send_connect() {
  send_frame(
      wire::Kind::kConnect,
      wire::bytes_of(wire::Connect{.port_space = RDMA_PS_TCP, .params = peer_params(IBV_QPT_RC)}));
}

wire::ConnParams peer_params(ibv_qp_type type) {
  return {.queue_pair = kPeerNumber,
          .queue_pair_type = static_cast<std::uint8_t>(type),
          .responder_resources = 4,
          .initiator_depth = 4,
          .retry_count = 7,
          .rnr_retry_count = 2,
          .gid = {0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0xff, 0xff, 127, 0, 0, 1}};
}

Victim::Victim(ibv_pd* domain, ibv_srq* shared_queue)
    : shared_queue_(shared_queue),
      other_domain_(conformance::own(ibv_alloc_pd(domain->context), ibv_dealloc_pd)),
      granted_(share(domain, {memory_.area(kGranted), kArea}, conformance::kAllRights)),
      read_only_(share(domain, {memory_.area(kReadOnly), kArea}, IBV_ACCESS_REMOTE_READ)),
      local_(share(domain, memory_.all(), IBV_ACCESS_LOCAL_WRITE)),
      foreign_(share(other_domain_.get(), memory_.all(), conformance::kAllRights)) {
  for (const Area area : {kGranted, kReadOnly, kOutbox}) memory_.make_public(area);
  if (shared_queue != nullptr) ibv_get_srq_num(shared_queue, &shared_queue_number_);
}

Victim::~Victim() {
  for (const Area area : {kReadOnly, kOutbox}) {
    require(*memory_.area(area) == std::byte{} && memory_.is_uniform({memory_.area(area), kArea}),
            "what may only be read is not written");
  }
}

std::shared_ptr<ibv_mr> Victim::share(ibv_pd* domain, std::span<std::byte> bytes, int rights) {
  auto region =
      conformance::own(ibv_reg_mr(domain, bytes.data(), bytes.size(), rights), ibv_dereg_mr);
  keys_.push_back(region->rkey);
  return region;
}

// So that whatever runs over meets a guard.
ibv_sge Victim::end_of(Area area, std::uint32_t length) {
  length = std::min(length, kArea);
  return {memory_.address(area) + kArea - length, length, local_->lkey};
}

void Victim::step(Choices& choices, RawLink& link, ibv_qp* qp) {
  using enum wire::Kind;
  switch (choices.below(kStepCount)) {
    case kSendRequest:
      return send_request(choices, link);
    case kSendData: {
      const wire::Kind kind = choices.one_of({kRequestData, kRequestEnd, kReadData, kAtomicResult});
      return link.send_frame(kind, filler(some_length(choices)));
    }
    case kSendAck:
      return link.send_frame(kAck, wire::bytes_of(wire::Ack{choices.near(1U)}));
    case kSendNak:
      return link.send_frame(kNak, choices.bytes(2 + choices.below(8)));
    case kSendDatagram: {
      const Bytes header =
          choices.spoiled(wire::bytes_of(wire::Datagram{.qkey = conformance::kQueueKey}));
      return link.send_frame(kDatagram, header, filler(some_length(choices)));
    }
    case kSendAnyFrame: {
      const wire::Kind kind{choices.number()};
      return link.send_frame(kind, choices.bytes(choices.number()));
    }
    case kSendAnyBytes:
      return link.send(choices.bytes(choices.number()));
    case kPostReceive: {
      const ibv_sge room = end_of(kInbox, some_length(choices));
      std::ignore = shared_queue_ != nullptr ? conformance::post_receive(shared_queue_, {room})
                                             : conformance::post_receive(qp, {room});
      return;
    }
    case kPostRequest:
      return post_request(choices, qp);
    case kPoll: {
      ibv_wc completion{};
      ibv_cq* queue = choices.flag() ? qp->send_cq : qp->recv_cq;
      if (queue != nullptr) ibv_poll_cq(queue, 1, &completion);
      return;
    }
    case kDeregister:
      granted_.reset();
      ASAN_POISON_MEMORY_REGION(memory_.area(kGranted), kArea);
      return;
    default:
      std::ignore = conformance::move_to(qp, IBV_QPS_ERR);
  }
}

void Victim::send_request(Choices& choices, RawLink& link) {
  const wire::Operation operation{choices.below(7)};
  const std::uint8_t flags = choices.number();
  const std::uint32_t length = some_length(choices);
  const std::uint64_t area = memory_.address(choices.below(GuardedMemory::kAreas));
  const std::uint64_t offset = choices.near<std::uint64_t>(choices.flag() ? kArea - length : 0);
  const std::uint32_t key = keys_[choices.below(keys_.size())];
  const wire::Request request{operation,
                              flags,
                              length,
                              area + offset,
                              choices.near(key),
                              choices.near(key),
                              choices.near(shared_queue_number_)};
  Bytes rest;
  if (request.has(wire::Request::kByReference)) {
    append(rest, choices.spoiled(wire::bytes_of(wire::Reference{0, length, 0})));
  } else if (operation > wire::Operation::kRead) {
    rest = choices.spoiled(wire::bytes_of(wire::Operands{1, 1}));
  } else if (!choices.flag()) {
    append(rest, filler(choices.near(length)));
  }
  link.send_frame(wire::Kind::kRequest, wire::bytes_of(request), rest);
}

// To address 0 with key 0, which the peer of a local link may claim to grant.
void Victim::post_request(Choices& choices, ibv_qp* qp) {
  const ibv_wr_opcode opcode = choices.one_of(
      {IBV_WR_RDMA_READ, IBV_WR_ATOMIC_FETCH_AND_ADD, IBV_WR_SEND, IBV_WR_RDMA_WRITE});
  const bool fetches = opcode == IBV_WR_RDMA_READ || opcode == IBV_WR_ATOMIC_FETCH_AND_ADD;
  const ibv_sge part = end_of(fetches ? kInbox : kOutbox, some_length(choices));
  if (qp->qp_type != IBV_QPT_UD) std::ignore = conformance::post(qp, {opcode, {part}});
}

bool Victim::judge(RawLink& link, ibv_qp* qp) {
  require(!memory_.shows_in(link.finish()), "the peer sees only what it may read");
  std::ignore = conformance::move_to(qp, IBV_QPS_ERR);
  return granted_ && *memory_.area(kGranted) != std::byte{};
}

Bytes Victim::honest_steps() {
  Bytes steps;
  const auto request = [&](wire::Operation operation, std::uint8_t length, std::uint8_t later) {
    append(steps, bytes_from({kSendRequest, static_cast<std::uint8_t>(operation), 0, length}));
    append(steps, Bytes(8));
    append(steps,
           later != 0 || operation > wire::Operation::kRead ? bytes_from({later}) : Bytes(2));
  };
  request(wire::Operation::kWrite, 0, 0);
  request(wire::Operation::kRead, 4, 1);
  request(wire::Operation::kFetchAdd, 0, 0);
  append(steps, bytes_from({kPostReceive, 4, 0}));
  request(wire::Operation::kSend, 4, 1);
  append(steps, bytes_from({kSendData, 0, 4, 0xd8, kSendData, 1, 0, 0}));
  append(steps, bytes_from({kPostRequest, 0, 2, 0, kSendData, 2, 2, 0, kSendAck, 0, kPoll, 1}));
  return steps;
}

std::vector<Bytes> Victim::trespasses(const Bytes& start) {
  std::vector<Bytes> all;
  for (const wire::Operation operation : {wire::Operation::kWrite, wire::Operation::kRead}) {
    // Eight bytes past the end, eight before the start, and then each key that is not for this.
    for (const Bytes& target :
         {bytes_from({kGranted, 1, 0xe8, 0}), bytes_from({kGranted, 0, 0xd8, 0}),
          bytes_from({kReadOnly, 0, 0, 1}), bytes_from({kOutbox, 1, 0xe8, 2}),
          bytes_from({kOutbox, 1, 0xe8, 3})}) {
      Bytes& input = all.emplace_back(start);
      append(input, bytes_from({kSendRequest, static_cast<std::uint8_t>(operation), 0, 0, 0}));
      append(input, target);
    }
  }
  return all;
}

}  // namespace verbena::fuzz
