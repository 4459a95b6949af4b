#pragma once

#include <cstdint>
#include <memory>
#include <optional>

#include "base/socket_address.hpp"
#include "device/memory/pieces.hpp"
#include "device/os/reactor.hpp"

namespace verbena::device {

class DirectAccess;

// No bytes and no error: try again when woken.
struct Transfer {
  std::size_t bytes = 0;
  int error = 0;  // EFAULT blames the memory; any other ends the stream.
};

// Whose memory a transfer touches. The program's may have been unmapped.
enum class Memory { kOwn, kProgram };

// A non-blocking byte stream. One thread may read while another writes.
class ByteStream {
 public:
  virtual ~ByteStream() = default;

  virtual Transfer read(Pieces into, Memory memory) = 0;
  virtual Transfer write(Pieces from, Memory memory) = 0;
  // Hands bytes over without yet paying to send them. The peer gets them with the next `write`, on
  // `push`, or a little later, even if this process is stopped, or ends with no input unread.
  virtual Transfer write_held(Pieces from) { return write(from, Memory::kOwn); }
  virtual void push() {}

  // A stream in memory saves a copy at each end. `append` takes that many bytes if `has_room_for`
  // has said so, and the peer gets them with the next `write` or `push`, or sooner.
  [[nodiscard]] virtual bool has_room_for(std::size_t /*size*/) { return false; }
  virtual void append(Bytes /*bytes*/) {}
  // Some of what `read` would give, where it lies. The peer may change it until it is consumed.
  [[nodiscard]] virtual Bytes peek() const { return {}; }
  virtual void consume(std::size_t /*size*/) {}

  [[nodiscard]] virtual int fd() const = 0;
  // The events to watch `fd` for, depending on whether the program's polling serves the stream.
  [[nodiscard]] virtual std::uint32_t events(bool is_polled) const = 0;
  // The reader calls this after a wake-up.
  virtual void on_wake() {}
  // The reader calls this when it has run dry. False if it must read again instead of sleeping.
  virtual bool ask_for_wake_up() { return true; }
  // And this when it starts or stops polling instead. It flushes the output meanwhile, and after.
  virtual void set_quiet(bool /*is_quiet*/) {}
  // A hint for the reader, cheaper than `read`.
  [[nodiscard]] virtual bool may_have_input() const { return true; }

  // Has the kernel end the stream if the peer's host stays silent that long.
  virtual void keep_alive(Clock::duration /*patience*/) {}
  // Null unless the peer is on this host.
  [[nodiscard]] virtual std::shared_ptr<DirectAccess> direct_access() const { return nullptr; }
};

// `socket` is connected, or is to connect to `destination`.
std::unique_ptr<ByteStream> make_tcp_stream(PrivateFd socket,
                                            const std::optional<SocketAddress>& destination = {});

// Both take a connected socket of the abstract namespace.
std::unique_ptr<ByteStream> dial_local_stream(PrivateFd socket);
std::unique_ptr<ByteStream> accept_local_stream(PrivateFd socket);

}  // namespace verbena::device
