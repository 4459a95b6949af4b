#pragma once

// What `virsh save` puts before QEMU's stream: a header, and then the domain's XML with a cookie.

#include "errors/failure.hpp"
#include "qemu/format/bytes.hpp"

namespace verbena::cli {

constexpr std::size_t kLibvirtHeaderSize = 92;

bool is_libvirt(qemu::View start);
// How far from the start of the header QEMU's stream begins, which may be compressed.
Expected<std::uint64_t> libvirt_prefix_size(qemu::View header);

}  // namespace verbena::cli
