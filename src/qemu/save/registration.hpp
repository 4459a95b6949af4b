#pragma once

#include "qemu/rdma/peer.hpp"
#include "qemu/save/ram_block.hpp"

namespace verbena::qemu {

// Serves what a QEMU source asks about RAM, from a hook in its stream until it closes the window.
Expected<> serve_window(Peer& peer, std::span<RamBlock> ram, bool pin_all, Stats& stats);

}  // namespace verbena::qemu
