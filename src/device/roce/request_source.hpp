#pragma once

#include "device/roce/protocol/requester.hpp"
#include "device/roce/transport.hpp"

namespace verbena::device::roce {

// Gives a requester its queue pair's send queue and memory. The queue pair's mutex guards it.
class RequestSource final : public Requester::Owner {
 public:
  RequestSource(QueuePair& owner, Outbox& outbox) : owner_(owner), outbox_(outbox) {}

  SendGate admit(std::uint32_t index) override {
    SendQueue& queue = owner_.sends();
    const std::uint32_t position = queue.oldest() + index;
    if (owner_.state() != IBV_QPS_RTS || position == queue.end()) return {SendGate::kWait};
    const SendRequest& next = queue.at(position);
    const ibv_wc_status status = next.local_status(domain());
    if (!next.is_local() && status == IBV_WC_SUCCESS) return owner_.gate_send(position, index == 0);
    if (index != 0) return {SendGate::kWait};
    return {SendGate::kComplete, next.is_local() ? owner_.carry_out_oldest_locally() : status};
  }

  const SendRequest& request(std::uint32_t index) override {
    return owner_.sends().at(owner_.sends().oldest() + index);
  }

  // The bytes are copied, because the program may change them and the ICRC must still fit.
  bool send(const Packet& packet, const SendRequest& request, std::uint64_t offset) override {
    const PacketFate fate = fate_of(owner_, packet);
    const std::span<std::byte> payload = outbox_.add(packet, fate);
    if (payload.empty()) return true;
    KeyRefs refs;
    const bool is_there = request.add_to(refs, domain(), offset, payload.size());
    is_there ? void(gather(refs.pieces(), payload)) : outbox_.take_back(1);
    return is_there;
  }

  bool place(const SendRequest& request, std::uint64_t offset, Bytes bytes) override {
    KeyRefs refs;
    if (!request.add_to(refs, domain(), offset, bytes.size())) return false;
    scatter(bytes, refs.pieces());
    return true;
  }

  void complete(ibv_wc_status status) override {
    // Nothing acknowledges it, and the program may exit as soon as it sees the completion.
    if (owner_.setup().type == IBV_QPT_UC) outbox_.flush();
    owner_.complete_send(status);
  }

  void on_retransmission(std::uint32_t psn, const char* cause) override {
    if (is_tracing()) trace_retransmission(owner_.number(), concat("from PSN ", psn, ": ", cause));
  }

  void on_rnr_wait(bool is_first, Duration waited, Duration timer) override {
    owner_.note_rnr_wait(is_first, waited, timer);
  }

 private:
  [[nodiscard]] std::uint32_t domain() const { return owner_.setup().domain; }

  QueuePair& owner_;
  Outbox& outbox_;
};

}  // namespace verbena::device::roce
