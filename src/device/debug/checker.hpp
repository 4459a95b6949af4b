#pragma once

#include <deque>
#include <mutex>
#include <string>

#include "device/debug/rnr_waits.hpp"
#include "device/debug/run_record.hpp"
#include "device/verbs/hooks.hpp"

namespace verbena::device {

// Watches one queue pair for VERBENA_CHECK and VERBENA_TRACE, and for the totals of a run.
class Checker final : public CheckHooks {
 public:
  explicit Checker(QueuePair& owner);

  void note_cause(std::string cause) override { cause_ = std::move(cause); }
  void on_posted(std::uint32_t position, const SendRequest& request) override;
  void on_refused(const ibv_send_wr& request, const PostError& failure) override;
  void on_completed(std::uint32_t position, const SendRequest& request,
                    ibv_wc_status status) override;
  void on_receive_posted(const ibv_recv_wr& request) override;
  void on_received(const ibv_wc& completion) override;
  void on_peer_request() override;
  void on_rnr_wait(bool is_first_refusal, Clock::duration waited, Clock::duration timer) override {
    if (checks_) rnr_waits_.note(name_, is_first_refusal, waited, timer);
  }
  void on_state_changed() override;
  void on_destroyed() override { rnr_waits_.report(); }
  void on_polled(std::uint32_t places_freed) override;

 private:
  // The buffer of a SEND that the program must still leave alone.
  struct SendBuffer {
    std::uint32_t position;
    std::uint64_t id;
    std::vector<ibv_sge> sges;
    std::optional<std::size_t> digest;
    bool is_signalled;
    bool is_through = false;
  };

  [[nodiscard]] std::string own_cause(const SendRequest& request, ibv_wc_status status) const;
  [[nodiscard]] std::optional<std::size_t> digest_of(SgeList sges) const;
  void verify_buffers(const std::function<bool(const SendBuffer&)>& is_due);
  [[nodiscard]] std::string span_name(const SendRequest& request) const;
  [[nodiscard]] std::uint64_t span_number(std::uint32_t position) const;

  QueuePair& owner_;  // Its mutex guards this group.
  const std::string name_;
  const bool checks_;
  const bool traces_;
  RunRecord* const record_ = RunRecord::of_this_process();
  std::string cause_;
  std::uint32_t unsignalled_ = 0;  // The latest requests, in a row.
  bool has_explained_full_queue_ = false;
  RnrWaits rnr_waits_;

  std::mutex mutex_;  // Guards the rest, and comes after a completion queue's.
  std::deque<SendBuffer> send_buffers_;
  bool has_explained_change_ = false;
};

}  // namespace verbena::device
