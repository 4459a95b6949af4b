#include "memory/mapping.hpp"

#include <sys/mman.h>
#include <sys/stat.h>
#include <sys/sysmacros.h>

#include <algorithm>
#include <cinttypes>
#include <cstdio>
#include <fstream>
#include <set>
#include <string>

#include "base/unique_fd.hpp"
#include "memory/pages.hpp"

namespace verbena::memory {
namespace {

using DeviceNumber = std::pair<unsigned, unsigned>;

std::set<DeviceNumber> tmpfs_devices() {
  std::set<DeviceNumber> devices;
  std::ifstream mounts("/proc/self/mountinfo");
  for (std::string line; std::getline(mounts, line);) {
    DeviceNumber device;
    if (line.find(" - tmpfs ") != std::string::npos &&
        std::sscanf(line.c_str(), "%*u %*u %u:%u", &device.first, &device.second) == 2) {
      devices.insert(device);
    }
  }
  // Anonymous shared memory and memfds live on a mount of the kernel's that is not listed.
  const UniqueFd sample(memfd_create("verbena", MFD_CLOEXEC));
  struct stat status{};
  if (sample && fstat(sample.get(), &status) == 0) {
    devices.emplace(major(status.st_dev), minor(status.st_dev));
  }
  return devices;
}

}  // namespace

AddressSpace::AddressSpace() { read("/proc/self/maps"); }

void AddressSpace::read(const char* file) {
  const std::set<DeviceNumber> tmpfs = tmpfs_devices();
  areas_.clear();
  std::ifstream lines(file);
  for (std::string line; std::getline(lines, line);) {
    Area area{.mapping = {.granule = page_size()}};
    char rights[5] = {};
    DeviceNumber device;
    if (std::sscanf(line.c_str(), "%" SCNxPTR "-%" SCNxPTR " %4s %*x %x:%x", &area.start, &area.end,
                    rights, &device.first, &device.second) == 5) {
      area.mapping.readable = rights[0] == 'r';
      area.mapping.writable = rights[1] == 'w';
      if (rights[3] == 's') {
        area.mapping.backing =
            tmpfs.contains(device) ? Backing::kSharedMemory : Backing::kSharedFile;
      } else if (device == DeviceNumber(0, 0)) {
        area.mapping.backing = Backing::kAnonymous;
      } else if (line.ends_with(" /anon_hugepage (deleted)")) {
        area.mapping.backing = Backing::kPrivateHuge;
      }
      areas_.push_back(area);
    } else if (std::size_t kib = 0;
               !areas_.empty() && std::sscanf(line.c_str(), "KernelPageSize: %zu", &kib) == 1) {
      areas_.back().mapping.granule = kib << 10;
    }
  }
}

Result<Mapping> AddressSpace::describe(std::span<const std::byte> memory) {
  if (areas_.empty()) return Mapping{.granule = page_size()};
  auto address = reinterpret_cast<std::uintptr_t>(memory.data());
  const std::uintptr_t end = address + memory.size();
  auto area = std::ranges::upper_bound(areas_, address, {}, &Area::end);
  Mapping whole = area != areas_.end() ? area->mapping : Mapping{};
  for (; address < end; address = area++->end) {
    if (area == areas_.end() || area->start > address) {
      return fail(ErrorCode::kInvalidArgument, "is not all mapped");
    }
    if (area->mapping.backing != whole.backing) whole.backing = Backing::kOther;
    whole.granule = std::max(whole.granule, area->mapping.granule);
    whole.readable &= area->mapping.readable;
    whole.writable &= area->mapping.writable;
  }
  // Only smaps has page sizes. It walks every page table, so it is read only if they may differ.
  if (knows_page_sizes_ || whole.backing == Backing::kAnonymous ||
      whole.backing == Backing::kSharedMemory) {
    return whole;
  }
  knows_page_sizes_ = true;
  read("/proc/self/smaps");
  return describe(memory);
}

}  // namespace verbena::memory
