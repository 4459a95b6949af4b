#pragma once

#include <array>
#include <memory>

#include "device/memory/key_refs.hpp"
#include "device/os/diagnostics.hpp"

namespace verbena::device {

struct Receive {
  [[nodiscard]] SgeList sges() const { return {storage.data(), sge_count}; }

  std::uint64_t id;
  std::uint32_t sge_count;
  std::array<ibv_sge, kMaxSge> storage;
};

// Posted receives, oldest first. Its owner's lock guards it.
class ReceiveQueue {
 public:
  ReceiveQueue(std::uint32_t depth, std::uint32_t max_sge)
      : depth_(depth),
        max_sge_(max_sge),
        heads_(std::make_unique_for_overwrite<Head[]>(depth)),
        sges_(std::make_unique_for_overwrite<ibv_sge[]>(std::size_t{depth} * max_sge)) {}

  PostError post(const ibv_recv_wr& request) {
    if (static_cast<std::uint32_t>(request.num_sge) > max_sge_) {
      return {EINVAL, "num_sge is above the queue's"};
    }
    if (request.num_sge != 0 && request.sg_list == nullptr) return {EINVAL, "sg_list is null"};
    if (count_ == depth_) return {ENOMEM, "the queue is full"};
    const std::size_t place = (first_ + count_++) % depth_;
    heads_[place] = {request.wr_id, static_cast<std::uint32_t>(request.num_sge)};
    std::copy_n(request.sg_list, request.num_sge, sges_.get() + place * max_sge_);
    return {};
  }

  // Returns the error.
  int explain_refused(std::string_view call, std::string_view owner, const ibv_recv_wr& request,
                      const PostError& failure) const {
    explain(call, " gives ", error_name(failure.error), ": ", owner, ": wr_id ", request.wr_id,
            ": ", failure.reason, " (", count_, " of ", depth_, " posted, num_sge ",
            request.num_sge, " of ", max_sge_, ")");
    return failure.error;
  }

  // One that is smaller than `least_size` stays posted, though `into` shows it.
  bool take(Receive& into, std::uint64_t least_size = 0) {
    if (count_ == 0) return false;
    into.id = heads_[first_].id;
    into.sge_count = heads_[first_].sge_count;
    std::copy_n(sges_.get() + std::size_t{first_} * max_sge_, into.sge_count, into.storage.data());
    if (least_size != 0 && size_of(into.sges()) < least_size) return false;
    if (++first_ == depth_) first_ = 0;
    --count_;
    return true;
  }

  // No less than `count`.
  void set_depth(std::uint32_t depth) {
    ReceiveQueue other(depth, max_sge_);
    for (Receive receive; take(receive);) {
      other.post(
          {receive.id, nullptr, receive.storage.data(), static_cast<int>(receive.sge_count)});
    }
    *this = std::move(other);
  }

  void clear() { count_ = 0; }
  [[nodiscard]] std::uint32_t count() const { return count_; }
  [[nodiscard]] std::uint32_t depth() const { return depth_; }
  [[nodiscard]] std::uint32_t max_sge() const { return max_sge_; }

 private:
  struct Head {
    std::uint64_t id;
    std::uint32_t sge_count;
  };

  std::uint32_t depth_;
  std::uint32_t max_sge_;
  std::unique_ptr<Head[]> heads_;
  std::unique_ptr<ibv_sge[]> sges_;
  std::uint32_t first_ = 0;
  std::uint32_t count_ = 0;
};

// Posts a list of either kind until one is refused, and says which.
template <class Request>
int post_each(Request* request, Request** refused, auto post) {
  for (; request != nullptr; request = request->next) {
    if (const int error = post(*request); error != 0) {
      if (refused != nullptr) *refused = request;
      return error;
    }
  }
  return 0;
}

}  // namespace verbena::device
