#pragma once

#include <array>
#include <mutex>
#include <vector>

#include "device/verbs/queue_pair.hpp"

namespace verbena::device {

// Collects the requests between ibv_wr_start and ibv_wr_complete. One thread has it meanwhile.
class RequestBuilder {
 public:
  RequestBuilder(std::uint64_t operations, const ibv_qp_cap& capacity)
      : operations_(operations), capacity_(capacity) {}

  void start() {
    mutex_.lock();
    requests_.clear();
    sges_.clear();
    inline_data_.clear();
    failure_ = {};
  }

  ibv_send_wr& add(const ibv_qp_ex& from, ibv_wr_opcode opcode) {
    // The flags that a queue pair asked for are numbered as the opcodes are.
    if ((operations_ >> opcode & 1) == 0)
      failure_ = {EOPNOTSUPP, "an operation is not in send_ops_flags"};
    if (requests_.size() >= capacity_.max_send_wr)
      failure_ = {ENOMEM, "there are more requests than max_send_wr"};
    if (failure_.error != 0) return ignored_;
    return requests_.emplace_back(ibv_send_wr{
        .wr_id = from.wr_id, .opcode = opcode, .send_flags = from.wr_flags & ~IBV_SEND_INLINE});
  }

  ibv_send_wr& current() {
    if (requests_.empty() && failure_.error == 0) {
      failure_ = {EINVAL, "data was set before any operation"};
    }
    return failure_.error != 0 ? ignored_ : requests_.back();
  }

  void set_sges(SgeList sges) {
    ibv_send_wr& request = current();
    if (failure_.error == 0 && (request.num_sge != 0 || sges.size() > kMaxSge)) {
      failure_ = {EINVAL, "a request has data twice, or too many parts"};
    }
    if (failure_.error != 0) return;
    request.num_sge = static_cast<int>(sges.size());
    sges_.insert(sges_.end(), sges.begin(), sges.end());
  }

  void set_inline_data(std::span<const ibv_data_buf> parts) {
    const std::size_t start = inline_data_.size();
    for (const ibv_data_buf& part : parts) {
      if (part.length > capacity_.max_inline_data - (inline_data_.size() - start)) {
        failure_ = {EINVAL, "the inline data is longer than max_inline_data"};
      }
      if (failure_.error != 0) return;
      const auto* bytes = static_cast<const std::byte*>(part.addr);
      inline_data_.insert(inline_data_.end(), bytes, bytes + part.length);
    }
    const ibv_sge sge{start, static_cast<std::uint32_t>(inline_data_.size() - start)};
    set_sges({&sge, 1});
    current().send_flags |= IBV_SEND_INLINE;
  }

  int complete(QueuePair& queue_pair) {
    const std::scoped_lock lock(std::adopt_lock, mutex_);
    if (failure_.error != 0)
      refuse(failure_.error, concat(queue_pair.name(), ": ", failure_.reason));
    // Only now have the vectors stopped moving.
    ibv_sge* sge = sges_.data();
    for (ibv_send_wr& request : requests_) {
      request.sg_list = std::exchange(sge, sge + request.num_sge);
      if ((request.send_flags & IBV_SEND_INLINE) != 0) {
        request.sg_list->addr += reinterpret_cast<std::uintptr_t>(inline_data_.data());
      }
    }
    return queue_pair.post_all_or_none(requests_);
  }

  void fail(int error) { failure_ = {error, "an earlier call was refused"}; }
  void abort() { mutex_.unlock(); }

 private:
  const std::uint64_t operations_;
  const ibv_qp_cap capacity_;
  std::mutex mutex_;
  std::vector<ibv_send_wr> requests_;
  std::vector<ibv_sge> sges_;
  std::vector<std::byte> inline_data_;
  ibv_send_wr ignored_{};
  PostError failure_;
};

}  // namespace verbena::device
