// The calls of libc that take a path. Each needs a wrapper of its own, because libc's functions
// call one another directly.

#include <dirent.h>
#include <fcntl.h>
#include <glob.h>
#include <sys/stat.h>
#include <unistd.h>

#include <cerrno>
#include <cstdarg>
#include <cstdio>
#include <cstring>
#include <type_traits>

#include "device/discovery/generated_files.hpp"
#include "device/discovery/tree.hpp"
#include "device/discovery/wrapping.hpp"

namespace verbena::discovery {
namespace {

// Out of line, so that other paths do not pay for its stack.
[[gnu::noinline]] auto search(int folder, const char* path, bool follows_link, auto in_tree,
                              auto elsewhere) {
  Place place;
  return find_in_tree(folder, path, follows_link, place) ? in_tree(place) : elsewhere(path);
}

auto route(int folder, const char* path, bool follows_link, auto in_tree, auto elsewhere) {
  return may_be_in_tree(path) ? search(folder, path, follows_link, in_tree, elsewhere)
                              : elsewhere(path);
}

auto look(int folder, const char* path, bool follows_link, auto call) {
  const auto in_tree = [&](const Place& place) { return call(place.real.c_str()); };
  return route(folder, path, follows_link, in_tree, call);
}

// `call` takes the path and the flags, and gives a descriptor or a stream.
auto open_file(int folder, const char* path, int flags, auto call) {
  const auto in_tree = [&](const Place& place) -> decltype(call(path, flags)) {
    if (place.kind != Place::Kind::kEntry) return call(place.real.c_str(), flags);
    if ((flags & (O_ACCMODE | O_CREAT | O_TRUNC)) != O_RDONLY) {
      errno = EACCES;
      if constexpr (std::is_pointer_v<decltype(call(path, flags))>) {
        return nullptr;
      } else {
        return -1;
      }
    }
    const int generated = generate_file(place.real.view());
    if (generated < 0) return call(place.real.c_str(), flags);
    std::array<char, 32> name;
    std::snprintf(name.data(), name.size(), "/proc/self/fd/%d", generated);
    const auto opened = call(name.data(), flags & ~O_NOFOLLOW);
    close(generated);
    return opened;
  };
  return route(folder, path, (flags & O_NOFOLLOW) == 0, in_tree,
               [&](const char* same) { return call(same, flags); });
}

bool takes_mode(int flags) { return (flags & O_CREAT) != 0 || (flags & O_TMPFILE) == O_TMPFILE; }

int flags_of(const char* mode) {
  return mode != nullptr && *mode == 'r' && std::strchr(mode, '+') == nullptr ? O_RDONLY : O_RDWR;
}

bool follows(int at_flags) { return (at_flags & AT_SYMLINK_NOFOLLOW) == 0; }

char* canonical(const char* path, char* out, auto call) {
  const auto in_tree = [&](const Place& place) -> char* {
    if (place.kind == Place::Kind::kOutside) return call(place.real.c_str());
    if (access(place.real.c_str(), F_OK) != 0) return nullptr;
    const std::string_view shown = place.shown.view();
    if (out == nullptr) return strdup(place.shown.c_str());
    return static_cast<char*>(std::memcpy(out, shown.data(), shown.size() + 1));
  };
  return route(AT_FDCWD, path, true, in_tree, call);
}

// Makes glob read folders through the wrappers.
template <class Glob>
int match(const char* pattern, int flags, Glob* found, auto read, auto get_status,
          auto get_link_status, auto call) {
  if ((flags & GLOB_ALTDIRFUNC) != 0 || found == nullptr || pattern == nullptr ||
      std::strstr(pattern, "infiniband") == nullptr) {
    return call(flags);
  }
  found->gl_opendir = [](const char* path) -> void* { return opendir(path); };
  found->gl_closedir = [](void* folder) { closedir(static_cast<DIR*>(folder)); };
  found->gl_readdir = read;
  found->gl_stat = get_status;
  found->gl_lstat = get_link_status;
  const int result = call(flags | GLOB_ALTDIRFUNC);
  found->gl_flags &= ~GLOB_ALTDIRFUNC;
  return result;
}

}  // namespace

// In the tables below, `real` is the path to pass on.
// NOLINTBEGIN(bugprone-macro-parentheses): the arguments bring their own.
#define LOOKS(result, name, parameters, folder, follows_link, arguments)         \
  VERBENA_WRAP(result, name, parameters) {                                       \
    return look(folder, path, follows_link,                                      \
                [&](const char* real) { return VERBENA_NEXT(name) arguments; }); \
  }

#define OPENS(result, name, parameters, folder, wanted, arguments)                           \
  VERBENA_WRAP(result, name, parameters) {                                                   \
    return open_file(folder, path, wanted, [&](const char* real, [[maybe_unused]] int how) { \
      return VERBENA_NEXT(name) arguments;                                                   \
    });                                                                                      \
  }

#define OPENS_WITH_MODE(name, parameters, folder, arguments)                                   \
  VERBENA_WRAP(int, name, parameters) {                                                        \
    va_list rest;                                                                              \
    va_start(rest, flags);                                                                     \
    const mode_t mode = takes_mode(flags) ? va_arg(rest, mode_t) : 0;                          \
    va_end(rest);                                                                              \
    return open_file(folder, path, flags,                                                      \
                     [&](const char* real, int how) { return VERBENA_NEXT(name) arguments; }); \
  }
// NOLINTEND(bugprone-macro-parentheses)

// These exist twice: plain, and with "64" in their names. The names with "_2" and "_chk" are what
// _FORTIFY_SOURCE calls. Those with "xstat" are in programs built for a glibc before 2.33.
#define FILE_CALLS(bits)                                                                          \
  OPENS_WITH_MODE(open##bits, (const char* path, int flags, ...), AT_FDCWD, (real, how, mode))    \
  OPENS_WITH_MODE(openat##bits, (int at, const char* path, int flags, ...), at,                   \
                  (at, real, how, mode))                                                          \
  OPENS(int, __open##bits##_2, (const char* path, int flags), AT_FDCWD, flags, (real, how))       \
  OPENS(int, __openat##bits##_2, (int at, const char* path, int flags), at, flags,                \
        (at, real, how))                                                                          \
  OPENS(FILE*, fopen##bits, (const char* path, const char* mode), AT_FDCWD, flags_of(mode),       \
        (real, mode))                                                                             \
  OPENS(FILE*, freopen##bits, (const char* path, const char* mode, FILE* stream), AT_FDCWD,       \
        flags_of(mode), (real, mode, stream))                                                     \
  LOOKS(int, stat##bits, (const char* path, struct stat##bits* out), AT_FDCWD, true, (real, out)) \
  LOOKS(int, lstat##bits, (const char* path, struct stat##bits* out), AT_FDCWD, false,            \
        (real, out))                                                                              \
  LOOKS(int, fstatat##bits, (int at, const char* path, struct stat##bits* out, int flags), at,    \
        follows(flags), (at, real, out, flags))                                                   \
  VERBENA_WRAP(int, __xstat##bits, (int, const char* path, struct stat##bits* out)) {             \
    return wrap_stat##bits(path, out);                                                            \
  }                                                                                               \
  VERBENA_WRAP(int, __lxstat##bits, (int, const char* path, struct stat##bits* out)) {            \
    return wrap_lstat##bits(path, out);                                                           \
  }                                                                                               \
  VERBENA_WRAP(int, __fxstatat##bits,                                                             \
               (int, int at, const char* path, struct stat##bits* out, int flags)) {              \
    return wrap_fstatat##bits(at, path, out, flags);                                              \
  }                                                                                               \
  LOOKS(int, statfs##bits, (const char* path, void* out), AT_FDCWD, true, (real, out))            \
  LOOKS(int, statvfs##bits, (const char* path, void* out), AT_FDCWD, true, (real, out))           \
  LOOKS(int, scandir##bits, (const char* path, void* out, void* filter, void* order), AT_FDCWD,   \
        true, (real, out, filter, order))                                                         \
  LOOKS(int, scandirat##bits, (int at, const char* path, void* out, void* filter, void* order),   \
        at, true, (at, real, out, filter, order))                                                 \
  VERBENA_WRAP(int, glob##bits,                                                                   \
               (const char* pattern, int flags, void* on_error, glob##bits##_t* found)) {         \
    return match(                                                                                 \
        pattern, flags, found,                                                                    \
        [](void* folder) { return readdir##bits(static_cast<DIR*>(folder)); }, wrap_stat##bits,   \
        wrap_lstat##bits,                                                                         \
        [&](int how) { return VERBENA_NEXT(glob##bits)(pattern, how, on_error, found); });        \
  }

FILE_CALLS()
FILE_CALLS(64)

using std::size_t;

LOOKS(int, statx, (int at, const char* path, int flags, unsigned mask, void* out), at,
      follows(flags), (at, real, flags, mask, out))
LOOKS(int, access, (const char* path, int mode), AT_FDCWD, true, (real, mode))
LOOKS(int, eaccess, (const char* path, int mode), AT_FDCWD, true, (real, mode))
LOOKS(int, euidaccess, (const char* path, int mode), AT_FDCWD, true, (real, mode))
LOOKS(int, faccessat, (int at, const char* path, int mode, int flags), at, follows(flags),
      (at, real, mode, flags))
LOOKS(DIR*, opendir, (const char* path), AT_FDCWD, true, (real))
LOOKS(int, chdir, (const char* path), AT_FDCWD, true, (real))
LOOKS(ssize_t, readlink, (const char* path, char* out, size_t room), AT_FDCWD, false,
      (real, out, room))
LOOKS(ssize_t, readlinkat, (int at, const char* path, char* out, size_t room), at, false,
      (at, real, out, room))
LOOKS(ssize_t, __readlink_chk, (const char* path, char* out, size_t room, size_t size), AT_FDCWD,
      false, (real, out, room, size))
LOOKS(ssize_t, __readlinkat_chk, (int at, const char* path, char* out, size_t room, size_t size),
      at, false, (at, real, out, room, size))

// `ls -l` reads these.
LOOKS(ssize_t, getxattr, (const char* path, const char* name, void* out, size_t room), AT_FDCWD,
      true, (real, name, out, room))
LOOKS(ssize_t, lgetxattr, (const char* path, const char* name, void* out, size_t room), AT_FDCWD,
      false, (real, name, out, room))
LOOKS(ssize_t, listxattr, (const char* path, char* out, size_t room), AT_FDCWD, true,
      (real, out, room))
LOOKS(ssize_t, llistxattr, (const char* path, char* out, size_t room), AT_FDCWD, false,
      (real, out, room))

VERBENA_WRAP(char*, realpath, (const char* path, char* out)) {
  return canonical(path, out, [&](const char* real) { return VERBENA_NEXT(realpath)(real, out); });
}

VERBENA_WRAP(char*, __realpath_chk, (const char* path, char* out, size_t size)) {
  const auto call = [&](const char* real) { return VERBENA_NEXT(__realpath_chk)(real, out, size); };
  return size < PATH_MAX ? call(path) : canonical(path, out, call);
}

VERBENA_WRAP(char*, canonicalize_file_name, (const char* path)) {
  return wrap_realpath(path, nullptr);
}

}  // namespace verbena::discovery
