#pragma once

#include <cstddef>
#include <cstdint>
#include <utility>

#include "device/os/descriptors.hpp"

namespace verbena::device {

// A memory file that can neither shrink nor grow, so that no peer can make our mapping fault.
PrivateFd make_sealed_file(std::size_t size);
// Zero unless it is such a file.
std::size_t sealed_file_size(int fd);

// A mapping of a whole file, which a forked child does not get.
class SharedMapping {
 public:
  SharedMapping() = default;
  SharedMapping(int fd, std::size_t size, int protection);
  SharedMapping& operator=(SharedMapping&& other) noexcept {
    std::swap(data_, other.data_);
    std::swap(size_, other.size_);
    return *this;
  }
  ~SharedMapping();

  template <class T>
  [[nodiscard]] T* as() const {
    return static_cast<T*>(data_);
  }

 private:
  void* data_ = nullptr;
  std::size_t size_ = 0;
  Origin origin_;
};

// Whether the whole range is mapped with that right. Touches none of it.
bool is_mapped(std::uintptr_t address, std::size_t length, bool writable);

// Brings the pages in, and says whether they can be accessed. The device pins nothing, so this is
// what stands between a peer and memory that was unmapped while it was registered.
bool fault_in(void* address, std::size_t length, bool writable);

}  // namespace verbena::device
