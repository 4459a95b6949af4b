#pragma once

// The device's entries in /sys and /dev.
//
// They are real files in the folder `sysroot` beside this library, so descriptors for them work in
// every call. Only paths need translating.

#include <array>
#include <cstddef>
#include <string_view>

namespace verbena::discovery {

// A path in a buffer that is small enough for a signal handler's stack.
class Path {
 public:
  Path() { text_[0] = '\0'; }

  [[nodiscard]] const char* c_str() const { return text_.data(); }
  [[nodiscard]] std::string_view view() const { return {text_.data(), size_}; }
  [[nodiscard]] bool is_whole() const { return is_whole_; }

  void append(std::string_view more);
  void truncate(std::size_t size) { text_[size_ = size] = '\0'; }
  // Sets it by a call that is like readlink, and says whether that succeeded.
  bool fill(auto call) {
    const auto size = static_cast<std::size_t>(call(text_.data(), text_.size()));
    truncate(size < text_.size() ? size : 0);
    return size_ != 0;
  }

 private:
  std::array<char, 1024> text_;
  std::size_t size_ = 0;
  bool is_whole_ = true;
};

// Where a path leads that enters the tree.
struct Place {
  enum class Kind {
    kEntry,
    kDeviceFile,
    kOutside,  // It has left again, by "..".
  };

  Kind kind;
  Path shown;  // Without links, as realpath would give it.
  Path real;
};

// A quick test, which nearly all paths fail.
bool may_be_in_tree(const char* path);

// False if the path does not enter the tree. A relative one starts at `folder`, as in openat. It
// leaves errno alone.
bool find_in_tree(int folder, const char* path, bool follows_link, Place& place);

}  // namespace verbena::discovery
