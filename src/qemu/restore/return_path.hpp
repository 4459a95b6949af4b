#pragma once

#include <deque>
#include <optional>

#include "memory/pages.hpp"
#include "qemu/format/stream.hpp"
#include "qemu/restore/transport.hpp"

namespace verbena::qemu {

// What a QEMU destination says back.
class ReturnPath {
 public:
  struct Request {
    std::size_t block = 0;
    memory::PageRun pages;
  };

  ReturnPath(Transport& transport, const Outline& outline)
      : transport_(transport), outline_(outline) {}

  // Takes what has come, without waiting for more.
  Expected<> listen();
  // The pages that the guest is waiting for.
  [[nodiscard]] std::deque<Request>& requests() { return requests_; }
  [[nodiscard]] bool has_answered(std::uint32_t ping) const { return last_pong_ == ping; }
  // A verdict before the end of the stream is a failure, whatever it says.
  [[nodiscard]] Expected<> check_no_verdict() const;

  Expected<> await_answer(std::uint32_t ping);
  // Whether QEMU says that it has loaded the whole stream.
  Expected<bool> await_verdict();

 private:
  Expected<> listen_until(const std::function<bool()>& has_heard);
  Expected<> take_reply(Reply kind, View payload);
  Expected<> take_request(Reply kind, View payload);

  Transport& transport_;
  const Outline& outline_;
  Bytes unread_;
  std::optional<std::size_t> named_block_;
  std::deque<Request> requests_;
  std::optional<std::uint32_t> last_pong_;
  std::optional<std::uint32_t> verdict_;
};

}  // namespace verbena::qemu
