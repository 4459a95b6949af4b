#pragma once

#include <cerrno>
#include <memory>
#include <string>
#include <string_view>

#include "base/system_error.hpp"
#include "errors/failure.hpp"

namespace verbena::rdma {

// The library is chosen at run time, so each handle carries the function that destroys it.
template <class T, class Returned = int>
struct Release {
  Returned (*destroy)(T*) = nullptr;
  void operator()(T* object) const noexcept { destroy(object); }
};

template <class T, class Returned = int>
using Owned = std::unique_ptr<T, Release<T, Returned>>;

inline tl::unexpected<Error> cannot(std::string_view action, int error = errno) {
  // No call that comes here would block: the device could not start a thread.
  const std::string cause = error == EAGAIN ? thread_error_text() : error_text(error);
  return fail(ErrorCode::kSystem, "cannot " + std::string(action) + ": " + cause);
}

// Whether a call of the verbs or of the connection manager failed for lack of something here.
inline bool is_local_shortage(int error) { return is_shortage(error) || error == EAGAIN; }

// Takes what a call has just created, or reports the errno that it left.
template <class T, class Returned>
Expected<Owned<T, Returned>> own(T* object, Returned (*destroy)(T*), std::string_view action) {
  if (object == nullptr) return cannot(action);
  return Owned<T, Returned>(object, {destroy});
}

}  // namespace verbena::rdma
