#include "base/socket_address.hpp"

#include <net/if.h>

#include <gtest/gtest.h>

namespace verbena {
namespace {

TEST(SocketAddress, PrintsWhatItParsed) {
  EXPECT_EQ(SocketAddress::parse("192.0.2.1", 80)->text(), "192.0.2.1:80");
  EXPECT_EQ(SocketAddress::parse("2001:db8::1", 65535)->text(), "[2001:db8::1]:65535");
  EXPECT_FALSE(SocketAddress::parse("localhost"));
}

TEST(SocketAddress, PrintsTheScopeOfALinkLocalAddress) {
  const auto scoped = [](const std::string& ip, std::uint32_t scope) {
    const sockaddr_in6 address{.sin6_family = AF_INET6,
                               .sin6_addr = SocketAddress::parse(ip)->as_ipv6(),
                               .sin6_scope_id = scope};
    return SocketAddress::from(reinterpret_cast<const sockaddr*>(&address))->with_port(80);
  };
  const unsigned loopback = if_nametoindex("lo");
  EXPECT_EQ(scoped("fe80::1", loopback).text(), "[fe80::1%lo]:80");
  EXPECT_EQ(scoped("fe80::1", loopback).ip_text(), "fe80::1%lo");
  EXPECT_EQ(scoped("fe80::1", 1).numeric_text(), "[fe80::1%1]:80");
  EXPECT_EQ(scoped("fe80::1", INT32_MAX).text(), "[fe80::1%2147483647]:80");
  EXPECT_EQ(scoped("fe80::1", 0).text(), "[fe80::1]:80");
  EXPECT_EQ(scoped("2001:db8::1", loopback).text(), "[2001:db8::1]:80");
}

TEST(SocketAddress, TreatsMappedIpv4AsIpv4) {
  const SocketAddress mapped = *SocketAddress::parse("::ffff:127.0.0.9");
  EXPECT_EQ(mapped.family(), AF_INET);
  EXPECT_TRUE(mapped.is_loopback());
  EXPECT_TRUE(SocketAddress::from_ipv6(mapped.as_ipv6()).has_same_ip(mapped));
}

TEST(SocketAddress, KnowsTheSpecialAddressesOfBothFamilies) {
  for (const int family : {AF_INET, AF_INET6}) {
    EXPECT_TRUE(SocketAddress::any(family).is_any());
    EXPECT_FALSE(SocketAddress::loopback(family).is_any());
    EXPECT_TRUE(SocketAddress::loopback(family).is_loopback());
  }
  EXPECT_TRUE(SocketAddress::parse("239.1.1.1")->is_multicast());
  EXPECT_FALSE(SocketAddress::parse("2001:db8::1")->is_multicast());
}

}  // namespace
}  // namespace verbena
