#include "verbena/key.hpp"

#include <fcntl.h>
#include <openssl/crypto.h>
#include <unistd.h>

#include <algorithm>
#include <charconv>

#include "base/system_error.hpp"
#include "base/unique_fd.hpp"

namespace verbena {
namespace {

// The digit is the format's version.
constexpr std::string_view kKeyPrefix = "verbena-key-1:";
constexpr std::size_t kLongestKeyFile = 4096;

// Scratch space for a secret.
template <class T, std::size_t Size>
struct Wiped : std::array<T, Size> {
  Wiped() = default;
  Wiped(const Wiped&) = delete;
  Wiped& operator=(const Wiped&) = delete;
  ~Wiped() { OPENSSL_cleanse(this->data(), Size); }
};

// A key's text is ASCII, so UTF-16, as some editors and shells write it, only adds zero bytes.
std::string_view plain_text(std::string_view text, std::span<char> space) {
  if (text.starts_with("\xef\xbb\xbf")) text.remove_prefix(3);
  if (text.starts_with("\xff\xfe") || text.starts_with("\xfe\xff")) {
    text = {space.data(), std::ranges::remove_copy(text.substr(2), space.data(), '\0').out};
  }
  constexpr std::string_view kWhiteSpace = " \t\r\n";
  text.remove_prefix(std::min(text.size(), text.find_first_not_of(kWhiteSpace)));
  return text.substr(0, text.find_last_not_of(kWhiteSpace) + 1);
}

}  // namespace

Key::Key(std::span<const std::byte, kSize> bytes) { std::ranges::copy(bytes, bytes_.begin()); }

Key::~Key() { OPENSSL_cleanse(bytes_.data(), bytes_.size()); }

Result<Key> Key::generate() {
  Wiped<std::byte, kSize> bytes;
  if (getentropy(bytes.data(), kSize) == 0) return Key(bytes);
  return fail(ErrorCode::kSystem, "cannot get random bytes: " + error_text());
}

// The message never quotes the text: it may be another secret.
Result<Key> Key::parse(std::string_view text) {
  const auto no_key = [](const std::string& why) {
    return fail(ErrorCode::kInvalidArgument,
                "not a key: " + why + "; make one with `verbena keygen`, and copy it whole");
  };
  if (text.size() > kLongestKeyFile) return no_key("it is too long");
  Wiped<char, kLongestKeyFile> space;
  text = plain_text(text, space);
  if (!text.starts_with(kKeyPrefix))
    return no_key("it does not start with " + std::string(kKeyPrefix));
  text.remove_prefix(kKeyPrefix.size());

  Wiped<std::byte, kSize> bytes;
  bool is_sound = text.size() == 2 * kSize;
  for (std::size_t i = 0; is_sound && i < kSize; ++i) {
    unsigned char value = 0;
    const char* const pair = text.data() + 2 * i;
    is_sound = std::from_chars(pair, pair + 2, value, 16).ptr == pair + 2;
    bytes[i] = std::byte{value};
  }
  if (!is_sound) return no_key("it does not end in 64 hexadecimal digits");
  return Key(bytes);
}

Result<Key> Key::load(const std::string& path) {
  const UniqueFd file(open(path.c_str(), O_RDONLY | O_CLOEXEC | O_NOCTTY));
  Wiped<char, kLongestKeyFile + 1> text;
  std::size_t size = 0;
  ssize_t got = file ? 1 : -1;
  while (got > 0 && size < text.size()) {
    got = TEMP_FAILURE_RETRY(read(file.get(), text.data() + size, text.size() - size));
    size += std::max<ssize_t>(got, 0);
  }
  if (got < 0) {
    const int error = errno;
    return fail(is_shortage(error) ? ErrorCode::kSystem : ErrorCode::kInvalidArgument,
                "cannot read the key file " + path + ": " + error_text(error));
  }
  Result<Key> key = parse({text.data(), size});
  if (!key) key.error().message.insert(0, path + " is ");
  return key;
}

std::string Key::text() const {
  constexpr std::string_view kDigits = "0123456789abcdef";
  std::string text;
  text.reserve(kKeyPrefix.size() + 2 * kSize);  // So that growing leaves no copy behind.
  text += kKeyPrefix;
  for (const std::byte byte : bytes_) {
    text += kDigits[std::to_integer<int>(byte) / 16];
    text += kDigits[std::to_integer<int>(byte) % 16];
  }
  return text;
}

}  // namespace verbena
