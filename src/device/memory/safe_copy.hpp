#pragma once

#include <memory>

#include "device/memory/pieces.hpp"

namespace verbena::device {

// Copies out of registered memory for a peer. The program may unmap or protect that memory at any
// moment, which an adapter would not notice, so the kernel does the copy and nothing faults.
// One thread at a time uses it.
class SafeCopy {
 public:
  explicit SafeCopy(bool may_call_process_vm) : may_call_process_vm_(may_call_process_vm) {}

  // Fills `to` from the front of `from`. False if some of that cannot be read.
  [[nodiscard]] bool operator()(Pieces from, Pieces to);

 private:
  class Scratch;
  bool through_scratch(Pieces from, Pieces to);

  bool may_call_process_vm_;
  std::shared_ptr<Scratch> scratch_;  // Only where process_vm_readv may not be used.
};

}  // namespace verbena::device
