#pragma once

// How the two ends know each other, and the keys that follow from it; docs/security.md explains.

#include <atomic>
#include <cstdint>
#include <memory>
#include <optional>

#include "crypto/tls.hpp"
#include "rdma/message_channel.hpp"
#include "session/messages.hpp"
#include "verbena/options.hpp"

namespace verbena::session {

enum class End { kSender, kReceiver };

// The key for the bulk data of one generation of connections. All its users share its nonces.
struct DataKey {
  Key key;
  std::shared_ptr<std::atomic<std::uint64_t>> next_nonce =
      std::make_shared<std::atomic<std::uint64_t>>(0);
};

// What one end proves itself with: the shared key at first, and after the handshake a secret of
// that one session. Without a key it proves nothing, and believes everything.
class Credentials {
 public:
  Credentials() = default;
  Credentials(End end, const Options& options)
      : end_(end), secret_(options.key), encrypts_data_(options.key && options.encrypt_pages) {}

  [[nodiscard]] Security security() const;

  [[nodiscard]] Greeting signed_greeting(Greeting greeting) const;
  // Why this end must turn the greeting away, if the two disagree on keys or encryption.
  [[nodiscard]] std::optional<Answer> mismatch_with(const Greeting& greeting) const;
  [[nodiscard]] bool vouches_for(const Greeting& greeting) const;

  [[nodiscard]] Reply reply_to(const Greeting& greeting, Answer answer) const;
  [[nodiscard]] bool vouches_for(const Reply& reply, const Greeting& greeting) const;

  // A generation has each kind of channel once, and its number is never used again, so keys never
  // repeat.
  enum class Channel { kControl, kReturnPath };
  void protect(rdma::MessageChannel& channel, Channel kind, std::uint32_t generation) const;
  // Nothing, if bulk data travels plain.
  [[nodiscard]] std::optional<DataKey> data_key(std::uint32_t generation) const;

 private:
  friend class Handshake;

  End end_ = End::kSender;
  std::optional<Key> secret_;
  bool encrypts_data_ = false;
};

// The first exchange on a session's first control channel. It never blocks.
class Handshake {
 public:
  Handshake(const Credentials& shared, const SessionId& id, const Terms& terms);

  // Call it until it gives the session's credentials, which then protect the channel. Until then,
  // the channel is armed on return.
  Expected<std::optional<Credentials>> advance(rdma::MessageChannel& control);

 private:
  Expected<> exchange(rdma::MessageChannel& control, std::span<const std::byte> input);

  Credentials credentials_;
  Bytes context_;  // What the two ends agreed on before the handshake, which binds it to its keys.
  std::optional<crypto::Tls> tls_;
};

}  // namespace verbena::session
