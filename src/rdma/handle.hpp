#pragma once

#include <cerrno>
#include <memory>
#include <string>
#include <string_view>

#include "base/system_error.hpp"
#include "verbena/error.hpp"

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
  return fail(ErrorCode::kSystem, "cannot " + std::string(action) + ": " + error_text(error));
}

// Takes what a call has just created, or reports the errno that it left.
template <class T, class Returned>
Result<Owned<T, Returned>> own(T* object, Returned (*destroy)(T*), std::string_view action) {
  if (object == nullptr) return cannot(action);
  return Owned<T, Returned>(object, {destroy});
}

}  // namespace verbena::rdma
