#include "memory/mapping.hpp"

#include <sys/mman.h>
#include <sys/stat.h>
#include <sys/sysmacros.h>

#include <algorithm>
#include <cinttypes>
#include <cstdio>
#include <set>
#include <sstream>
#include <string>

#include "base/try.hpp"
#include "memory/pages.hpp"
#include "memory/proc.hpp"

namespace verbena::memory {
namespace {

using DeviceNumber = std::pair<unsigned, unsigned>;

Expected<std::set<DeviceNumber>> tmpfs_devices() {
  std::set<DeviceNumber> devices;
  std::istringstream mounts(VERBENA_TRY(read_proc("/proc/self/mountinfo")));
  for (std::string line; std::getline(mounts, line);) {
    DeviceNumber device;
    if (line.find(" - tmpfs ") != std::string::npos &&
        std::sscanf(line.c_str(), "%*u %*u %u:%u", &device.first, &device.second) == 2) {
      devices.insert(device);
    }
  }
  // Anonymous shared memory and memfds live on a mount of the kernel's that is not listed.
  const UniqueFd sample(memfd_create("verbena", MFD_CLOEXEC));
  if (!sample && is_shortage(errno)) {
    return fail(ErrorCode::kSystem, "cannot create a memfd: " + error_text());
  }
  struct stat status{};
  if (sample && fstat(sample.get(), &status) == 0) {
    devices.emplace(major(status.st_dev), minor(status.st_dev));
  }
  return devices;
}

// A line of smaps.
void take_detail(const std::string& line, Mapping& mapping) {
  if (std::size_t kib = 0; std::sscanf(line.c_str(), "KernelPageSize: %zu", &kib) == 1) {
    mapping.granule = kib << 10;
  } else if (line.starts_with("THPeligible:") && line.ends_with('1')) {
    mapping.huge_pages = HugePageUse::kWanted;
  } else if (line.starts_with("VmFlags:") && line.find(" nh") != std::string::npos) {
    mapping.huge_pages = HugePageUse::kRefused;
  }
}

}  // namespace

Expected<AddressSpace> AddressSpace::read() {
  AddressSpace space;
  VERBENA_TRY(space.parse("/proc/self/maps"));
  return space;
}

Expected<> AddressSpace::read_details() {
  return std::exchange(has_details_, true) ? Expected<>() : parse("/proc/self/smaps");
}

Expected<> AddressSpace::parse(const char* file) {
  const std::set<DeviceNumber> tmpfs = VERBENA_TRY(tmpfs_devices());
  areas_.clear();
  std::istringstream lines(VERBENA_TRY(read_proc(file)));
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
    } else if (!areas_.empty()) {
      take_detail(line, areas_.back().mapping);
    }
  }
  return {};
}

Expected<Mapping> AddressSpace::describe(std::span<const std::byte> memory) {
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
    whole.huge_pages = std::max(whole.huge_pages, area->mapping.huge_pages);
    whole.readable &= area->mapping.readable;
    whole.writable &= area->mapping.writable;
  }
  // Only these two are sure to have pages of the usual size.
  if (has_details_ || whole.backing == Backing::kAnonymous ||
      whole.backing == Backing::kSharedMemory) {
    return whole;
  }
  VERBENA_TRY(read_details());
  return describe(memory);
}

}  // namespace verbena::memory
