#include "rdma/exposure.hpp"

#include <fmt/format.h>

namespace verbena::rdma {

Expected<> check_exposure(const SocketAddress& address, const Options& options, Protocol protocol) {
  if (address.is_loopback() || options.key || options.insecure) return {};
  return fail(
      ErrorCode::kInvalidArgument,
      fmt::format("{} is beyond loopback, where others could read or replace the memory; {}",
                  address.ip_text(),
                  protocol == Protocol::kQemu
                      ? "QEMU can use no key, so give `insecure` on a network that you trust"
                      : "give both ends the same `key`, such as one from `verbena keygen`, or "
                        "`insecure`, which is the only choice with QEMU"));
}

}  // namespace verbena::rdma
