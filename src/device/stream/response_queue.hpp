#pragma once

#include <deque>
#include <variant>

#include "device/stream/link/link.hpp"

namespace verbena::device {

// What a responder owes its requester, in order. The queue pair's mutex guards it.
class ResponseQueue {
 public:
  struct Read {
    ibv_sge source;
    Access access;
    std::uint64_t sent = 0;
  };
  struct Nak {
    wire::Nak nak;
    std::string cause;
  };
  using Response = std::variant<Read, std::uint64_t, Nak>;

  explicit ResponseQueue(std::uint32_t first_total = 0) : total_(first_total) {}

  void acknowledge() { ++acks_; }
  // A Read or an atomic's result is acknowledged once it has been sent.
  void add(const Response& response) { waiting_.push_back({std::exchange(acks_, 0), response}); }
  // More than an honest requester can cause.
  [[nodiscard]] bool is_overfull() const { return waiting_.size() > 1024; }
  [[nodiscard]] bool is_empty() const { return acks_ == 0 && waiting_.empty(); }
  [[nodiscard]] bool are_all_acks() const { return acks_ != 0 && waiting_.empty(); }
  [[nodiscard]] bool has_more_than_acks() const { return !waiting_.empty(); }
  [[nodiscard]] wire::AckTotal total() const { return {total_}; }

  // Queues what the link has room for. It stops after a Nak, and returns it; a Read whose memory
  // has gone ends in one.
  std::optional<wire::NakCode> send(Link& link);
  // Sends the acknowledgements that wait for nothing else. True if any other response is given up.
  bool abandon(Link& link);

 private:
  struct Waiting {
    std::uint32_t acks_before;
    Response response;
  };

  void send_acks(Link& link, std::uint32_t& count);
  void finish_oldest();

  std::deque<Waiting> waiting_;
  std::uint32_t acks_ = 0;  // After all that waits.
  std::uint32_t total_;
};

}  // namespace verbena::device
