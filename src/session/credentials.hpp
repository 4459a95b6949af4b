#pragma once

// How the two ends know each other, and the keys that follow from it; docs/security.md explains.

#include <cstdint>
#include <optional>

#include "crypto/tls.hpp"
#include "migration/protocol/messages.hpp"
#include "rdma/message_channel.hpp"
#include "verbena/options.hpp"

namespace verbena::migration {

enum class End { kSource, kDestination };

// What one end proves itself with: the shared key at first, and after the handshake a secret of
// that one migration. Without a key it proves nothing, and believes everything.
class Credentials {
 public:
  Credentials() = default;
  Credentials(End end, const Options& options)
      : end_(end), secret_(options.key), encrypts_pages_(options.key && options.encrypt_pages) {}

  [[nodiscard]] Security security() const;

  [[nodiscard]] Greeting signed_greeting(Greeting greeting) const;
  // Why this end must turn the greeting away, if the two disagree on keys or encryption.
  [[nodiscard]] std::optional<Answer> mismatch_with(const Greeting& greeting) const;
  [[nodiscard]] bool vouches_for(const Greeting& greeting) const;

  [[nodiscard]] Reply reply_to(const Greeting& greeting, Answer answer) const;
  [[nodiscard]] bool vouches_for(const Reply& reply, const Greeting& greeting) const;

  // A link has each kind of channel once, and its number is never used again. So keys never repeat.
  enum class Channel { kControl, kReturnPath };
  void protect(rdma::MessageChannel& channel, Channel kind, std::uint32_t link) const;
  // Nothing, if pages travel plain.
  [[nodiscard]] std::optional<Key> page_key(std::uint32_t link) const;

 private:
  friend class Handshake;

  End end_ = End::kSource;
  std::optional<Key> secret_;
  bool encrypts_pages_ = false;
};

// The first exchange on a migration's first control channel. It never blocks.
class Handshake {
 public:
  Handshake(const Credentials& shared, const MigrationId& migration);

  // Call it until it gives the migration's credentials, which then protect the channel. Until then,
  // the channel is armed on return.
  Result<std::optional<Credentials>> advance(rdma::MessageChannel& control);

 private:
  Result<> exchange(rdma::MessageChannel& control, std::span<const std::byte> input);

  Credentials credentials_;
  MigrationId migration_;
  std::optional<crypto::Tls> tls_;
};

}  // namespace verbena::migration
