#pragma once

#include <exception>
#include <new>
#include <string>
#include <system_error>

#include "base/text.hpp"
#include "base/thread.hpp"
#include "errors/failure.hpp"
#include "verbena/options.hpp"

namespace verbena {

// The short text needs no memory.
inline tl::unexpected<Error> out_of_memory() noexcept {
  try {
    return fail(ErrorCode::kSystem, error_text(ENOMEM));
  } catch (const std::bad_alloc&) {
    return fail(ErrorCode::kSystem, "out of memory");
  }
}

// Runs a step that calls hooks or allocates. An exception becomes an error, so that whatever must
// follow a failure, such as resuming the workload, still happens.
template <class Step>
auto guarded(const Step& step) -> decltype(step()) {
  try {
    return step();
  } catch (const std::bad_alloc&) {
    return out_of_memory();
  } catch (const ThreadError& error) {
    return fail(ErrorCode::kSystem, error.what());
  } catch (const std::system_error& error) {
    return fail(ErrorCode::kSystem, error.what());
  } catch (const std::exception& error) {
    return fail(ErrorCode::kApplication, std::string("a hook threw an exception: ") + error.what());
  } catch (...) {
    return fail(ErrorCode::kApplication, "a hook threw an exception");
  }
}

// Nothing can be undone any more when a workload is resumed, so an exception is only reported.
inline void call_resume(const std::function<void()>& resume, const Options& options) {
  const auto call = [](const auto& hook, const auto&... arguments) {
    return guarded([&] {
      if (hook) hook(arguments...);
      return Expected<>();
    });
  };
  if (const Expected<> resumed = call(resume); !resumed) {
    std::ignore = call(options.on_log, "while resuming, " + printable(resumed.error().message));
  }
}

}  // namespace verbena
