#include "session/credentials.hpp"

#include <fmt/format.h>

#include "base/try.hpp"

namespace verbena::session {

Security Credentials::security() const {
  if (!secret_) return Security::kNone;
  return encrypts_data_ ? Security::kEncrypted : Security::kAuthenticated;
}

Greeting Credentials::signed_greeting(Greeting greeting) const {
  greeting.has_key = secret_.has_value();
  greeting.encrypts_data = encrypts_data_;
  greeting.proof = {};
  if (secret_)
    greeting.proof = crypto::sign(crypto::derive(*secret_, "greeting"), encode(greeting));
  return greeting;
}

std::optional<Answer> Credentials::mismatch_with(const Greeting& greeting) const {
  if (greeting.has_key != secret_.has_value())
    return secret_ ? Answer::kNeedsKey : Answer::kHasNoKey;
  if (greeting.encrypts_data != encrypts_data_) return Answer::kOtherEncryption;
  return std::nullopt;
}

bool Credentials::vouches_for(const Greeting& greeting) const {
  return !secret_ || crypto::are_equal(signed_greeting(greeting).proof, greeting.proof);
}

Reply Credentials::reply_to(const Greeting& greeting, Answer answer) const {
  if (!secret_) return {answer};
  std::vector<std::byte> both = encode(greeting);
  both.push_back(static_cast<std::byte>(answer));
  return {answer, crypto::sign(crypto::derive(*secret_, "reply"), both)};
}

bool Credentials::vouches_for(const Reply& reply, const Greeting& greeting) const {
  return !secret_ || crypto::are_equal(reply_to(greeting, reply.answer).proof, reply.proof);
}

void Credentials::protect(rdma::MessageChannel& channel, Channel kind,
                          std::uint32_t generation) const {
  if (!secret_) return;
  const auto key_of = [&](bool is_senders) {
    return crypto::derive(*secret_, fmt::format("link {} {} {}", generation,
                                                kind == Channel::kControl ? "control" : "return",
                                                is_senders ? "source" : "destination"));
  };
  channel.encrypt(key_of(end_ == End::kSender), key_of(end_ != End::kSender));
}

std::optional<DataKey> Credentials::data_key(std::uint32_t generation) const {
  if (!secret_ || !encrypts_data_) return std::nullopt;
  return DataKey{crypto::derive(*secret_, fmt::format("link {} pages", generation))};
}

Handshake::Handshake(const Credentials& shared, const SessionId& id, const Terms& terms)
    : credentials_(shared),
      context_(encode(Greeting{.session = id,
                               .number = terms.word(),
                               .has_key = true,
                               .encrypts_data = shared.encrypts_data_})) {}

Expected<std::optional<Credentials>> Handshake::advance(rdma::MessageChannel& control) {
  using Role = crypto::Tls::Role;
  if (!credentials_.secret_) return credentials_;
  if (!tls_) {
    control.expect_encryption();
    tls_.emplace(credentials_.end_ == End::kSender ? Role::kClient : Role::kServer,
                 crypto::derive(*credentials_.secret_, "handshake"));
    VERBENA_TRY(exchange(control, {}));
  }
  while (!tls_->is_done()) {
    control.poll_and_arm();
    const auto input = control.receive();
    if (!input) return control.health().map([] { return std::optional<Credentials>(); });
    VERBENA_TRY(exchange(control, *input));
  }
  credentials_.secret_ = tls_->export_key(context_);
  credentials_.protect(control, Credentials::Channel::kControl, 0);
  return credentials_;
}

Expected<> Handshake::exchange(rdma::MessageChannel& control, std::span<const std::byte> input) {
  std::vector<std::byte> output = VERBENA_TRY(tls_->advance(input));
  if (output.size() > rdma::MessageChannel::kMaxMessage) return violation("an odd handshake");
  if (!output.empty()) control.send(std::move(output));
  return {};
}

}  // namespace verbena::session
