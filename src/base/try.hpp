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
// Not for use in an aggregate's braces: GCC would not destroy the members that it has built.
#define VERBENA_TRY(...) VERBENA_TRY_NUMBERED(__COUNTER__, __VA_ARGS__)

// Each use has a name of its own, so that they can be nested.
#define VERBENA_TRY_NUMBERED(number, ...) VERBENA_TRY_NAMED(number, __VA_ARGS__)
#define VERBENA_TRY_NAMED(number, ...)                                             \
  ({                                                                               \
    auto tried_##number = (__VA_ARGS__);                                           \
    if (!tried_##number) return tl::unexpected(std::move(tried_##number.error())); \
    ::verbena::unwrap(std::move(tried_##number));                                  \
  })
