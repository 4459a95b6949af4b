// The local link: a ring of bytes each way in shared memory. The socket carries that memory once,
// then a byte whenever a sleeping end must wake, and closes when a process dies.

#include <sys/epoll.h>
#include <sys/socket.h>

#include <array>

#include "device/memory/safe_copy.hpp"
#include "device/os/errors.hpp"
#include "device/stream/link/byte_stream.hpp"
#include "device/stream/link/direct_access.hpp"
#include "device/stream/link/wire.hpp"
#include "device/verbs/device.hpp"

namespace verbena::device {
namespace {

// Without the direct copy all data goes through the ring, which must then outlast a wake-up.
constexpr std::size_t kSmallRing = 64 << 10;
constexpr std::size_t kLargeRing = 1 << 20;
// Published a step at a time, so that the two ends copy at once.
constexpr std::size_t kStep = 128 << 10;
constexpr std::size_t kShortStep = 17 << 10;  // Of short frames: four pages, with their headers.

// In place of any other byte on the socket, from an end that could not take the shared area.
constexpr std::byte kNoResources{0xff};

// With both ends in one process a ring has two addresses, and ThreadSanitizer would not see that
// reading it comes after writing it.
void show_order_to_sanitizer() {
#ifdef __SANITIZE_THREAD__
  static std::atomic<unsigned> transfers;
  ++transfers;
#endif
}

constexpr std::size_t area_size(std::size_t ring) { return sizeof(SharedArea) + 2 * ring; }

// The socket's first message: the version of the shared area, and its descriptor.
struct AreaMessage {
  wire::Greeting greeting;
  iovec piece{&greeting, sizeof greeting};
  alignas(cmsghdr) std::array<std::byte, CMSG_SPACE(sizeof(int))> control{};
  msghdr header{.msg_iov = &piece,
                .msg_iovlen = 1,
                .msg_control = control.data(),
                .msg_controllen = CMSG_LEN(sizeof(int))};
};

class LocalStream final : public ByteStream {
 public:
  explicit LocalStream(PrivateFd socket)
      : direct_(std::make_shared<DirectAccess>(std::move(socket))) {}

  void send_area() {
    const std::size_t ring = direct_->is_likely() ? kSmallRing : kLargeRing;
    const PrivateFd file = make_sealed_file(area_size(ring));
    attach(file.get(), ring, 0);
    AreaMessage message;
    cmsghdr* rights = CMSG_FIRSTHDR(&message.header);
    *rights = {
        .cmsg_len = CMSG_LEN(sizeof(int)), .cmsg_level = SOL_SOCKET, .cmsg_type = SCM_RIGHTS};
    const int number = file.get();
    std::memcpy(CMSG_DATA(rights), &number, sizeof number);
    if (sendmsg(fd(), &message.header, MSG_NOSIGNAL) < 0) error_ = errno;
    // Descriptors on their way count against the same limit as open ones.
    require(error_ != ETOOMANYREFS, EMFILE, "cannot pass shared memory to the peer");
  }

  Transfer read(Pieces into, Memory memory) override {
    if (in_ == nullptr) return {0, error_};
    const std::size_t from_head = memory == Memory::kOwn ? read_head(into) : 0;
    const Transfer transfer = from_head != 0 ? Transfer{from_head} : read_ring(into, memory);
    if (transfer.bytes != 0) consume(transfer.bytes);
    return transfer;
  }

  // The first frames are read, since `meet_peer` must come before they are handled.
  [[nodiscard]] Bytes peek() const override {
    if (in_ == nullptr || read_ == 0) return {};
    const std::uint64_t end = in_->head.end();
    if (end <= read_ || end - read_ > ring_size_) return {};
    show_order_to_sanitizer();
    const std::size_t at = read_ & (ring_size_ - 1);
    return {in_bytes_ + at, std::min<std::size_t>({end - read_, ring_size_ - at, kShortStep})};
  }

  void consume(std::size_t size) override {
    if (read_ == 0) direct_->meet_peer();
    in_->consumed = read_ += size;
    wake_if(in_->writer_sleeps);
  }

  [[nodiscard]] bool has_room_for(std::size_t size) override {
    if (written_ - published_ + size > kShortStep) push();
    if (room() < size) consumed_ = out_->consumed;
    return room() >= size;
  }

  void append(Bytes bytes) override {
    const iovec piece{const_cast<std::byte*>(bytes.data()), bytes.size()};
    copy_in({&piece, 1}, bytes.size());
    written_ += bytes.size();
  }

  void push() override {
    if (std::exchange(published_, written_) == written_) return;
    show_order_to_sanitizer();
    out_->written = written_;
    post_head();
    wake_if(out_->reader_sleeps);
  }

  Transfer write(Pieces from, Memory memory) override {
    const std::size_t wanted = std::min(size_of(from), kStep);
    if (room() < wanted) consumed_ = out_->consumed;
    if (room() == 0 && !is_quiet_) {
      out_->writer_sleeps = 1;
      consumed_ = out_->consumed;
    }
    const std::size_t limit = std::min(wanted, room());
    if (limit == 0) return {};
    if (memory == Memory::kOwn) {
      copy_in(from, limit);
    } else if (!copy_in_safely(from, limit)) {
      return {0, EFAULT};
    }
    written_ += limit;
    push();
    return {limit};
  }

  [[nodiscard]] int fd() const override { return direct_->socket(); }
  [[nodiscard]] std::uint32_t events(bool /*is_polled*/) const override { return EPOLLIN; }

  void on_wake() override {
    try {
      if (in_ == nullptr && error_ == 0) receive_area();
    } catch (const VerbsError&) {
      send(fd(), &kNoResources, 1, MSG_NOSIGNAL);
      throw;
    }
    // Each byte stands for one flag that we raised, so a few reads take them all, and the end.
    std::array<std::byte, 256> bells;
    for (int attempt = 0; attempt < 16 && in_ != nullptr && error_ == 0; ++attempt) {
      if (!succeeded(recv(fd(), bells.data(), bells.size(), 0))) break;
      if (bells[0] == kNoResources) error_ = ENOBUFS;
    }
  }

  void set_quiet(bool is_quiet) override {
    is_quiet_ = is_quiet;
    if (is_quiet && in_ != nullptr) in_->reader_sleeps = 0;
  }

  bool ask_for_wake_up() override {
    if (in_ == nullptr) return error_ == 0;
    in_->reader_sleeps = 1;
    return error_ == 0 && in_->written == read_;
  }

  [[nodiscard]] bool may_have_input() const override {
    return error_ != 0 || (in_ != nullptr && in_->head.end() > read_);
  }

  [[nodiscard]] std::shared_ptr<DirectAccess> direct_access() const override { return direct_; }

 private:
  void attach(int file, std::size_t ring, std::size_t own_end) {
    SharedArea& area = direct_->map_area(file, area_size(ring), own_end);
    per_process<DirectWriters>().add(direct_);
    auto* rings = reinterpret_cast<std::byte*>(&area + 1);
    ring_size_ = ring;
    out_ = &area.ends[own_end];
    out_bytes_ = rings + own_end * ring;
    in_ = &area.ends[1 - own_end];
    in_bytes_ = rings + (1 - own_end) * ring;
    in_->reader_sleeps = 1;
  }

  // It only peeks, since reading would lose the descriptor if the process has no room for it.
  int peek_at_area(AreaMessage& message) {
    int number = -1;
    message.header.msg_controllen = CMSG_LEN(sizeof number);
    errno = 0;
    if (!succeeded(recvmsg(fd(), &message.header, MSG_CMSG_CLOEXEC | MSG_PEEK))) return number;
    error_ = EPROTO;  // Until the area proves sound.
    const cmsghdr* rights = CMSG_FIRSTHDR(&message.header);
    if (rights != nullptr && rights->cmsg_type == SCM_RIGHTS &&
        rights->cmsg_len == CMSG_LEN(sizeof number)) {
      std::memcpy(&number, CMSG_DATA(rights), sizeof number);
    }
    errno = (message.header.msg_flags & MSG_CTRUNC) != 0 ? EMFILE : EPROTO;
    return number;
  }

  // The caller then discards the message, along with the bytes that wake us.
  void receive_area() {
    AreaMessage message;
    message.greeting = {0, 0};
    const PrivateFd file = PrivateFd::using_reserve([&] { return peek_at_area(message); });
    if (!file && errno == EMFILE) refuse(EMFILE, "cannot take the peer's memory");
    if (!file || message.greeting != wire::Greeting()) return;
    for (const std::size_t ring : {kSmallRing, kLargeRing}) {
      if (sealed_file_size(file.get()) != area_size(ring)) continue;
      attach(file.get(), ring, 1);
      error_ = 0;
    }
  }

  // Zero unless the notice has all that it tells of.
  std::size_t read_head(Pieces into) const {
    const std::uint64_t end = in_->head.end();
    if (end <= read_ || end - read_ > sizeof(RingHead::Tail)) return 0;
    const auto tail = in_->head.tail_before(end);
    if (!tail) return 0;
    show_order_to_sanitizer();
    return scatter(std::as_bytes(std::span(*tail)).last(end - read_), into);
  }

  Transfer read_ring(Pieces into, Memory memory) const {
    const std::uint64_t waiting = in_->written.load(std::memory_order_acquire) - read_;
    if (waiting == 0) return {0, error_};
    if (waiting > ring_size_) return {0, EPROTO};
    show_order_to_sanitizer();
    const std::size_t limit = std::min<std::size_t>(waiting, kStep);
    if (memory == Memory::kProgram && !fault_in(into, limit, true)) return {0, EFAULT};
    return {for_each_piece(into, limit, [this](std::byte* to, std::size_t size, std::size_t done) {
      copy_out(in_bytes_, read_ + done, {to, size});
    })};
  }

  void post_head() const {
    RingHead::Tail tail;
    copy_out(out_bytes_, written_ - sizeof tail, std::as_writable_bytes(std::span(tail)));
    out_->head.post(written_, tail);
  }

  bool succeeded(ssize_t received) {
    if (received == 0 || (received < 0 && errno != EAGAIN)) error_ = ECONNRESET;
    return received > 0;
  }

  // A count that cannot be true leaves no room.
  [[nodiscard]] std::size_t room() const {
    return ring_size_ - std::min<std::uint64_t>(written_ - consumed_, ring_size_);
  }

  // Calls `copy(index in the ring, size, offset in the data)` for each side of the ring's end.
  void in_ring(std::uint64_t position, std::size_t size, auto copy) const {
    const std::size_t at = position & (ring_size_ - 1);
    const std::size_t first = std::min(size, ring_size_ - at);
    copy(at, first, 0);
    if (first < size) copy(0, size - first, first);
  }

  void copy_in(Pieces from, std::size_t limit) const {
    for_each_piece(from, limit, [this](const std::byte* data, std::size_t size, std::size_t done) {
      in_ring(written_ + done, size, [&](std::size_t at, std::size_t part, std::size_t offset) {
        std::memcpy(out_bytes_ + at, data + offset, part);
      });
    });
  }

  bool copy_in_safely(Pieces from, std::size_t limit) {
    std::array<iovec, 2> space{};
    in_ring(written_, limit, [&](std::size_t at, std::size_t part, std::size_t offset) {
      space[offset == 0 ? 0 : 1] = {out_bytes_ + at, part};
    });
    return safe_copy_(from, space);
  }

  void copy_out(const std::byte* ring, std::uint64_t position, std::span<std::byte> to) const {
    in_ring(position, to.size(), [&](std::size_t at, std::size_t part, std::size_t offset) {
      std::memcpy(to.data() + offset, ring + at, part);
    });
  }

  void wake_if(std::atomic<std::uint32_t>& sleeps) const {
    if (sleeps != 0 && sleeps.exchange(0) != 0) send(fd(), "", 1, MSG_NOSIGNAL);
  }

  std::shared_ptr<DirectAccess> direct_;
  std::size_t ring_size_ = 0;

  // The reader's. The end that accepted writes only after it has read, and so has attached.
  SharedEnd* in_ = nullptr;
  const std::byte* in_bytes_ = nullptr;
  std::uint64_t read_ = 0;
  int error_ = 0;
  std::atomic<bool> is_quiet_ = false;  // The writer reads it too.

  // The writer's.
  SharedEnd* out_ = nullptr;
  std::byte* out_bytes_ = nullptr;
  std::uint64_t written_ = 0;
  std::uint64_t published_ = 0;
  std::uint64_t consumed_ = 0;
  SafeCopy safe_copy_{Device::instance().settings().allows_direct_copy};
};

}  // namespace

std::unique_ptr<ByteStream> dial_local_stream(PrivateFd socket) {
  auto stream = std::make_unique<LocalStream>(std::move(socket));
  stream->send_area();
  return stream;
}

std::unique_ptr<ByteStream> accept_local_stream(PrivateFd socket) {
  return std::make_unique<LocalStream>(std::move(socket));
}

}  // namespace verbena::device
