// dlopen of libibverbs or librdmacm gives the device.

#include <array>
#include <cstring>

#include "device/discovery/wrapping.hpp"

namespace verbena::discovery {
namespace {

// Such as libibverbs.so, librdmacm.so.1 or /usr/lib64/libibverbs.so.1.14.44.0. Out of line, so that
// the wrapper has nothing on its stack.
[[gnu::noinline]] bool names_rdma_library(const char* file) {
  if (file == nullptr) return false;
  const char* slash = std::strrchr(file, '/');
  const std::string_view name = slash != nullptr ? slash + 1 : file;
  const auto is_named = [name](std::string_view library) {
    return name.starts_with(library) &&
           name.find_first_not_of(".0123456789", library.size()) == std::string_view::npos;
  };
  return (is_named("libibverbs.so") || is_named("librdmacm.so")) && is_on();
}

}  // namespace

// The loader takes RUNPATH and $ORIGIN from the object that its return address is in. This ends in
// a tail call, so that the address is still the caller's.
VERBENA_WRAP(void*, dlopen, (const char* file, int mode)) {
  return VERBENA_NEXT(dlopen)(names_rdma_library(file) ? "libverbena-device.so" : file, mode);
}

}  // namespace verbena::discovery
