#pragma once

// How this library stands in front of libc's functions.
//
// It is in every process of a command, and its wrappers run wherever the originals may: in signal
// handlers, after vfork, and before constructors. So they take no lock and allocate nothing.

#include <dlfcn.h>

#include <algorithm>
#include <atomic>
#include <cstddef>
#include <cstdlib>
#include <string_view>

// Begins the definition of libc's `name`. The label keeps it apart from the headers' declarations,
// which promise the compiler that no argument is null.
#define VERBENA_WRAP(result, name, parameters)                                        \
  extern "C" [[gnu::visibility("default")]] result wrap_##name parameters asm(#name); \
  result wrap_##name parameters

// The function that `name` would be without this library.
#define VERBENA_NEXT(name) (::verbena::discovery::Next<#name, decltype(wrap_##name)>::get())

namespace verbena::discovery {

template <std::size_t Size>
struct SymbolName {
  constexpr SymbolName(const char (&name)[Size]) { std::copy_n(name, Size, text); }
  char text[Size];
};

// For functions that glibc has twice. Before release 2.36, dlsym would find the older one.
constexpr const char* version_of(std::string_view name) {
  if (name == "realpath") return "GLIBC_2.3";
  return name.starts_with("glob") ? "GLIBC_2.27" : nullptr;
}

template <SymbolName Name, class Function>
class Next {
 public:
  static Function* get() {
    static_cast<void>(kIsFoundAtLoad);
    Function* known = found_.load(std::memory_order_relaxed);
    return known != nullptr ? known : find();
  }

 private:
  [[gnu::noinline]] static Function* find() {
    constexpr const char* kVersion = version_of(Name.text);
    void* symbol = nullptr;
    if constexpr (kVersion != nullptr) symbol = dlvsym(RTLD_NEXT, Name.text, kVersion);
    if (symbol == nullptr) symbol = dlsym(RTLD_NEXT, Name.text);
    return found_ = reinterpret_cast<Function*>(symbol);
  }

  static inline std::atomic<Function*> found_;
  // Later, dlsym would take the loader's lock, and wipe the program's dlerror.
  static inline const bool kIsFoundAtLoad = find() != nullptr;
};

inline bool is_on() {
  const char* setting = std::getenv("VERBENA_DISCOVERY");
  return setting == nullptr || std::string_view(setting) != "off";
}

}  // namespace verbena::discovery
