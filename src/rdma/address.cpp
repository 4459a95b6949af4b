#include "rdma/address.hpp"

#include <netdb.h>

#include <algorithm>
#include <charconv>

#include <fmt/format.h>

#include "base/try.hpp"
#include "rdma/handle.hpp"

namespace verbena::rdma {

Expected<HostAndPort> parse_address(std::string_view text) {
  const auto invalid = [](std::string_view problem) {
    return fail(ErrorCode::kInvalidArgument,
                fmt::format("the address {}; write rdma:HOST:PORT or rdma:[IPv6]:PORT", problem));
  };
  if (std::ranges::any_of(text, [](unsigned char c) { return c <= ' ' || c == 0x7f; })) {
    return invalid("holds a space or a control character");
  }
  constexpr std::string_view kScheme = "rdma:";
  if (text.starts_with(kScheme)) text.remove_prefix(kScheme.size());
  const std::size_t colon = text.rfind(':');
  if (colon == std::string_view::npos || text.ends_with(']')) return invalid("has no port");

  std::string_view host = text.substr(0, colon);
  if (host.starts_with('[') && host.ends_with(']')) {
    host = host.substr(1, host.size() - 2);
  } else if (host.find_first_of(":[]") != std::string_view::npos) {
    return invalid("is malformed");
  }
  if (host.empty()) return invalid("has no host");

  HostAndPort result{.host = std::string(host)};
  const char* end = text.data() + text.size();
  const auto [stop, error] = std::from_chars(text.data() + colon + 1, end, result.port);
  if (error != std::errc() || stop != end) return invalid("needs a port from 0 to 65535");
  return result;
}

Expected<std::vector<SocketAddress>> resolve(std::string_view text) {
  const HostAndPort name = VERBENA_TRY(parse_address(text));
  const addrinfo hints{.ai_socktype = SOCK_STREAM};
  addrinfo* first = nullptr;
  errno = 0;
  const int error = getaddrinfo(name.host.c_str(), nullptr, &hints, &first);
  if (error == EAI_MEMORY) errno = ENOMEM;
  // Without a descriptor for its files, the resolver may say that it does not know the name.
  if (const int cause = errno; error != 0 && is_shortage(cause)) {
    return cannot("resolve " + name.host, cause);
  }
  const Owned<addrinfo, void> list(first, {freeaddrinfo});

  std::vector<SocketAddress> addresses;
  for (const int family : {AF_INET, AF_INET6}) {
    for (const addrinfo* entry = first; entry != nullptr; entry = entry->ai_next) {
      if (entry->ai_family != family) continue;
      addresses.push_back(SocketAddress::from(entry->ai_addr)->with_port(name.port));
    }
  }
  if (addresses.empty()) {
    return fail(ErrorCode::kUnreachable,
                fmt::format("cannot resolve {}: {}; check the name, or give an IP address",
                            name.host, gai_strerror(error)));
  }
  return addresses;
}

}  // namespace verbena::rdma
