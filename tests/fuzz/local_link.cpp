// A peer on the local link that scribbles on the rings, the shared area and its table of keys.

#include "device/memory/grant.hpp"
#include "device/stream/raw_local.hpp"
#include "fuzz/victim.hpp"

namespace verbena::fuzz::local_link {
namespace {

using namespace conformance;
using device::SharedEnd;
using device::SharedGrantTable;

constexpr std::size_t kRing = LinkMemory::kRing;

// Where the peer's grants point. Both ends are one process, so all that a grant can cover is
// reserved: a direct copy beyond the peer's memory fails, as it would in another process.
std::uint64_t peer_memory() {
  static void* const reserved = [] {
    void* memory = mmap(nullptr, std::size_t{8} << 30, PROT_NONE,
                        MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
    must(mprotect(memory, kRing, PROT_READ | PROT_WRITE));
    return memory;
  }();
  return reinterpret_cast<std::uintptr_t>(reserved);
}

class RawLocalLink final : public RawLink {
 public:
  RawLocalLink(std::uint16_t port, Choices& choices) : socket_(local_socket(port, ::connect)) {
    keys_->owner = own().identity = identity_;
    own().identity_address = choices.near(reinterpret_cast<std::uintptr_t>(&identity_));
    own().key_file = choices.one_of({keys_.fd(), shared_.fd(), socket_.get(), -1});
    own().reads_directly = 1;
    own().exposure = 0xffff;
    keys_->levels_in_use = 1;
    keys_->slots[0].write(std::uint64_t{1} << 32, {0, peer_memory(), kRing, 0, ~0U});
    offer_memory(socket_.get(), shared_);
  }

  // What finds no room is lost.
  void send(View bytes) override {
    if (written_ + bytes.size() - own().consumed > kRing) wait_for_reader();
    if (written_ + bytes.size() - own().consumed > kRing) return;
    for (auto& ring = shared_->rings[0]; !bytes.empty();) {
      const std::size_t size = std::min(bytes.size(), kRing - written_ % kRing);
      std::memcpy(&ring[written_ % kRing], bytes.data(), size);
      written_ += size;
      bytes = bytes.subspan(size);
    }
    own().written = written_;
    ring_bell();
  }

  void scribble(Choices& choices) {
    SharedEnd& end = shared_->area.ends[choices.below(2)];
    const auto change = [&]<class T>(std::atomic<T>& word) { word = choices.near(word.load()); };
    switch (choices.below(6)) {
      case 0:
        change(*choices.one_of({&end.written, &end.consumed, &end.exposure, &end.direct_writes}));
        break;
      case 1:
        change(*choices.one_of(
            {&end.reader_sleeps, &end.writer_sleeps, &end.reads_directly, &keys_->levels_in_use}));
        break;
      case 2: {
        std::byte& byte = shared_->rings[0][(written_ - choices.number()) % kRing];
        byte = std::byte{choices.number()};
        break;
      }
      case 3:
        change_grant(choices);
        break;
      case 4:
        shared_->area.ends[1].consumed = shared_->area.ends[1].written.load();
        break;
      default:
        wait_for_reader();
    }
    ring_bell();
  }

  Bytes finish() override {
    shutdown(socket_.get(), SHUT_WR);
    while (take_bells(0)) continue;
    Bytes seen;
    append(seen, shared_->rings[1]);
    append(seen, {reinterpret_cast<const std::byte*>(peer_memory()), kRing});
    return seen;
  }

 private:
  SharedEnd& own() { return shared_->area.ends[0]; }
  void ring_bell() { ::send(socket_.get(), "", 1, MSG_NOSIGNAL | MSG_DONTWAIT); }

  bool take_bells(int flags) {
    std::array<std::byte, 256> bells;
    return TEMP_FAILURE_RETRY(recv(socket_.get(), bells.data(), bells.size(), flags)) > 0;
  }

  // Only briefly, since the counts may be lies.
  void wait_for_reader() {
    take_bells(MSG_DONTWAIT);
    own().writer_sleeps = 1;
    ring_bell();
    if (own().consumed != written_) is_readable(socket_.get(), 2ms);
  }

  void change_grant(Choices& choices) {
    const std::uint32_t key = choices.near(0U);
    const std::uint16_t start = choices.near(std::uint16_t{0});
    const device::Grant grant{start,
                              choices.flag() ? 0 : peer_memory() + start,
                              choices.near(std::uint32_t{kRing}),
                              choices.near(0U),
                              choices.near(~0U),
                              choices.near(0U)};
    keys_->slots[device::KeyLevels::slot_of(key, choices.below(4))].write(
        std::uint64_t{choices.number()} << 32 | key, grant);
  }

  // The device keeps a table mapped for as long as a link with that identity lasts.
  static inline std::uint64_t identities = 0;
  const std::uint64_t identity_ = ++identities;
  SharedFile<LinkMemory> shared_;
  SharedFile<SharedGrantTable> keys_;
  UniqueFd socket_;
  std::uint64_t written_ = 0;
};

bool run(View input) {
  Choices choices(input);
  const Channel events;
  const Id listener = events.listen();
  RawLocalLink link(port_of(listener), choices);
  link.send_connect();
  const Id id = accept_next(events);
  link.send_frame(wire::Kind::kReady);
  events.expect(RDMA_CM_EVENT_ESTABLISHED);
  Victim victim(id->pd);
  while (choices.any_left()) {
    if (choices.flag()) {
      link.scribble(choices);
    } else {
      victim.step(choices, link, id->qp);
    }
  }
  return victim.judge(link, id->qp);
}

std::vector<Bytes> seeds() {
  std::vector<Bytes> all = Victim::trespasses(Bytes(3));
  // A WRITE by value, one by reference, and the program's own READ and WRITE.
  all.push_back(bytes_from({0, 0, 0, 0, 2}));
  all.push_back(bytes_from({0, 0, 0, 0, 2, 16, 4}));
  all.push_back(bytes_from({0, 0, 0, 8, 0, 4, 0, 0, 8, 3, 4, 0, 1, 0, 3}));
  return all;
}

const bool is_added = add_target("local_link", {run, seeds});

}  // namespace
}  // namespace verbena::fuzz::local_link
