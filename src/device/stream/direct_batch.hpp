#pragma once

#include "device/stream/transport.hpp"

namespace verbena::device {

// A long copy stops this often, to let a deregistration through.
inline constexpr std::uint64_t kDirectStep = 8 << 20;

// Neighbouring WRITEs, or READs, that one system call carries out.
class DirectBatch {
 public:
  // XRC has neither: only the target knows which process and domain a request is for.
  static bool suits(const SendRequest& request, const QueuePair& owner, const QpLink& qp_link) {
    return (request.opcode == IBV_WR_RDMA_WRITE || request.opcode == IBV_WR_RDMA_READ) &&
           is_open_to(request, owner, qp_link) && qp_link.direct->is_usable();
  }
  // Whether the responder may fetch the request's payload by itself.
  static bool may_lend(const SendRequest& request, const QueuePair& owner, const QpLink& qp_link) {
    return is_open_to(request, owner, qp_link) && qp_link.direct->peer_reads_directly();
  }

  DirectBatch(const QueuePair& owner, QpLink& qp_link) : owner_(owner), qp_link_(qp_link) {}

  // False if it does not fit, or is not allowed.
  bool add(const SendRequest& request) {
    if (!suits(request, owner_, qp_link_) || (opcode_ && *opcode_ != request.opcode)) return false;
    if (size_ + request.length > kDirectStep || local_.room() < request.sge_count + 2) {
      return false;
    }
    // A long one goes alone, so that two cores can share it.
    if (size_ != 0 && (request.length >= DirectAccess::kSharedCopy || is_one_long_request())) {
      return false;
    }
    const bool has_room = request.opcode == IBV_WR_RDMA_WRITE
                              ? remote_.count() < WriteSlot::kCapacity
                              : remote_.room() != 0;
    return has_room && add_part(request, 0, request.length);
  }

  bool copy() {
    using enum DirectAccess::Direction;
    qp_link_.note_direct_copy(size_of(local_.pieces()));
    return qp_link_.direct->copy(opcode_ == IBV_WR_RDMA_READ ? kRead : kWrite, local_.pieces(),
                                 remote_, remote_.count() == 1);
  }

  // For a request that an empty batch would not take.
  bool copy_in_steps(const SendRequest& request) {
    if (request.length <= kDirectStep) return false;
    for (std::uint64_t done = 0; done < request.length; done += kDirectStep) {
      local_.truncate(0);
      remote_.truncate(0);
      if (!add_part(request, done, std::min(kDirectStep, request.length - done)) || !copy()) {
        return false;
      }
    }
    return true;
  }

 private:
  static bool is_open_to(const SendRequest& request, const QueuePair& owner,
                         const QpLink& qp_link) {
    return qp_link.direct && (request.transport_state & kAvoidsDirectCopy) == 0 &&
           owner.setup().type != IBV_QPT_XRC_SEND;
  }

  [[nodiscard]] bool is_one_long_request() const {
    return remote_.count() == 1 && size_ >= DirectAccess::kSharedCopy;
  }

  bool add_part(const SendRequest& request, std::uint64_t offset, std::uint64_t size) {
    const bool writes = request.opcode == IBV_WR_RDMA_WRITE;
    const std::uint32_t domain = owner_.setup().domain;
    const ibv_sge target{request.remote_address, static_cast<std::uint32_t>(request.length),
                         request.rkey};
    // The kernel copies piece after piece, so a WRITE's last byte, on its own, lands last.
    const std::uint64_t tail = writes && size > 1 ? 1 : 0;
    const std::size_t before = local_.pieces().size();
    if (!request.add_to(local_, domain, offset, size - tail) ||
        (tail != 0 && !request.add_to(local_, domain, offset + size - tail, tail)) ||
        !qp_link_.direct->add(remote_, {&target, 1},
                              writes ? IBV_ACCESS_REMOTE_WRITE : IBV_ACCESS_REMOTE_READ, offset,
                              size)) {
      local_.truncate(before);
      return false;
    }
    opcode_ = request.opcode;
    size_ += size;
    return true;
  }

  const QueuePair& owner_;
  QpLink& qp_link_;
  std::optional<ibv_wr_opcode> opcode_;
  std::uint64_t size_ = 0;
  KeyRefs local_;
  DirectAccess::Batch remote_;
};

}  // namespace verbena::device
