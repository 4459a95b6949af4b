#pragma once

#include <memory>
#include <optional>
#include <vector>

#include "device/stream/deferred_placement.hpp"
#include "device/stream/qpn_table.hpp"
#include "device/stream/response_queue.hpp"
#include "device/stream/transport.hpp"
#include "device/verbs/device.hpp"

namespace verbena::device {

// Carries out the requests that reach a connected queue pair. This is where a peer's keys and
// ranges are enforced.
class Responder {
 public:
  enum class Verdict { kHandled, kMalformed, kForAnotherProcess };

  Responder(QueuePair& owner, QpnTable& numbers) : owner_(owner), numbers_(numbers) {}

  void set_qp_link(std::shared_ptr<QpLink> qp_link);
  [[nodiscard]] const std::shared_ptr<QpLink>& qp_link() const { return qp_link_; }
  // What the peer's requests may do now.
  [[nodiscard]] std::uint32_t rights() const;
  // As a wire::Nak gives it.
  [[nodiscard]] std::uint8_t rnr_timer() const;

  Verdict on_request(const wire::Request& request, Bytes rest);
  // Both return false if the peer has broken the protocol.
  bool on_request_data(Input& input);
  bool on_request_end(Bytes rest);
  void refuse_request(wire::NakCode nak_code, const std::string& cause = {});
  // Sends the answers, and then shows the program what has arrived.
  void settle();
  [[nodiscard]] bool has_responses_waiting() const { return responses_.has_more_than_acks(); }
  // The program has had its chance to reply.
  void push_held();
  // Lets the acknowledgements that its own link holds back travel on this one.
  void acknowledge_across(Link& link);
  [[nodiscard]] wire::AckTotal ack_total() const { return responses_.total(); }
  void halt();
  void reset() { deferred_placement_.clear(); }

 private:
  // A SEND or WRITE whose payload is arriving.
  struct Incoming {
    wire::Request request;
    ibv_sge target;  // A WRITE's.
    Access access;
    std::uint64_t placed = 0;

    [[nodiscard]] bool is_write() const { return request.operation == wire::Operation::kWrite; }
    [[nodiscard]] std::uint64_t left() const { return request.length.value() - placed; }
  };

  [[nodiscard]] bool is_reliable() const { return owner_.setup().type != IBV_QPT_UC; }
  [[nodiscard]] Access remote_access(std::uint32_t right) const;
  [[nodiscard]] CompletionQueue& receive_cq() const;
  [[nodiscard]] SgeList destination() const;
  bool find_xrc_queue(std::uint32_t number);

  bool start_fetch(const wire::Request& request, Bytes rest);
  bool start_payload(const wire::Request& request, Bytes rest);
  bool prepare_destination();
  bool place_last(Bytes payload);
  bool is_still_mapped(const iovec& piece);
  bool fetch_references(Bytes rest);
  void finish_payload();
  void fail_destination();
  void fail_receive(ibv_wc_status status, const std::string& cause);
  void refuse_key(const std::string& cause);
  bool hold_receive();
  bool find_receive();
  void complete_receive(ibv_wc_status status);
  void drop_unreliable();
  bool show_life();
  void review_dialogue();
  void publish();

  QueuePair& owner_;
  QpnTable& numbers_;
  std::shared_ptr<QpLink> qp_link_;
  ResponseQueue responses_;
  bool is_ignoring_ = false;  // Until a request restarts.
  bool is_failing_ = false;   // Once its Nak has been sent.
  bool has_failed_receive_ = false;
  bool has_seen_request_ = false;
  bool has_replied_ = false;  // This end has sent a request since it last acknowledged a WRITE.
  std::optional<Incoming> incoming_;
  std::uintptr_t mapped_from_ = 0;  // What has been found writable since the last `settle`.
  std::uintptr_t mapped_to_ = 0;
  Clock::time_point last_sign_of_life_;
  const Clock::duration grace_ = Device::instance().settings().rnr_grace;
  std::optional<Clock::time_point> held_until_;  // While a request finds no receive.
  DeferredPlacement deferred_placement_;

  std::shared_ptr<SharedReceiveQueue> xrc_queue_;  // The current request's.
  // A receive that an abandoned message took is kept for the next.
  Receive receive_;
  bool holds_receive_ = false;
  // They wait for their acknowledgements to be handed over, since the program may exit on seeing
  // them.
  std::vector<Completion> completions_;
};

}  // namespace verbena::device
