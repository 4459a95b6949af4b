#include "rdma/address.hpp"

#include <gtest/gtest.h>

namespace verbena::rdma {
namespace {

TEST(Address, TakesEachDocumentedForm) {
  for (const auto& [text, host] : {std::pair{"rdma:example:4444", "example"},
                                   {"192.0.2.1:4444", "192.0.2.1"},
                                   {"rdma:[::1]:4444", "::1"},
                                   {"[fe80::1%lo]:4444", "fe80::1%lo"}}) {
    const HostAndPort parsed = parse_address(text).value();
    EXPECT_EQ(parsed.host, host);
    EXPECT_EQ(parsed.port, 4444);
  }
}

TEST(Address, RefusesTheRest) {
  for (const char* text : {"", "rdma:", "rdma:4444", "host", "host:", ":1", "[]:1", "::1:1",
                           "[::1]", "host:65536", "host:-1", "host:1x", "tcp:host:1", "ho\nst:1"}) {
    const Result<HostAndPort> parsed = parse_address(text);
    ASSERT_FALSE(parsed) << text;
    EXPECT_EQ(parsed.error().code, ErrorCode::kInvalidArgument);
  }
}

TEST(Address, ANameResolvesToIpv4First) {
  EXPECT_EQ(resolve("localhost:7").value().front().text(), "127.0.0.1:7");
}

}  // namespace
}  // namespace verbena::rdma
