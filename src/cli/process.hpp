#pragma once

#include <cstdlib>
#include <exception>
#include <new>
#include <string>
#include <string_view>
#include <vector>

#include "base/system_error.hpp"
#include "verbena/error.hpp"

namespace verbena::cli {

// For a fork or a spawn, whose EAGAIN has the same causes as a thread's.
inline tl::unexpected<Error> cannot_start_process(int error = errno) {
  return fail(ErrorCode::kSystem, "cannot start a process: " +
                                      (error == EAGAIN ? thread_error_text() : error_text(error)));
}

// Where the remedy starts in a message that names a limit, as those of `error_text` do; or npos.
inline std::size_t find_limit_in(std::string_view message) { return message.find("; raise the "); }

// The command throws only when memory, descriptors or threads have run out.
inline Error shortage_behind(const std::exception& error) {
  const bool is_memory = dynamic_cast<const std::bad_alloc*>(&error) != nullptr;
  return {ErrorCode::kSystem, is_memory ? "out of memory: " + error_text(ENOMEM) : error.what()};
}

// The device reads its settings from the environment. Call this before any thread starts.
inline void choose_link(const std::string& link) {
  if (!link.empty()) setenv("VERBENA_LINK", link.c_str(), 1);
}

// `words` as exec takes them. The result points into `words`.
inline std::vector<char*> argument_vector(const std::vector<std::string>& words) {
  std::vector<char*> pointers;
  pointers.reserve(words.size() + 1);
  for (const std::string& word : words) pointers.push_back(const_cast<char*>(word.c_str()));
  pointers.push_back(nullptr);
  return pointers;
}

}  // namespace verbena::cli
