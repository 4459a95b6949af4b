#pragma once

#include <atomic>
#include <deque>
#include <memory>

#include "device/verbs/address_handle.hpp"
#include "device/verbs/completion_queue.hpp"
#include "device/verbs/memory_window.hpp"

namespace verbena::device {

// A posted work request, with all that it pointed to copied.
struct SendRequest {
  [[nodiscard]] bool has(unsigned flag) const { return (flags & flag) != 0; }
  [[nodiscard]] bool is_atomic() const {
    return opcode == IBV_WR_ATOMIC_CMP_AND_SWP || opcode == IBV_WR_ATOMIC_FETCH_AND_ADD;
  }
  [[nodiscard]] bool is_send() const {
    return opcode == IBV_WR_SEND || opcode == IBV_WR_SEND_WITH_IMM ||
           opcode == IBV_WR_SEND_WITH_INV;
  }
  [[nodiscard]] bool fetches() const { return opcode == IBV_WR_RDMA_READ || is_atomic(); }
  [[nodiscard]] bool is_local() const {
    return opcode == IBV_WR_BIND_MW || opcode == IBV_WR_LOCAL_INV;
  }
  [[nodiscard]] SgeList sges() const { return {first_sge, sge_count}; }
  [[nodiscard]] Access access(std::uint32_t domain) const {
    return {domain, fetches() ? kLocalWrite : kLocalRead};
  }
  [[nodiscard]] bool has_immediate() const {
    return opcode == IBV_WR_SEND_WITH_IMM || opcode == IBV_WR_RDMA_WRITE_WITH_IMM;
  }

  // What is wrong with it at this end, if anything.
  [[nodiscard]] ibv_wc_status local_status(std::uint32_t domain) const;
  // Adds its own bytes, as KeyRefs::add does.
  [[nodiscard]] bool add_to(KeyRefs& refs, std::uint32_t domain, std::uint64_t offset = 0,
                            std::uint64_t size = UINT64_MAX) const;

  std::uint64_t id;
  ibv_wr_opcode opcode;
  unsigned flags;
  std::uint64_t length;
  const ibv_sge* first_sge;
  std::uint32_t sge_count;
  std::byte* inline_data;  // Null unless the payload is there.
  std::uint64_t remote_address;
  std::uint32_t rkey;       // Or the Q_Key.
  std::uint32_t immediate;  // In host order; or the key to invalidate.
  std::uint32_t target;     // The XRC receive queue, or a datagram's queue pair.
  std::uint64_t compare_or_add;
  std::uint64_t swap;
  Path path;

  std::uint32_t transport_state;  // Zero when it is posted, and then the transport's own.
};

// Positions count up from `oldest` to `end`, and wrap. The queue pair's mutex guards it.
class SendQueue {
 public:
  SendQueue(ibv_qp_type type, const ibv_qp_cap& capacity, bool signals_all);

  // Why `request` cannot be posted after `ahead` others.
  [[nodiscard]] PostError check(const ibv_send_wr& request, std::uint32_t ahead = 0) const;
  void add(const ibv_send_wr& request);

  [[nodiscard]] std::uint32_t oldest() const { return oldest_; }
  [[nodiscard]] std::uint32_t end() const { return end_; }
  [[nodiscard]] bool is_empty() const { return oldest_ == end_; }
  SendRequest& at(std::uint32_t position) { return requests_[position & mask_]; }
  [[nodiscard]] const MemoryWindow::Bind& oldest_bind() const { return binds_.front(); }

  // Removes the oldest request. Its completion, unless it asked for none and succeeded.
  std::optional<Completion> complete(ibv_wc_status status);
  // No completion queue may still hold one of its completions.
  void clear();

 private:
  [[nodiscard]] PostError check_operation(const ibv_send_wr& request) const;
  void copy_payload(const ibv_send_wr& from, SendRequest& to);

  const ibv_qp_type type_;
  const ibv_qp_cap capacity_;
  const bool signals_all_;
  const std::uint32_t mask_;
  const std::unique_ptr<SendRequest[]> requests_;
  const std::unique_ptr<ibv_sge[]> sges_;
  const std::unique_ptr<std::byte[]> inline_data_;
  std::deque<MemoryWindow::Bind> binds_;
  std::uint32_t oldest_ = 0;
  std::uint32_t end_ = 0;
  std::atomic<std::uint32_t> freed_ = 0;  // Written by whoever polls.
};

}  // namespace verbena::device
