#include "base/system_error.hpp"

#include <fcntl.h>
#include <pthread.h>
#include <sys/mman.h>
#include <sys/resource.h>

#include <algorithm>
#include <array>
#include <cstdlib>
#include <system_error>

#include "base/concat.hpp"
#include "base/unique_fd.hpp"

namespace verbena {
namespace {

rlim_t limit_of(int resource) {
  rlimit limit{RLIM_INFINITY, RLIM_INFINITY};
  getrlimit(resource, &limit);
  return limit.rlim_cur;
}

// Zero if the file cannot be read.
std::uint64_t number_in(const char* path) {
  const UniqueFd file(open(path, O_RDONLY | O_CLOEXEC));
  std::array<char, 32> text{};
  if (read(file.get(), text.data(), text.size() - 1) <= 0) return 0;
  return std::strtoull(text.data(), nullptr, 10);
}

std::uint64_t count_lines(const char* path) {
  const UniqueFd file(open(path, O_RDONLY | O_CLOEXEC));
  std::array<char, 4096> text{};
  std::uint64_t lines = 0;
  for (ssize_t size = 0; (size = read(file.get(), text.data(), text.size())) > 0;) {
    lines += std::count(text.begin(), text.begin() + size, '\n');
  }
  return lines;
}

std::string memory_remedy() {
  constexpr std::uint64_t kMappingsOfOneCall = 4;
  const std::uint64_t most_mappings = number_in("/proc/sys/vm/max_map_count");
  if (most_mappings != 0 && count_lines("/proc/self/maps") + kMappingsOfOneCall >= most_mappings) {
    return concat("raise the limit on mappings (vm.max_map_count), which is ", most_mappings);
  }
  // Data is a part of the address space, so the lower limit is the likelier one.
  const rlim_t space = limit_of(RLIMIT_AS);
  if (const rlim_t data = limit_of(RLIMIT_DATA); data < space) {
    return concat("raise the limit on data (RLIMIT_DATA, ulimit -d), which is ", data >> 10,
                  " KiB");
  }
  if (space == RLIM_INFINITY) return "free some memory, or raise the control group's memory.max";
  return concat("raise the limit on address space (RLIMIT_AS, ulimit -v), which is ", space >> 10,
                " KiB");
}

bool has_room_for_a_stack() {
  std::size_t size = 0;
  pthread_attr_t defaults;
  pthread_attr_init(&defaults);
  pthread_attr_getstacksize(&defaults, &size);
  pthread_attr_destroy(&defaults);
  size += getpagesize();  // Its guard.
  void* stack = mmap(nullptr, size, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  return stack != MAP_FAILED && munmap(stack, size) == 0;
}

}  // namespace

std::string error_text(int error) {
  std::string text = std::generic_category().message(error);
  switch (error) {
    case EMFILE:
      return concat(text, "; raise the limit on descriptors (RLIMIT_NOFILE, ulimit -n), which is ",
                    limit_of(RLIMIT_NOFILE));
    case ENFILE:
      return text + "; raise the host's limit on open files (fs.file-max)";
    case ENOMEM:
      return text + "; " + memory_remedy();
    case EFBIG:
      if (limit_of(RLIMIT_FSIZE) == RLIM_INFINITY) return text;
      return concat(text, "; raise the limit on file size (RLIMIT_FSIZE, ulimit -f), which is ",
                    limit_of(RLIMIT_FSIZE), " bytes");
    default:
      return text;
  }
}

std::string thread_error_text() {
  if (!has_room_for_a_stack()) return error_text(ENOMEM);
  constexpr std::string_view kText = "too many threads; raise ";
  const std::uint64_t in_group = number_in("/sys/fs/cgroup/pids.max");
  if (in_group != 0 && number_in("/sys/fs/cgroup/pids.current") >= in_group) {
    return concat(kText, "the control group's limit on tasks (pids.max), which is ", in_group);
  }
  // Root is exempt from this one.
  if (const rlim_t most = limit_of(RLIMIT_NPROC); most != RLIM_INFINITY && getuid() != 0) {
    return concat(kText, "the limit on processes (RLIMIT_NPROC, ulimit -u), which is ", most);
  }
  return concat(kText, "the control group's pids.max, or kernel.threads-max");
}

bool has_memory_limit() {
  return limit_of(RLIMIT_AS) != RLIM_INFINITY || limit_of(RLIMIT_DATA) != RLIM_INFINITY;
}

}  // namespace verbena
