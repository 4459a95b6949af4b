#include "rdma/message_channel.hpp"

#include <algorithm>
#include <array>
#include <cstring>

#include "base/try.hpp"

namespace verbena::rdma {
namespace {

// The last credit is spent only on returning credits, so the two ends never both run dry.
constexpr std::uint16_t kCreditsForMessage = 2;
constexpr std::uint16_t kCreditsForUpdate = 1;
// Past this many unread messages, arrivals stay in their frames and the peer runs out of credit.
constexpr std::size_t kInboxLimit = 256;
constexpr std::uint64_t kReadId = 1;  // A frame's is 0.

}  // namespace

Expected<std::unique_ptr<MessageChannel>> MessageChannel::create(
    std::unique_ptr<Connection> connection, std::shared_ptr<ProtectionDomain> domain) {
  VERBENA_TRY(connection->create_queues(std::move(domain), kWindow + kMaxReads, kWindow));
  connection->let_active_end_read(kMaxReads);
  Buffer frames =
      VERBENA_TRY(Buffer::create(*connection->domain(), 2 * kWindow * kFrameSize, Access::kLocal));
  auto channel = std::make_unique<MessageChannel>(std::move(connection), std::move(frames));
  for (std::uint64_t slot = 0; slot < kWindow; ++slot) VERBENA_TRY(channel->post_receive(slot));
  return channel;
}

MessageChannel::MessageChannel(std::unique_ptr<Connection> connection, Buffer frames)
    : domain_(connection->domain()),
      frames_(std::move(frames)),
      connection_(std::move(connection)) {}

void MessageChannel::encrypt(const Key& outgoing, const Key& incoming) {
  encryptor_.emplace(outgoing);
  decryptor_.emplace(incoming);
  expects_encryption_ = false;
}

void MessageChannel::send(Bytes message) {
  if (!health_ || is_closing_) return;
  outbox_.push_back(std::move(message));
  health_ = flush();
}

void MessageChannel::send_heartbeat(Time since) {
  if (health_ && !is_closing_ && last_sent_ <= since && can_post(kCreditsForMessage)) {
    health_ = post_frame({});
  }
}

void MessageChannel::send_last(Bytes message) {
  if (is_closing_) return;
  outbox_.clear();
  send(std::move(message));
  is_closing_ = true;
}

std::optional<MessageChannel::Bytes> MessageChannel::receive() {
  if (inbox_.empty()) return std::nullopt;
  Bytes message = std::move(inbox_.front());
  inbox_.pop_front();
  return message;
}

void MessageChannel::read(std::span<std::byte> target, std::uint32_t lkey, RemoteAddress source) {
  ibv_sge space{reinterpret_cast<std::uintptr_t>(target.data()),
                static_cast<std::uint32_t>(target.size()), lkey};
  ibv_send_wr request{.wr_id = kReadId,
                      .sg_list = &space,
                      .num_sge = 1,
                      .opcode = IBV_WR_RDMA_READ,
                      .send_flags = IBV_SEND_SIGNALED,
                      .wr = {.rdma = {.remote_addr = source.address, .rkey = source.rkey}}};
  ++reads_posted_;
  if (health_) health_ = connection_->post(request);
}

void MessageChannel::poll() {
  // Even after a failed send, the peer's last words may be waiting.
  const Expected<> arrivals = take_arrivals();
  if (health_) health_ = arrivals;
  if (health_) health_ = flush();
}

void MessageChannel::poll_and_arm() {
  connection_->clear_notifications();
  connection_->arm(Queue::kReceive);
  poll();
  // A send's completion is worth waking for only when something waits for it.
  if (posted_ - completed_ == kWindow || reads_done_ < reads_posted_ ||
      (is_closing_ && !is_flushed())) {
    connection_->arm(Queue::kSend);
    if (health_) health_ = flush();
  }
}

std::span<std::byte> MessageChannel::frame(Queue queue, std::uint64_t number) const {
  const std::size_t slot = number % kWindow + (queue == Queue::kSend ? 0 : kWindow);
  return frames_.bytes().subspan(slot * kFrameSize, kFrameSize);
}

bool MessageChannel::can_post(std::uint16_t credits_needed) const {
  return credits_ >= credits_needed && posted_ - completed_ < kWindow;
}

Expected<> MessageChannel::post_receive(std::uint64_t slot) {
  ibv_sge space{.addr = reinterpret_cast<std::uintptr_t>(frame(Queue::kReceive, slot).data()),
                .length = kFrameSize,
                .lkey = frames_.lkey()};
  ibv_recv_wr request{.wr_id = slot, .sg_list = &space, .num_sge = 1};
  return connection_->post(request);
}

Expected<> MessageChannel::post_frame(std::span<const std::byte> message) {
  const std::span<std::byte> space = frame(Queue::kSend, posted_);
  const Be16 returned = std::exchange(owed_, 0);
  std::memcpy(space.data(), &returned, sizeof returned);
  std::ranges::copy(message, space.begin() + sizeof returned);
  std::size_t size = sizeof returned + message.size();
  if (encryptor_) {
    const crypto::Tag tag =
        VERBENA_TRY(encryptor_->seal(posted_, {}, space.first(size), space.first(size)));
    std::ranges::copy(tag, space.subspan(size).begin());
    size += tag.size();
  }
  ibv_sge bytes{.addr = reinterpret_cast<std::uintptr_t>(space.data()),
                .length = static_cast<std::uint32_t>(size),
                .lkey = frames_.lkey()};
  ibv_send_wr request{
      .sg_list = &bytes, .num_sge = 1, .opcode = IBV_WR_SEND, .send_flags = IBV_SEND_SIGNALED};
  VERBENA_TRY(connection_->post(request));
  --credits_;
  ++posted_;
  bytes_carried_ += bytes.length;
  last_sent_ = Clock::now();
  return {};
}

Expected<std::span<std::byte>> MessageChannel::open_frame(std::span<std::byte> bytes) {
  if (!decryptor_) return bytes;
  crypto::Tag tag;
  std::ranges::copy(bytes.last(tag.size()), tag.begin());
  bytes = bytes.first(bytes.size() - tag.size());
  VERBENA_TRY(decryptor_->open(taken_, {}, bytes, tag, bytes));
  return bytes;
}

Expected<> MessageChannel::take_frame(const ibv_wc& completion) {
  VERBENA_TRY(connection_->check(completion));
  Be16 returned;
  if (completion.opcode != IBV_WC_RECV ||
      completion.byte_len < sizeof returned + (decryptor_ ? sizeof(crypto::Tag) : 0)) {
    return connection_failure("a malformed frame arrived");
  }
  const std::span<std::byte> bytes =
      VERBENA_TRY(open_frame(frame(Queue::kReceive, completion.wr_id).first(completion.byte_len)));
  std::memcpy(&returned, bytes.data(), sizeof returned);
  if (returned.value() > kWindow - credits_) {
    return connection_failure("a frame returned credits that were never spent");
  }
  credits_ += returned.value();
  if (bytes.size() > sizeof returned) {
    inbox_.emplace_back(bytes.begin() + sizeof returned, bytes.end());
  }
  ++taken_;
  bytes_carried_ += completion.byte_len;
  last_heard_ = Clock::now();
  ++owed_;
  return post_receive(completion.wr_id);
}

Expected<> MessageChannel::take_arrivals() {
  if (inbox_.size() >= kInboxLimit) return {};
  std::array<ibv_wc, kWindow> space;
  const std::size_t most = expects_encryption_ ? 1 : space.size();
  const std::span<ibv_wc> arrivals =
      VERBENA_TRY(connection_->poll(Queue::kReceive, std::span(space).first(most)));
  for (const ibv_wc& arrival : arrivals) VERBENA_TRY(take_frame(arrival));
  if (expects_encryption_ && !arrivals.empty() && inbox_.empty()) {
    return connection_failure("an empty frame arrived in the handshake");
  }
  return {};
}

Expected<> MessageChannel::flush() {
  if (completed_ < posted_ || reads_done_ < reads_posted_) {
    std::array<ibv_wc, kWindow + kMaxReads> space;
    const std::span<ibv_wc> sent = VERBENA_TRY(connection_->poll(Queue::kSend, space));
    for (const ibv_wc& completion : sent) {
      VERBENA_TRY(connection_->check(completion));
      ++(completion.wr_id == kReadId ? reads_done_ : completed_);
      // On a slow link, the peer's heartbeats wait behind the data.
      if (completion.wr_id == kReadId) last_heard_ = Clock::now();
    }
  }
  for (; !outbox_.empty() && can_post(kCreditsForMessage); outbox_.pop_front()) {
    VERBENA_TRY(post_frame(outbox_.front()));
  }
  const bool has_said_all = is_closing_ && outbox_.empty();
  if (!has_said_all && owed_ >= kWindow / 2 && can_post(kCreditsForUpdate)) return post_frame({});
  return {};
}

}  // namespace verbena::rdma
