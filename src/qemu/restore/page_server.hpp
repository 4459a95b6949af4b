#pragma once

#include <deque>
#include <optional>

#include "qemu/restore/stream_writer.hpp"

namespace verbena::qemu {

// Sends the memory of a guest that is already running: the pages that it waits for first, and the
// rest from where it last asked.
class PageServer {
 public:
  // The token of the PING that stands just before the order to run.
  static constexpr std::uint32_t kDevicesLoaded = 3;

  // `on_running` is called when QEMU has answered that PING.
  PageServer(StreamWriter& stream, std::function<void()> on_running)
      : stream_(stream), on_running_(std::move(on_running)) {}

  // Returns when all is sent, with the end of the stream.
  Expected<> run();
  // Then: whether QEMU says that it has loaded it.
  Expected<bool> await_verdict();

 private:
  struct Place {
    std::size_t block = 0;
    memory::PageRun pages;
  };

  Expected<> listen();
  Expected<> take_reply(Reply kind, View payload);
  Expected<> take_request(Reply kind, View payload);
  // False once there are none left.
  Expected<bool> add_next_pages();
  Expected<> finish();

  StreamWriter& stream_;
  Peer& peer_ = stream_.peer();
  const Outline& outline_ = stream_.guest().outline();
  std::function<void()> on_running_;
  Bytes unread_;  // From the return path.
  std::optional<std::size_t> named_block_;
  std::deque<Place> requests_;
  std::optional<std::uint32_t> verdict_;
  std::size_t block_ = 0;  // This and the next say where the background goes on.
  std::uint64_t page_ = 0;
};

}  // namespace verbena::qemu
