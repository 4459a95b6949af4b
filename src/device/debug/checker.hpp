#pragma once

#include <deque>
#include <memory>
#include <mutex>
#include <string>

#include "device/debug/rnr_waits.hpp"
#include "device/verbs/send_queue.hpp"

namespace verbena::device {

class QueuePair;

// The rule by which the keys refuse this access, with its numbers.
std::string why_refused(SgeList sges, const Access& access);
std::string too_long(std::uint64_t message, std::uint64_t receive);

// Watches one queue pair for VERBENA_CHECK and VERBENA_TRACE. It is called under that queue pair's
// mutex, except where it says otherwise.
class Checker final : public PollObserver {
 public:
  // Null if neither is wanted.
  static std::unique_ptr<Checker> make(QueuePair& owner);
  explicit Checker(QueuePair& owner);

  // The cause of the error completion that comes next.
  void note_cause(std::string cause) { cause_ = std::move(cause); }

  void on_posted(std::uint32_t position, const SendRequest& request);
  void on_refused(const ibv_send_wr& request, const PostError& failure);
  // Before it leaves the queue.
  void on_completed(std::uint32_t position, const SendRequest& request, ibv_wc_status status);
  void on_receive_posted(const ibv_recv_wr& request) const;
  void on_received(const ibv_wc& completion);
  // The peer's answer tells a program that its SENDs are through, as their completions would.
  void on_peer_request();
  void on_state_changed();
  void on_rnr_wait(bool is_first_refusal, Clock::duration waited, Clock::duration timer) {
    if (checks_) rnr_waits_.note(name_, is_first_refusal, waited, timer);
  }
  void on_destroyed() { rnr_waits_.report(); }

  // Under a completion queue's mutex.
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

  QueuePair& owner_;
  const std::string name_;
  const bool checks_;
  const bool traces_;
  std::string cause_;
  std::uint32_t unsignalled_ = 0;  // The latest requests, in a row.
  bool has_explained_full_queue_ = false;
  RnrWaits rnr_waits_;

  std::mutex mutex_;  // Guards the rest, and comes after a completion queue's.
  std::deque<SendBuffer> send_buffers_;
  bool has_explained_change_ = false;
};

}  // namespace verbena::device
