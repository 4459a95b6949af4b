#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>
#include <optional>
#include <span>
#include <string>

#include "rdma/handle.hpp"
#include "rdma/library.hpp"
#include "rdma/own_pins.hpp"

namespace verbena::rdma {

// What a device says of itself.
struct DeviceInfo {
  std::string name;
  std::string transport;  // "roce", "infiniband" or "iwarp".
  std::uint32_t max_message = 0;
  std::uint32_t max_queue_depth = 0;
  std::uint8_t max_reads_issued = 0;
  std::uint8_t max_reads_served = 0;
  // Registration allocates the pages and holds on to them, whatever is mapped there later.
  bool pins = true;
};

enum class Access {
  kLocal,        // Receives and READs land in it.
  kRemoteRead,   // The peer may read it; nothing writes to it through the device.
  kRemoteWrite,  // The peer may write to it.
};

struct Deregister {
  int (*deregister)(ibv_mr*) = nullptr;
  std::shared_ptr<const OwnPins> pins;  // If the device pins.
  void operator()(ibv_mr* registration) const noexcept { deregister(registration); }
};
using Registration = std::unique_ptr<ibv_mr, Deregister>;

// A protection domain: its keys are good only on its own connections. It outlives them and its
// registrations. Any thread may register.
class ProtectionDomain {
 public:
  // On the device that `id` is bound to.
  static Expected<std::shared_ptr<ProtectionDomain>> open(const Library& library,
                                                          const rdma_cm_id& id);
  ProtectionDomain(const Library& library, Owned<ibv_pd> domain, DeviceInfo device)
      : library_(library), domain_(std::move(domain)), device_(std::move(device)) {}

  [[nodiscard]] ibv_pd* get() const { return domain_.get(); }
  [[nodiscard]] const DeviceInfo& device() const { return device_; }

  // ErrorCode::kUnsupported means that the device cannot take these pages as they are mapped.
  [[nodiscard]] Expected<Registration> register_memory(std::span<std::byte> memory,
                                                       Access access) const;
  // The process's locked-memory limit, if it is below `wanted` bytes and a trial shows that the
  // device enforces it.
  [[nodiscard]] std::optional<std::uint64_t> enforced_limit_below(std::uint64_t wanted) const;
  // How much a transfer may register beyond its first buffers, to fill a long path.
  [[nodiscard]] std::uint64_t room_to_grow() const;
  // Fails, naming that limit, if it rules out registering so many bytes at once.
  [[nodiscard]] Expected<> check_pin_all(std::uint64_t size) const;

 private:
  [[nodiscard]] std::string registration_error_text(int error) const;

  const Library& library_;
  Owned<ibv_pd> domain_;
  DeviceInfo device_;
};

// Fresh memory that a device may be given. It is allocated when touched.
class Pages {
 public:
  // With `huge_page`, it is aligned to that size, and asks for transparent huge pages.
  static Expected<Pages> create(std::size_t size, std::size_t huge_page = 0);

  [[nodiscard]] std::span<std::byte> bytes() const {
    return {memory_.get(), memory_.get_deleter().size};
  }

 private:
  struct Unmap {
    std::size_t size;
    void operator()(std::byte* memory) const noexcept;
  };
  Pages(std::byte* memory, std::size_t size) : memory_(memory, Unmap{size}) {}

  std::unique_ptr<std::byte, Unmap> memory_;
};

// Registered pages of the engine's own.
class Buffer {
 public:
  static Expected<Buffer> create(const ProtectionDomain& domain, std::size_t size, Access access,
                                 std::size_t huge_page = 0);

  [[nodiscard]] std::span<std::byte> bytes() const { return pages_.bytes(); }
  [[nodiscard]] std::uint32_t lkey() const { return registration_->lkey; }
  [[nodiscard]] std::uint32_t rkey() const { return registration_->rkey; }

 private:
  Buffer(Pages pages, Registration registration)
      : pages_(std::move(pages)), registration_(std::move(registration)) {}

  Pages pages_;
  Registration registration_;
};

}  // namespace verbena::rdma
