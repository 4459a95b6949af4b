#pragma once

#include "device/memory/safe_copy.hpp"
#include "device/roce/protocol/responder.hpp"
#include "device/roce/transport.hpp"
#include "device/verbs/device.hpp"

namespace verbena::device::roce {

// Gives a responder its queue pair's memory and receives. This is where a peer's keys and ranges
// are enforced. The queue pair's mutex guards it.
class RequestTarget final : public Responder::Owner {
 public:
  using Verdict = Responder::Verdict;

  RequestTarget(QueuePair& owner, Outbox& outbox, NumberTable& numbers)
      : owner_(owner), outbox_(outbox), numbers_(numbers) {}

  Verdict admit(const Packet& first) override;
  Verdict find_receive(std::uint64_t bytes) override;
  Verdict place(const Packet& first, std::uint64_t offset, Bytes bytes) override;
  Verdict finish(const Packet& last, std::uint64_t length) override;
  Verdict apply(const Packet& atomic, std::uint64_t& original) override;
  void send(const Packet& packet) override { outbox_.add(packet, fate_of(owner_, packet)); }
  bool send(std::span<const Packet> packets, const Packet& read, std::uint64_t offset) override;
  void fail(Verdict verdict) override { failure_ = verdict; }

  // Shows the program what has arrived, and stops the queue pair if it must. The acknowledgements
  // must have left, since the program may exit on seeing a completion.
  void publish();
  void halt();

 private:
  [[nodiscard]] Access access_for(std::uint32_t right) const;
  [[nodiscard]] CompletionQueue& receive_cq() const;
  bool find_xrc_queue(std::uint32_t number);
  bool hold_receive();
  bool is_still_mapped(const iovec& piece, std::uint64_t rest_of_write);
  void complete_receive(ibv_wc_status status);
  Verdict refuse_request(Verdict verdict, const std::string& cause);
  Verdict refuse_key(const Packet& packet, const std::string& cause);
  Verdict fail_receive(ibv_wc_status status, const std::string& cause);
  void deliver_completions();

  QueuePair& owner_;
  Outbox& outbox_;
  NumberTable& numbers_;
  SafeCopy safe_copy_{Device::instance().settings().allows_direct_copy};

  std::shared_ptr<SharedReceiveQueue> xrc_queue_;  // The current request's.
  Receive receive_;                                // One that an abandoned message took is kept.
  bool holds_receive_ = false;
  std::vector<Completion> completions_;
  std::span<std::byte> mapped_;  // As the kernel has said since the last `publish`.
  std::optional<Verdict> failure_;
  bool has_failed_receive_ = false;
  bool has_seen_request_ = false;
};

}  // namespace verbena::device::roce
