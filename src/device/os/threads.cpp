#include "device/os/threads.hpp"

#include <fcntl.h>
#include <unistd.h>

#include <array>
#include <cerrno>
#include <charconv>
#include <string>
#include <string_view>

#include "base/concat.hpp"
#include "device/os/descriptors.hpp"

namespace verbena::device {
namespace {

// The state follows the thread's name, which is in parentheses and may contain some.
bool is_stopped_or_dead(std::string_view stat) {
  const std::size_t name_end = stat.rfind(") ");
  return name_end != std::string_view::npos &&
         stat.substr(name_end + 2, 1).find_first_of("TtZX") == 0;
}

// The file starts with "running", or with the number of the call, which is -1 for none.
bool is_blocked_elsewhere(std::string_view call, long number) {
  long found = number;
  std::from_chars(call.data(), call.data() + call.size(), found);
  return found != number;
}

// A cgroup's freezer catches a thread on its way back to user space, where its last call still
// shows. Only the kernel function in which it sleeps tells that from a wait inside the call.
bool is_frozen(std::string_view function) {
  return function.starts_with("do_freezer_trap") || function.starts_with("get_signal") ||
         function.starts_with("__refrigerator");
}

}  // namespace

std::string start_of_proc_file(const std::string& path) {
  const PrivateFd file =
      PrivateFd::using_reserve([&] { return open(path.c_str(), O_RDONLY | O_CLOEXEC); });
  std::array<char, 1024> text;
  const ssize_t size = read(file.get(), text.data(), text.size());
  return size > 0 ? std::string(text.data(), size) : std::string();
}

pid_t this_thread_id() {
  struct Known {
    Origin origin;
    pid_t id = gettid();
  };
  thread_local Known known;
  if (known.origin.is_inherited()) known = {};
  return known.id;
}

bool is_outside_system_call(pid_t process, pid_t thread, long number) {
  const std::string threads = concat("/proc/", process, "/task/");
  const std::string folder = concat(threads, thread);
  if (access(folder.c_str(), F_OK) != 0) {
    return errno == ENOENT && access(threads.c_str(), F_OK) == 0;
  }
  return is_stopped_or_dead(start_of_proc_file(folder + "/stat")) ||
         is_blocked_elsewhere(start_of_proc_file(folder + "/syscall"), number) ||
         is_frozen(start_of_proc_file(folder + "/wchan"));
}

}  // namespace verbena::device
