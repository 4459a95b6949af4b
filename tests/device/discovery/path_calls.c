// Looks at the device's files through each call of libc, and names the calls that do not see them.

#define _GNU_SOURCE
#include <dirent.h>
#include <fcntl.h>
#include <glob.h>
#include <limits.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

#define CLASS "/sys/class/infiniband"
#define LINK CLASS "/verbena0"
#define STATE LINK "/ports/1/state"
#define NODE "/dev/infiniband/uverbs_verbena0"
#define TARGET "../../devices/verbena/infiniband/verbena0"

// What programs call that were built for an old glibc, or with _FORTIFY_SOURCE.
int __xstat(int, const char*, struct stat*) __attribute__((weak));
int __xstat64(int, const char*, struct stat64*) __attribute__((weak));
int __lxstat(int, const char*, struct stat*) __attribute__((weak));
int __lxstat64(int, const char*, struct stat64*) __attribute__((weak));
int __fxstatat(int, int, const char*, struct stat*, int) __attribute__((weak));
int __fxstatat64(int, int, const char*, struct stat64*, int) __attribute__((weak));
int __open_2(const char*, int);
int __open64_2(const char*, int);
int __openat_2(int, const char*, int);
int __openat64_2(int, const char*, int);
char* __realpath_chk(const char*, char*, size_t);
ssize_t __readlink_chk(const char*, char*, size_t, size_t);
ssize_t __readlinkat_chk(int, const char*, char*, size_t, size_t);

static int failures;

#define EXPECT(condition) \
  if (!(condition)) failures += printf("%s\n", #condition) > 0

static int is_active(int fd) {
  char text[16] = "";
  return read(fd, text, sizeof text - 1) > 0 && strcmp(text, "4: ACTIVE\n") == 0;
}

static int stream_is_active(FILE* stream) { return stream && is_active(fileno(stream)); }

static int is_home(const char* path) {
  return path && strcmp(path, "/sys/devices/verbena/infiniband/verbena0") == 0;
}

static int lists_the_device(DIR* folder) {
  for (struct dirent* entry; folder && (entry = readdir(folder));) {
    if (strcmp(entry->d_name, "verbena0") == 0) return 1;
  }
  return 0;
}

static void open_files(int classes) {
  EXPECT(is_active(open(STATE, O_RDONLY)));
  EXPECT(is_active(open64(STATE, O_RDONLY)));
  EXPECT(is_active(__open_2(STATE, O_RDONLY)));
  EXPECT(is_active(__open64_2(STATE, O_RDONLY)));
  EXPECT(is_active(openat(classes, "class/infiniband/verbena0/ports/1/state", O_RDONLY)));
  EXPECT(is_active(openat64(AT_FDCWD, STATE, O_RDONLY)));
  EXPECT(is_active(__openat_2(-1, STATE, O_RDONLY)));
  EXPECT(is_active(__openat64_2(-1, STATE, O_RDONLY)));
  EXPECT(stream_is_active(fopen(STATE, "r")));
  EXPECT(stream_is_active(fopen64(STATE, "re")));
  EXPECT(stream_is_active(freopen(STATE, "r", stdin)));
  EXPECT(stream_is_active(freopen64(STATE, "r", stdin)));
  EXPECT(open(NODE, O_RDWR) >= 0);
}

static void get_status(void) {
  struct stat a;
  struct stat64 b;
  struct statx c;
  EXPECT(stat(NODE, &a) == 0 && S_ISCHR(a.st_mode));
  EXPECT(stat64(LINK, &b) == 0 && S_ISDIR(b.st_mode));
  EXPECT(lstat(LINK, &a) == 0 && S_ISLNK(a.st_mode));
  EXPECT(lstat64(NODE, &b) == 0 && S_ISCHR(b.st_mode));
  EXPECT(fstatat(AT_FDCWD, LINK, &a, 0) == 0 && S_ISDIR(a.st_mode));
  EXPECT(fstatat64(AT_FDCWD, LINK, &b, AT_SYMLINK_NOFOLLOW) == 0 && S_ISLNK(b.st_mode));
  EXPECT(statx(AT_FDCWD, NODE, 0, STATX_TYPE, &c) == 0 && S_ISCHR(c.stx_mode));
  EXPECT(__xstat && __xstat(1, NODE, &a) == 0 && S_ISCHR(a.st_mode));
  EXPECT(__xstat64 && __xstat64(1, STATE, &b) == 0 && S_ISREG(b.st_mode));
  EXPECT(__lxstat && __lxstat(1, LINK, &a) == 0 && S_ISLNK(a.st_mode));
  EXPECT(__lxstat64 && __lxstat64(1, CLASS, &b) == 0 && S_ISDIR(b.st_mode));
  EXPECT(__fxstatat && __fxstatat(1, AT_FDCWD, NODE, &a, 0) == 0 && S_ISCHR(a.st_mode));
  EXPECT(__fxstatat64 && __fxstatat64(1, AT_FDCWD, NODE, &b, 0) == 0 && S_ISCHR(b.st_mode));
  EXPECT(access(NODE, R_OK | W_OK) == 0);
  EXPECT(eaccess("/dev/infiniband/rdma_cm", W_OK) == 0);
  EXPECT(euidaccess(STATE, R_OK) == 0);
  EXPECT(faccessat(AT_FDCWD, STATE, R_OK, 0) == 0);
}

static void list_folders(void) {
  struct dirent** a;
  struct dirent64** b;
  glob_t c;
  glob64_t d;
  EXPECT(lists_the_device(opendir(CLASS)));
  EXPECT(lists_the_device(fdopendir(open(CLASS, O_RDONLY | O_DIRECTORY))));
  EXPECT(scandir(CLASS, &a, NULL, alphasort) == 3);
  EXPECT(scandir64(CLASS, &b, NULL, alphasort64) == 3);
  EXPECT(scandirat(AT_FDCWD, CLASS, &a, NULL, alphasort) == 3);
  EXPECT(scandirat64(AT_FDCWD, CLASS, &b, NULL, alphasort64) == 3);
  EXPECT(glob(CLASS "/*/ports/*/state", 0, NULL, &c) == 0 && strcmp(c.gl_pathv[0], STATE) == 0);
  EXPECT(glob64("/dev/infiniband/uverbs*", 0, NULL, &d) == 0 && strcmp(d.gl_pathv[0], NODE) == 0);
}

static void follow_links(void) {
  char out[PATH_MAX];
  const ssize_t size = strlen(TARGET);
  EXPECT(is_home(realpath(LINK, out)));
  EXPECT(is_home(realpath(LINK "/ports/..", NULL)));
  EXPECT(is_home(__realpath_chk(LINK, out, sizeof out)));
  EXPECT(is_home(canonicalize_file_name(LINK)));
  EXPECT(readlink(LINK, out, sizeof out) == size && memcmp(out, TARGET, size) == 0);
  EXPECT(readlinkat(AT_FDCWD, LINK, out, sizeof out) == size);
  EXPECT(__readlink_chk(LINK, out, sizeof out, sizeof out) == size);
  EXPECT(__readlinkat_chk(AT_FDCWD, LINK, out, sizeof out, sizeof out) == size);
}

int main(void) {
  open_files(open("/sys", O_PATH));
  get_status();
  list_folders();
  follow_links();
  return failures != 0;
}
