#pragma once

// Guests of an unmodified QEMU, over its own `rdma:` protocol. docs/qemu.md has the recipes.

#include <functional>
#include <string_view>

#include "verbena/options.hpp"

namespace verbena {

// Where `Receiver::receive` puts the guest of a QEMU that migrates to it.
struct QemuFile {
  // Gets an ordinary migration file, written from the descriptor's position on and synced.
  int fd = -1;
  // Called when the file is whole, for instance to give it its name. If QEMU has a return path, it
  // hears of success only afterwards, and a failure here leaves its guest running.
  std::function<Result<>()> keep;
};

// Starts the guest of the migration file `fd` in the QEMU that waits with `-incoming rdma:` at
// `address`, or with `-incoming unix:PATH` if `address` is that. With Mode::kPostcopy the guest
// starts at once, and its memory follows; the other modes send the memory first. The file must not
// change meanwhile. Blocks until the outcome is known, and calls the hooks of `options` on this
// thread; failures are in the report. After postcopy over RDMA it waits, up to the time-out, for
// QEMU to hang up: 7.2 aborts if it is left first. Of `options.steering`, only the bandwidth limit
// applies.
[[nodiscard]] Report send_to_qemu(int fd, std::string_view address,
                                  const SendOptions& options = {});

}  // namespace verbena
