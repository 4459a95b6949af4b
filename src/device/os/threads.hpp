#pragma once

#include <sys/types.h>

#include <string>

namespace verbena::device {

// Empty if it cannot be read.
std::string start_of_proc_file(const std::string& path);

// As gettid, without the system call.
pid_t this_thread_id();

// Whether the kernel shows that the thread is not in the middle of that system call: it is stopped,
// frozen, blocked in another, or gone. False for one that is running, since nothing can be told.
bool is_outside_system_call(pid_t process, pid_t thread, long number);

}  // namespace verbena::device
