#pragma once

// The line between C and the device. Each function here runs a call of the program's and reports
// its failure in one of the libraries' conventions.

#include <pthread.h>
#include <unistd.h>

#include <cerrno>
#include <cstdint>
#include <new>
#include <system_error>

#include "device/os/annotations.hpp"
#include "device/os/diagnostics.hpp"
#include "device/os/errors.hpp"
#include "device/verbs/objects.hpp"

namespace verbena::device {

// Returns zero or the error, which is also left in errno. `call` may return one, or throw it.
// The thread cannot be cancelled meanwhile, since that would unwind through half-done work.
//
// This form is for the data path, which looks no object up.
int data_path_error_of(auto call, const char* name,
                       const objects::Subject* subject = nullptr) noexcept {
  const Unobserved unobserved;
  int cancel_state = 0;
  pthread_setcancelstate(PTHREAD_CANCEL_DISABLE, &cancel_state);
  const int errno_before = errno;
  int error = 0;
  try {
    if constexpr (std::is_void_v<decltype(call())>) {
      call();
    } else {
      error = call();
    }
  } catch (const VerbsError& failure) {
    error = failure.error;
    explain_failure(name, subject != nullptr ? subject->name() : std::string(), failure);
  } catch (const std::system_error& failure) {
    error = failure.code().value();
  } catch (const std::bad_alloc&) {
    error = ENOMEM;
  } catch (const std::exception&) {
    error = EINVAL;
  }
  errno = error != 0 ? error : errno_before;
  pthread_setcancelstate(cancel_state, &cancel_state);
  return error;
}

// The same for any other call. A failure is explained with the object that it looked up first.
int error_of(auto call, const char* name = __builtin_FUNCTION()) noexcept {
  const objects::Subject subject;
  return data_path_error_of(call, name, &subject);
}

int minus_one_on_error(auto call, const char* name = __builtin_FUNCTION()) noexcept {
  return error_of(call, name) == 0 ? 0 : -1;
}

auto null_on_error(auto call, const char* name = __builtin_FUNCTION()) noexcept {
  decltype(call()) result = nullptr;
  error_of([&] { result = call(); }, name);
  return result;
}

template <class T>
T& given(T* argument) {
  require(argument != nullptr, EINVAL, "an argument is null");
  return *argument;
}

// Waits for an event as a read of the kernel's channel would; see EventQueue. This is the one place
// where a thread can be cancelled, so its callers hold nothing that needs unwinding. `take` returns
// false if the event has been withdrawn.
int wait_for_event(auto find_descriptor, auto take, const char* name = __builtin_FUNCTION()) {
  for (bool is_taken = false; !is_taken;) {
    int fd = -1;
    std::uint64_t token = 0;
    if (error_of([&] { fd = find_descriptor(); }, name) != 0 ||
        read(fd, &token, sizeof token) < 0 || error_of([&] { is_taken = take(); }, name) != 0) {
      return -1;
    }
  }
  return 0;
}

}  // namespace verbena::device
