#pragma once

// One end of a TCP link, whose frames the test writes itself.

#include "base/unique_fd.hpp"
#include "device/ids.hpp"
#include "device/stream/link/wire.hpp"

namespace conformance {

namespace wire = verbena::device::wire;

class RawPeer {
 public:
  explicit RawPeer(std::uint32_t port) {
    Address address(static_cast<std::uint16_t>(port));
    must(::connect(fd_, address.get(), sizeof(sockaddr_in)), "connect");
  }
  // Takes the next link that the device dials.
  explicit RawPeer(const verbena::UniqueFd& listener)
      : fd_(is_readable(listener.get()) ? accept(listener.get(), nullptr, nullptr) : -1) {
    must(fd_ < 0, "accept");
  }
  RawPeer(const RawPeer&) = delete;
  RawPeer& operator=(const RawPeer&) = delete;
  ~RawPeer() { close(fd_); }

  void send_bytes(const void* bytes, std::size_t size) const {
    send(fd_, bytes, size, MSG_NOSIGNAL);
  }

  template <class Message>
  void send_frame(wire::Kind kind, const Message& message, const Data& more = {}) const {
    const auto header = wire::Header::of(kind, wire::bytes_of(message).size() + more.size());
    send_bytes(&header, sizeof header);
    send_bytes(&message, sizeof message);
    send_bytes(more.data(), more.size());
  }

  // The next frame must be of this kind, and start with a Message.
  template <class Message>
  Message expect_frame(wire::Kind kind) const {
    const auto header = first_in<wire::Header>(receive(sizeof(wire::Header)));
    must(header.kind() != kind, "reading a frame of the expected kind");
    return first_in<Message>(receive(header.size()));
  }

  // All that the device says before it closes the link.
  [[nodiscard]] Data read_to_end(bool closes_first) const {
    if (closes_first) shutdown(fd_, SHUT_WR);
    Data all;
    for (Data part(64 << 10);;) {
      must(!is_readable(fd_, 5s), "waiting for the link to close");
      const ssize_t size = recv(fd_, part.data(), part.size(), 0);
      if (size <= 0) return all;
      all.insert(all.end(), part.begin(), part.begin() + size);
    }
  }

 private:
  [[nodiscard]] Data receive(std::size_t size) const {
    Data data(size);
    must(!is_readable(fd_) || recv(fd_, data.data(), size, MSG_WAITALL) != std::ssize(data),
         "reading from the link");
    return data;
  }

  template <class Message>
  static Message first_in(const Data& data) {
    auto bytes = std::as_bytes(std::span(data));
    return wire::take<Message>(bytes).value();
  }

  int fd_ = socket(AF_INET, SOCK_STREAM | SOCK_CLOEXEC, 0);
};

}  // namespace conformance
