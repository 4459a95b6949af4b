#pragma once

// What the device tells valgrind, and the ThreadSanitizer of a program that was built with it.
//
// Neither tool sees an adapter at work, and neither should see the device. It copies bytes that the
// program has not set, and ThreadSanitizer would notice its memcpy but not its locks.

#include <valgrind/valgrind.h>

// NOLINTBEGIN(readability-identifier-naming): the sanitizer's names.
extern "C" {
[[gnu::weak]] void AnnotateIgnoreReadsBegin(const char* file, int line);
[[gnu::weak]] void AnnotateIgnoreReadsEnd(const char* file, int line);
[[gnu::weak]] void AnnotateHappensBefore(const char* file, int line, const volatile void* address);
[[gnu::weak]] void AnnotateHappensAfter(const char* file, int line, const volatile void* address);
}
// NOLINTEND(readability-identifier-naming)

namespace verbena::device {

inline bool is_under_valgrind() { return RUNNING_ON_VALGRIND != 0; }

// Whether the device is itself built with ThreadSanitizer, in order to be checked.
#ifdef __SANITIZE_THREAD__
inline constexpr bool kIsChecked = true;
#else
inline constexpr bool kIsChecked = false;
#endif

inline bool is_under_thread_sanitizer() {
  return !kIsChecked && AnnotateIgnoreReadsBegin != nullptr;
}

// While one exists, the tools ignore this thread's reads and writes.
class Unobserved {
 public:
  Unobserved() {
    if (kIsObserved) [[unlikely]]
      begin();
  }
  Unobserved(const Unobserved&) = delete;
  Unobserved& operator=(const Unobserved&) = delete;
  ~Unobserved() {
    if (kIsObserved) [[unlikely]]
      end();
  }

 private:
  [[gnu::cold, gnu::noinline]] static void begin() {
    VALGRIND_DISABLE_ERROR_REPORTING;
    if (is_under_thread_sanitizer()) AnnotateIgnoreReadsBegin(__FILE__, __LINE__);
  }

  [[gnu::cold, gnu::noinline]] static void end() {
    if (is_under_thread_sanitizer()) AnnotateIgnoreReadsEnd(__FILE__, __LINE__);
    VALGRIND_ENABLE_ERROR_REPORTING;
  }

  static inline const bool kIsObserved = is_under_valgrind() || is_under_thread_sanitizer();
};

// What a thread did before it posted a request happens before what one does after a completion.
// That is true of more pairs than it need be, so a race may be missed, but none is invented.
class PostingOrder {
 public:
  static void on_post() {
    if (is_under_thread_sanitizer()) AnnotateHappensBefore(__FILE__, __LINE__, &token_);
  }
  static void on_completion() {
    if (is_under_thread_sanitizer()) AnnotateHappensAfter(__FILE__, __LINE__, &token_);
  }

 private:
  static inline char token_;
};

// A packet is sent before it arrives, which ThreadSanitizer knows only of connected sockets.
class PacketOrder {
 public:
  static void on_send() {
    if (kIsChecked) AnnotateHappensBefore(__FILE__, __LINE__, &token_);
  }
  static void on_arrival() {
    if (kIsChecked) AnnotateHappensAfter(__FILE__, __LINE__, &token_);
  }

 private:
  static inline char token_;
};

}  // namespace verbena::device
