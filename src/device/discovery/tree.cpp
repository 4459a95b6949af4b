#include "device/discovery/tree.hpp"

#include <fcntl.h>
#include <link.h>
#include <sys/stat.h>
#include <unistd.h>

#include <cerrno>
#include <climits>
#include <cstdio>
#include <cstring>

#include "device/discovery/wrapping.hpp"

namespace verbena::discovery {
namespace {

constexpr std::string_view kTreeFolder = "/sysroot";
constexpr std::string_view kDeviceFiles = "/dev/infiniband";
constexpr std::array<std::string_view, 4> kTops{
    kDeviceFiles, "/sys/class/infiniband", "/sys/class/infiniband_verbs", "/sys/devices/verbena"};
constexpr int kMostLinks = 2;

std::array<char, PATH_MAX> own_folder;  // Written once, before the program has threads.

// Once the process may hold a folder of the tree, any relative path may lead there.
std::atomic<bool> has_visited = false;

[[gnu::constructor]] void find_own_folder() {
  if (may_be_in_tree(std::getenv("PWD"))) has_visited = true;
  Dl_info ignored{};
  void* module = nullptr;
  if (dladdr1(own_folder.data(), &ignored, &module, RTLD_DL_LINKMAP) != 0) {
    dlinfo(module, RTLD_DI_ORIGIN, own_folder.data());
  }
}

bool is_at_or_below(std::string_view path, std::string_view folder) {
  return path.starts_with(folder) && (path.size() == folder.size() || path[folder.size()] == '/');
}

bool is_in_tree(const Path& path) {
  return std::ranges::any_of(kTops, [&](auto top) { return is_at_or_below(path.view(), top); });
}

bool leads_to_tree(const Path& path) {
  return std::ranges::any_of(kTops, [&](auto top) { return is_at_or_below(top, path.view()); });
}

void set_real(std::string_view shown, Path& real) {
  real.truncate(0);
  for (const std::string_view part : {std::string_view(own_folder.data()), kTreeFolder, shown}) {
    real.append(part);
  }
}

bool is_same_file(const char* one, const char* other) {
  struct stat first{};
  struct stat second{};
  return stat(one, &first) == 0 && stat(other, &second) == 0 && first.st_dev == second.st_dev &&
         first.st_ino == second.st_ino;
}

// Resolves a path one name at a time, as the kernel does. The root is the empty path.
class Walk {
 public:
  explicit Walk(Place& place) : at_(place.shown), scratch_(place.real) {}

  [[nodiscard]] bool has_entered() const { return has_entered_; }

  bool start_at(int folder) {
    const bool is_known = scratch_.fill([folder](char* text, std::size_t room) -> ssize_t {
      if (folder == AT_FDCWD)
        return getcwd(text, room) != nullptr ? std::ssize(std::string_view(text)) : 0;
      std::array<char, 32> link;
      std::snprintf(link.data(), link.size(), "/proc/self/fd/%d", folder);
      return readlink(link.data(), text, room);
    });
    if (!is_known || scratch_.view().front() != '/') return false;
    if (scratch_.view() != "/") at_.append(scratch_.view());
    hide_real_folder();
    return true;
  }

  // Returns the rest of the path, from where it cannot be followed in the tree.
  std::string_view follow(std::string_view path, bool follows_last, int links = kMostLinks) {
    while (path.find_first_not_of('/') != std::string_view::npos) {
      path.remove_prefix(path.find_first_not_of('/'));
      const std::string_view name(path.begin(), std::ranges::find(path, '/'));
      path.remove_prefix(name.size());
      if (name == "..") {
        go_up();
      } else if (name != "." && !enter(name, follows_last || !path.empty(), links)) {
        break;
      }
    }
    return path;
  }

 private:
  // The kernel names a folder of the tree by where it really is.
  void hide_real_folder() {
    const std::size_t found = at_.view().rfind(kTreeFolder);
    if (found == std::string_view::npos) return;
    const std::size_t end = found + kTreeFolder.size();
    Path ours;
    set_real("", ours);
    scratch_.truncate(end);
    if (!is_same_file(scratch_.c_str(), ours.c_str())) return;
    scratch_.truncate(0);
    scratch_.append(at_.c_str() + end);
    has_entered_ = is_in_tree(scratch_);
    if (has_entered_) at_ = scratch_;
  }

  void go_up() {
    if (!at_.view().empty()) at_.truncate(at_.view().rfind('/'));
  }

  bool enter(std::string_view name, bool follows_link, int links) {
    at_.append("/");
    at_.append(name);
    if (!is_in_tree(at_)) return leads_to_tree(at_);
    has_entered_ = true;

    set_real(at_.view(), scratch_);
    std::array<char, 128> target;
    const ssize_t size = readlink(scratch_.c_str(), target.data(), target.size());
    if (size < 0) return errno == EINVAL;
    if (!follows_link || links == 0) return true;
    go_up();
    return follow({target.data(), static_cast<std::size_t>(size)}, true, links - 1).empty();
  }

  Path& at_;
  Path& scratch_;
  bool has_entered_ = false;
};

bool resolve(int folder, const char* path, bool follows_link, Place& place) {
  Walk walk(place);
  if (*path != '/' && !walk.start_at(folder)) return false;
  const std::string_view rest = walk.follow(path, follows_link);
  if (!walk.has_entered()) return false;

  place.kind = is_in_tree(place.shown) ? Place::Kind::kEntry : Place::Kind::kOutside;
  if (place.kind == Place::Kind::kOutside) {
    place.real = place.shown;
    if (place.real.view().empty()) place.real.append("/");
  } else {
    set_real(place.shown.view(), place.real);
    // Programs only look at these, and want a character device that they may write to.
    if (place.shown.view().starts_with(kDeviceFiles) && place.shown.view() != kDeviceFiles &&
        access(place.real.c_str(), F_OK) == 0) {
      place.kind = Place::Kind::kDeviceFile;
      place.real.truncate(0);
      place.real.append("/dev/null");
    }
  }
  place.real.append(rest);
  return place.shown.is_whole() && place.real.is_whole();
}

}  // namespace

void Path::append(std::string_view more) {
  if (more.size() >= text_.size() - size_) {
    is_whole_ = false;
    return;
  }
  std::ranges::copy(more, text_.begin() + size_);
  truncate(size_ + more.size());
}

bool may_be_in_tree(const char* path) {
  if (path == nullptr) return false;
  if (*path == '/') {
    const std::string_view top = path + std::strspn(path, "/.");
    if (!top.starts_with("sys/") && !top.starts_with("dev/")) return false;
  } else if (has_visited.load(std::memory_order_relaxed)) {
    return *path != '\0';
  }
  return std::ranges::any_of(std::array{"infiniband", "verbena", "rdma_cm"},
                             [path](const char* word) { return std::strstr(path, word); });
}

bool find_in_tree(int folder, const char* path, bool follows_link, Place& place) {
  const int errno_before = errno;
  if (own_folder[0] == '\0') find_own_folder();  // Another library's constructor is asking.
  const bool is_found = is_on() && resolve(folder, path, follows_link, place);
  errno = errno_before;
  if (is_found) has_visited.store(true, std::memory_order_relaxed);
  return is_found;
}

}  // namespace verbena::discovery
