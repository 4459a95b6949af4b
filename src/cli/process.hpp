#pragma once

#include <cstdlib>
#include <string>
#include <vector>

namespace verbena::cli {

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
