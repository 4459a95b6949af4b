#pragma once

// The local link's socket and shared memory, as a peer without the device handles them.

#include <fcntl.h>
#include <sys/un.h>

#include "base/unique_fd.hpp"
#include "device/stream/link/shared_area.hpp"
#include "device/stream/link/wire.hpp"
#include "device/support.hpp"

namespace conformance {

template <class T>
class SharedFile {
 public:
  SharedFile() {
    must(ftruncate(fd(), sizeof(T)) || fcntl(fd(), F_ADD_SEALS, F_SEAL_SHRINK | F_SEAL_GROW));
    memory_ = mmap(nullptr, sizeof(T), PROT_READ | PROT_WRITE, MAP_SHARED, fd(), 0);
    must(memory_ == MAP_FAILED);
  }
  ~SharedFile() { munmap(memory_, sizeof(T)); }

  [[nodiscard]] int fd() const { return file_.get(); }
  T* operator->() const { return static_cast<T*>(memory_); }

 private:
  verbena::UniqueFd file_{memfd_create("peer", MFD_CLOEXEC | MFD_ALLOW_SEALING)};
  void* memory_;
};

struct LinkMemory {
  static constexpr std::size_t kRing = 64 << 10;
  verbena::device::SharedArea area;
  std::array<std::array<std::byte, kRing>, 2> rings;
};

// Binds or connects to the local name of a port on 127.0.0.1.
inline verbena::UniqueFd local_socket(std::uint16_t port, decltype(::connect) bind_or_connect) {
  sockaddr_un address{.sun_family = AF_UNIX};
  const std::size_t length = ("verbena/" + std::to_string(verbena::device::wire::kOldestVersion) +
                              "/127.0.0.1:" + std::to_string(port))
                                 .copy(address.sun_path + 1, sizeof address.sun_path - 1);
  verbena::UniqueFd result(socket(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0));
  must(!result ||
           bind_or_connect(result.get(), reinterpret_cast<sockaddr*>(&address),
                           static_cast<socklen_t>(offsetof(sockaddr_un, sun_path) + 1 + length)),
       "taking the local name");
  return result;
}

// The device may have hung up already.
inline void offer_memory(int socket, const SharedFile<LinkMemory>& memory) {
  verbena::device::wire::Greeting greeting;
  iovec piece{&greeting, sizeof greeting};
  alignas(cmsghdr) std::array<std::byte, CMSG_SPACE(sizeof(int))> control{};
  const msghdr message{.msg_iov = &piece,
                       .msg_iovlen = 1,
                       .msg_control = control.data(),
                       .msg_controllen = control.size()};
  cmsghdr* rights = CMSG_FIRSTHDR(&message);
  *rights = {CMSG_LEN(sizeof(int)), SOL_SOCKET, SCM_RIGHTS};
  const int file = memory.fd();
  std::memcpy(CMSG_DATA(rights), &file, sizeof file);
  sendmsg(socket, &message, MSG_NOSIGNAL);
}

}  // namespace conformance
