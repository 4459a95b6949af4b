#pragma once

// The ancillary data of sendmsg and recvmsg.

#include <sys/socket.h>

#include <array>
#include <cstddef>
#include <cstring>
#include <optional>

namespace verbena::device::roce {

// It has room for four small values.
class ControlMessages {
 public:
  void add(int level, int type, const auto& value) {
    const cmsghdr header{CMSG_LEN(sizeof value), level, type};
    std::memset(&space_[used_], 0, CMSG_SPACE(sizeof value));
    std::memcpy(&space_[used_], &header, sizeof header);
    std::memcpy(&space_[used_ + CMSG_LEN(0)], &value, sizeof value);
    used_ += CMSG_SPACE(sizeof value);
  }

  void send_with(msghdr& message) {
    message.msg_control = used_ != 0 ? space_.data() : nullptr;
    message.msg_controllen = used_;
  }
  void receive_with(msghdr& message) {
    message.msg_control = space_.data();
    message.msg_controllen = space_.size();
  }

 private:
  alignas(cmsghdr) std::array<std::byte, 4 * CMSG_SPACE(24)> space_;
  std::size_t used_ = 0;
};

template <class T>
std::optional<T> control_value(msghdr& message, int level, int type) {
  for (cmsghdr* it = CMSG_FIRSTHDR(&message); it != nullptr; it = CMSG_NXTHDR(&message, it)) {
    if (it->cmsg_level != level || it->cmsg_type != type || it->cmsg_len < CMSG_LEN(sizeof(T))) {
      continue;
    }
    T value;
    std::memcpy(&value, CMSG_DATA(it), sizeof value);
    return value;
  }
  return std::nullopt;
}

}  // namespace verbena::device::roce
