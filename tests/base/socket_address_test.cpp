#include "base/socket_address.hpp"

#include <gtest/gtest.h>

namespace verbena {
namespace {

TEST(SocketAddress, PrintsWhatItParsed) {
  EXPECT_EQ(SocketAddress::parse("192.0.2.1", 80)->text(), "192.0.2.1:80");
  EXPECT_EQ(SocketAddress::parse("2001:db8::1", 65535)->text(), "[2001:db8::1]:65535");
  EXPECT_FALSE(SocketAddress::parse("localhost"));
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
