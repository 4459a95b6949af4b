#pragma once

#include <type_traits>
#include <utility>

#include <tl/expected.hpp>

namespace verbena {

template <class T, class E>
T unwrap(tl::expected<T, E>&& result) {
  if constexpr (!std::is_void_v<T>) return *std::move(result);
}

}  // namespace verbena

// The value of a tl::expected; its error is returned from the enclosing function instead.
#define VERBENA_TRY(...)                                                   \
  ({                                                                       \
    auto try_result = (__VA_ARGS__);                                       \
    if (!try_result) return tl::unexpected(std::move(try_result.error())); \
    ::verbena::unwrap(std::move(try_result));                              \
  })
