#include "qemu/rdma/channel.hpp"

#include <algorithm>
#include <array>

#include <fmt/format.h>

#include "base/try.hpp"

namespace verbena::qemu {
namespace {

using rdma::Queue;

// A reply, the READY after it and an ERROR can all be on their way.
constexpr std::uint64_t kReceives = 3;
constexpr std::uint32_t kSendDepth = 512;
constexpr std::size_t kBufferSize = sizeof(Header) + kMaxPayload;

}  // namespace

tl::unexpected<Error> violation(std::string_view what) {
  return fail(ErrorCode::kRefused, fmt::format("the peer broke QEMU's protocol: it sent {}", what));
}

Expected<std::unique_ptr<Channel>> Channel::create(std::unique_ptr<rdma::Connection> connection,
                                                   std::shared_ptr<rdma::ProtectionDomain> domain) {
  VERBENA_TRY(connection->create_queues(std::move(domain), kSendDepth, kReceives));
  auto buffers = VERBENA_TRY(rdma::Buffer::create(
      *connection->domain(), (kReceives + 1) * kBufferSize, rdma::Access::kLocal));
  auto channel = std::make_unique<Channel>(std::move(connection), std::move(buffers));
  for (std::uint64_t slot = 0; slot < kReceives; ++slot) VERBENA_TRY(channel->post_receive(slot));
  return channel;
}

Channel::Channel(std::unique_ptr<rdma::Connection> connection, rdma::Buffer buffers)
    : domain_(connection->domain()),
      buffers_(std::move(buffers)),
      connection_(std::move(connection)) {}

std::span<std::byte> Channel::buffer(std::uint64_t slot) const {
  return buffers_.bytes().subspan(slot * kBufferSize, kBufferSize);
}

void Channel::note(const Expected<>& outcome) {
  if (health_) health_ = outcome;
}

void Channel::send(Type type, View payload, std::uint32_t repeat) {
  const Header header{static_cast<std::uint32_t>(payload.size()), static_cast<std::uint32_t>(type),
                      repeat};
  const std::span<std::byte> message = buffer(kReceives).first(sizeof header + payload.size());
  std::ranges::copy(payload, std::ranges::copy(bytes_of(header), message.begin()).out);
  post({.opcode = IBV_WR_SEND}, message, buffers_.lkey());
  last_send_ = posted_;
  bytes_carried_ += message.size();
}

void Channel::probe() { post({.opcode = IBV_WR_SEND}, {}, 0); }

void Channel::write(View bytes, std::uint32_t lkey, rdma::RemoteAddress target) {
  post({.opcode = IBV_WR_RDMA_WRITE, .wr = {.rdma = {target.address, target.rkey}}}, bytes, lkey);
}

void Channel::post(ibv_send_wr request, View bytes, std::uint32_t lkey) {
  ibv_sge part{reinterpret_cast<std::uintptr_t>(bytes.data()),
               static_cast<std::uint32_t>(bytes.size()), lkey};
  request.sg_list = &part;
  request.num_sge = bytes.empty() ? 0 : 1;  // To some adapters, a length of 0 means 2 GiB.
  request.send_flags = IBV_SEND_SIGNALED;
  note(connection_->post(request));
  ++posted_;
}

Expected<> Channel::post_receive(std::uint64_t slot) {
  ibv_sge part{reinterpret_cast<std::uintptr_t>(buffer(slot).data()), kBufferSize, buffers_.lkey()};
  ibv_recv_wr request{.wr_id = slot, .sg_list = &part, .num_sge = 1};
  return connection_->post(request);
}

Message Channel::take_message() {
  Message message = std::move(inbox_.front());
  inbox_.pop_front();
  return message;
}

Expected<> Channel::take(const ibv_wc& completion) {
  const View bytes = buffer(completion.wr_id).first(completion.byte_len);
  const std::optional<Header> header = record_at<Header>(bytes);
  if (!header || header->length.value() != bytes.size() - sizeof(Header)) {
    return violation("a message of another length than it says");
  }
  bytes_carried_ += bytes.size();
  const Type type{header->type.value()};
  has_reported_error_ = has_reported_error_ || type == Type::kError;
  if (has_reported_error_) return fail(ErrorCode::kPeerFailed, "it reported an error");
  if (type == Type::kReady) {
    is_peer_ready_ = true;
  } else if (inbox_.size() < kReceives) {
    const View payload = bytes.subspan(sizeof(Header));
    inbox_.push_back({type, header->repeat.value(), {payload.begin(), payload.end()}});
  } else {
    return violation("messages without waiting for READY");
  }
  return post_receive(completion.wr_id);
}

Expected<> Channel::take_completions(Queue queue) {
  std::array<ibv_wc, 32> space;
  for (std::size_t count = space.size(); count == space.size();) {
    const std::span<ibv_wc> completions = VERBENA_TRY(connection_->poll(queue, space));
    for (const ibv_wc& completion : completions) {
      VERBENA_TRY(connection_->check(completion));
      if (queue == Queue::kSend) {
        ++completed_;
      } else {
        VERBENA_TRY(take(completion));
      }
    }
    count = completions.size();
  }
  return {};
}

void Channel::poll() {
  // Asked first, so that what arrived before the end is taken.
  const bool was_closed = connection_->is_closed();
  note(take_completions(Queue::kReceive));
  if (const Expected<> sent = take_completions(Queue::kSend); !sent) {
    note(take_completions(Queue::kReceive));
    note(sent);
  }
  if (was_closed) note(fail(ErrorCode::kPeerFailed, "the connection was lost"));
}

void Channel::poll_and_arm() {
  connection_->clear_notifications();
  connection_->arm(Queue::kSend);
  connection_->arm(Queue::kReceive);
  poll();
}

}  // namespace verbena::qemu
