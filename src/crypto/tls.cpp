#include "crypto/tls.hpp"

#include <openssl/ssl.h>

#include <array>
#include <string_view>

#include "crypto/openssl.hpp"

namespace verbena::crypto {
namespace {

constexpr const char* kSuite = "TLS_AES_256_GCM_SHA384";
constexpr std::array<unsigned char, 2> kSuiteCode{0x13, 0x02};
constexpr std::string_view kIdentity = "verbena";
constexpr std::string_view kExportLabel = "EXPERIMENTAL verbena migration";
constexpr std::size_t kLongestHandshake = 32 << 10;

// OpenSSL takes a reference of its own.
SSL_SESSION* shared_key_of(SSL* connection) {
  auto* session = static_cast<SSL_SESSION*>(SSL_get_app_data(connection));
  SSL_SESSION_up_ref(session);
  return session;
}

int offer_key(SSL* connection, const EVP_MD* /*digest*/, const unsigned char** identity,
              std::size_t* identity_size, SSL_SESSION** session) {
  *identity = octets(std::as_bytes(std::span(kIdentity)));
  *identity_size = kIdentity.size();
  *session = shared_key_of(connection);
  return 1;
}

int find_key(SSL* connection, const unsigned char* /*identity*/, std::size_t /*identity_size*/,
             SSL_SESSION** session) {
  *session = shared_key_of(connection);
  return 1;
}

SSL* create_connection() {
  const std::unique_ptr<SSL_CTX, decltype(&SSL_CTX_free)> settings(SSL_CTX_new(TLS_method()),
                                                                   SSL_CTX_free);
  require(settings && SSL_CTX_set_min_proto_version(settings.get(), TLS1_3_VERSION) == 1 &&
              SSL_CTX_set_ciphersuites(settings.get(), kSuite) == 1 &&
              SSL_CTX_set_num_tickets(settings.get(), 0) == 1,
          "set up TLS 1.3");
  // Whatever the system's settings say, a key that leaks later must not open a recording.
  SSL_CTX_clear_options(settings.get(), SSL_OP_ALLOW_NO_DHE_KEX);
  return SSL_new(settings.get());
}

}  // namespace

Tls::Tls(Role role, const Key& key)
    : shared_key_(SSL_SESSION_new(), SSL_SESSION_free), connection_(create_connection(), SSL_free) {
  SSL* const connection = connection_.get();
  SSL_SESSION* const session = shared_key_.get();
  require(connection != nullptr && session != nullptr, "begin a handshake");
  SSL_set_bio(connection, BIO_new(BIO_s_mem()), BIO_new(BIO_s_mem()));
  const SSL_CIPHER* suite = SSL_CIPHER_find(connection, kSuiteCode.data());
  require(SSL_get_rbio(connection) != nullptr && SSL_get_wbio(connection) != nullptr &&
              suite != nullptr && SSL_SESSION_set_cipher(session, suite) == 1 &&
              SSL_SESSION_set1_master_key(session, octets(key.bytes()), Key::kSize) == 1 &&
              SSL_SESSION_set_protocol_version(session, TLS1_3_VERSION) == 1 &&
              SSL_set_app_data(connection, session) == 1,
          "use a pre-shared key");
  if (role == Role::kClient) {
    // No authority is trusted, so a server cannot get by with a certificate instead of the key.
    SSL_set_verify(connection, SSL_VERIFY_PEER, nullptr);
    SSL_set_psk_use_session_callback(connection, offer_key);
    SSL_set_connect_state(connection);
  } else {
    SSL_set_psk_find_session_callback(connection, find_key);
    SSL_set_accept_state(connection);
  }
}

Expected<std::vector<std::byte>> Tls::advance(std::span<const std::byte> input) {
  const auto refuse = [](const std::string& why) {
    return fail(ErrorCode::kRefused, "it did not prove that it holds the key (" + why + ")");
  };
  SSL* const connection = connection_.get();
  bytes_taken_ += input.size();
  if (bytes_taken_ > kLongestHandshake) return refuse("the handshake is too long");
  ERR_clear_error();
  BIO_write(SSL_get_rbio(connection), input.data(), static_cast<int>(input.size()));
  const int outcome = SSL_do_handshake(connection);
  if (outcome != 1 && SSL_get_error(connection, outcome) != SSL_ERROR_WANT_READ) {
    return refuse(take_failure());
  }
  if (outcome == 1 && SSL_session_reused(connection) != 1) return refuse("the key was not used");
  is_done_ = outcome == 1;

  std::vector<std::byte> output(BIO_ctrl_pending(SSL_get_wbio(connection)));
  BIO_read(SSL_get_wbio(connection), output.data(), static_cast<int>(output.size()));
  return output;
}

Key Tls::export_key(std::span<const std::byte> context) const {
  std::array<std::byte, Key::kSize> bytes{};
  require(is_done_ && SSL_export_keying_material(connection_.get(), writable(bytes), bytes.size(),
                                                 kExportLabel.data(), kExportLabel.size(),
                                                 octets(context), context.size(), 1) == 1,
          "export a key");
  const Key key(bytes);
  OPENSSL_cleanse(bytes.data(), bytes.size());
  return key;
}

}  // namespace verbena::crypto
