#pragma once

#include "qemu/restore/return_path.hpp"
#include "qemu/restore/stream_writer.hpp"

namespace verbena::qemu {

// Sends the memory of a guest that is already running: the pages that it waits for first, and the
// rest from where it last asked.
class PageServer {
 public:
  // The token of the PING that stands just before the order to run.
  static constexpr std::uint32_t kDevicesLoaded = 3;

  // `on_running` is called when QEMU has answered that PING.
  PageServer(StreamWriter& stream, ReturnPath& replies, std::function<void()> on_running)
      : stream_(stream), replies_(replies), on_running_(std::move(on_running)) {}

  // Returns when all is sent, with the end of the stream.
  Expected<> run();
  // Then: whether QEMU says that it has loaded it.
  Expected<bool> await_verdict();

 private:
  void note_running();
  // False once there are none left.
  Expected<bool> add_next_pages();
  Expected<> finish();

  StreamWriter& stream_;
  ReturnPath& replies_;
  const Outline& outline_ = stream_.guest().outline();
  std::function<void()> on_running_;
  std::size_t block_ = 0;  // This and the next say where the background goes on.
  std::uint64_t page_ = 0;
};

}  // namespace verbena::qemu
