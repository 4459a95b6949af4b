#pragma once

#include <atomic>

#include "device/os/descriptors.hpp"
#include "device/roce/protocol/icrc.hpp"

namespace verbena::device::roce {

// The file of VERBENA_PCAP. Every process appends each packet with one write, so nothing is lost to
// a kill. The IP and UDP headers are rebuilt, since a socket does not show them. Any thread may use
// it, under any lock.
class Capture {
 public:
  // Null if there is none.
  static Capture* instance() {
    auto& capture = per_process<Capture>();
    return capture.is_open_.load(std::memory_order_relaxed) ? &capture : nullptr;
  }
  Capture();

  // Tells one file from another. It is zero for none.
  using FileId = std::array<std::uint64_t, 2>;
  static FileId file_id() { return per_process<Capture>().file_id_; }

  // Tells all the file's writers that what comes from there is recorded as it is sent.
  void add_sender(const Gid& address, std::uint16_t port);
  void sent(const Envelope& envelope, Bytes packet);
  void received(const Envelope& envelope, Bytes packet);

 private:
  void append(Bytes record);

  PrivateFd file_;
  PrivateFd locks_;  // A lock does not show to the descriptor that holds it.
  FileId file_id_{};
  std::atomic<bool> is_open_ = false;
};

}  // namespace verbena::device::roce
