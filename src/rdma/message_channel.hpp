#pragma once

#include <cstddef>
#include <cstdint>
#include <deque>
#include <memory>
#include <optional>
#include <vector>

#include "base/big_endian.hpp"
#include "crypto/cipher.hpp"
#include "rdma/connection.hpp"
#include "rdma/reader.hpp"

namespace verbena::rdma {

// Ordered messages in both directions over SEND, with credits, so that a SEND always finds a
// receive waiting. A frame is a count of returned credits, then at most one message. No call
// blocks, and one thread at a time uses it.
class MessageChannel {
 public:
  using Bytes = std::vector<std::byte>;
  static constexpr std::size_t kFrameSize = 16 << 10;
  static constexpr std::size_t kMaxMessage = kFrameSize - sizeof(Be16) - sizeof(crypto::Tag);
  static constexpr std::uint16_t kWindow = 16;
  static constexpr std::uint16_t kMaxReads = 64;

  // Creates the connection's queues and posts its receives. The caller then connects or accepts.
  static Expected<std::unique_ptr<MessageChannel>> create(std::unique_ptr<Connection> connection,
                                                          std::shared_ptr<ProtectionDomain> domain);
  MessageChannel(std::unique_ptr<Connection> connection, Buffer frames);

  [[nodiscard]] Connection& connection() const { return *connection_; }

  // For a handshake: until `encrypt`, a poll takes in one message at most, since the next may be
  // the first that is sealed.
  void expect_encryption() { expects_encryption_ = true; }
  // Seals every later frame, with its number as the nonce. No other channel may use these keys.
  void encrypt(const Key& outgoing, const Key& incoming);

  // Sends a message of 1 to `kMaxMessage` bytes, or queues it until there is credit.
  void send(Bytes message);
  // Sends an empty frame if nothing has been sent since `since`.
  void send_heartbeat(Time since);
  // Drops what is queued, sends `message`, and after it nothing: no heartbeat and no credit.
  void send_last(Bytes message);
  std::optional<Bytes> receive();
  [[nodiscard]] bool has_message() const { return !inbox_.empty(); }

  // Starts an RDMA READ, of which at most `kMaxReads` may be under way. They end in order.
  void read(std::span<std::byte> target, std::uint32_t lkey, RemoteAddress source);
  [[nodiscard]] std::uint64_t reads_done() const { return reads_done_; }

  // Takes in what has arrived, and sends what there is credit for.
  void poll();
  // Polls so that whatever happens next turns the connection's `completion_fd` readable.
  void poll_and_arm();

  // The first failure. Messages that arrived before it can still be received.
  [[nodiscard]] const Expected<>& health() const { return health_; }
  [[nodiscard]] std::size_t backlog() const { return outbox_.size(); }
  // Whether the peer's device has everything that was sent.
  [[nodiscard]] bool is_flushed() const { return outbox_.empty() && completed_ == posted_; }
  [[nodiscard]] Time last_heard() const { return last_heard_; }
  // In both directions, headers included, but not what is counted as payload.
  [[nodiscard]] std::uint64_t bytes_carried() const {
    return bytes_carried_ - std::min(payload_, bytes_carried_);
  }
  void count_as_payload(std::size_t bytes) { payload_ += bytes; }

 private:
  [[nodiscard]] std::span<std::byte> frame(Queue queue, std::uint64_t number) const;
  [[nodiscard]] bool can_post(std::uint16_t credits_needed) const;
  Expected<> post_receive(std::uint64_t slot);
  Expected<> post_frame(std::span<const std::byte> message);
  Expected<std::span<std::byte>> open_frame(std::span<std::byte> bytes);
  Expected<> take_frame(const ibv_wc& completion);
  Expected<> take_arrivals();
  Expected<> flush();

  std::shared_ptr<ProtectionDomain> domain_;  // Outlives the registration of `frames_`.
  Buffer frames_;  // `kWindow` frames for sending, then as many for receiving.
  std::unique_ptr<Connection> connection_;
  Expected<> health_;
  bool expects_encryption_ = false;
  std::optional<crypto::Cipher> encryptor_;
  std::optional<crypto::Cipher> decryptor_;
  std::uint64_t taken_ = 0;
  std::deque<Bytes> inbox_;
  std::deque<Bytes> outbox_;
  std::uint16_t credits_ = kWindow;  // Receives that the peer is known to have waiting.
  std::uint16_t owed_ = 0;           // Receives posted here that the peer has not heard of.
  std::uint64_t posted_ = 0;
  std::uint64_t completed_ = 0;
  std::uint64_t reads_posted_ = 0;
  std::uint64_t reads_done_ = 0;
  bool is_closing_ = false;
  Time last_heard_ = Clock::now();
  Time last_sent_ = last_heard_;
  std::uint64_t bytes_carried_ = 0;
  std::uint64_t payload_ = 0;
};

}  // namespace verbena::rdma
