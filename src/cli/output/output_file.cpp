#include "cli/output/output_file.hpp"

#include <fcntl.h>
#include <sys/stat.h>

#include <cstdio>
#include <limits>
#include <random>

#include <fmt/format.h>

#include "base/system_error.hpp"
#include "base/try.hpp"
#include "cli/output/console.hpp"

namespace verbena::cli {
namespace {

namespace fs = std::filesystem;

constexpr mode_t kPrivate = 0600;

// It can be read only by setting it, so that is done before there are threads.
const mode_t kUmask = [] {
  const mode_t mask = umask(0);
  umask(mask);
  return mask;
}();

// Also follows a link to a file that does not exist yet, as the shell's `>` does.
fs::path follow_links(const std::string& given) {
  std::error_code error;
  fs::path path = fs::absolute(given, error);
  constexpr int kMostLinks = 40;  // A loop is left for stat to report.
  for (int links = 0; links < kMostLinks && fs::is_symlink(path, error); ++links) {
    path = path.parent_path() / fs::read_symlink(path, error);
  }
  return path;
}

fs::path draft_name_beside(const fs::path& target) {
  std::random_device random;
  return target.parent_path() / fmt::format(".verbena-{:08x}{:08x}.part", random(), random());
}

// In a folder such as /tmp, only a file's owner may replace it.
bool sticky_folder_protects(const fs::path& target, const struct stat& file) {
  struct stat folder{};
  if (stat(target.parent_path().c_str(), &folder) != 0) return false;
  const uid_t user = geteuid();
  return (folder.st_mode & S_ISVTX) != 0 && user != 0 && user != file.st_uid &&
         user != folder.st_uid;
}

bool is_mount_point(const fs::path& path) {
  struct statx file{};
  return statx(AT_FDCWD, path.c_str(), 0, 0, &file) == 0 &&
         (file.stx_attributes & STATX_ATTR_MOUNT_ROOT) != 0;
}

bool is_unsupported(int error) {
  return error == EPERM || error == EACCES || error == EINVAL || error == EOPNOTSUPP ||
         error == ENOSYS;
}

bool exchange_names(const fs::path& first, const fs::path& second) {
  return renameat2(AT_FDCWD, first.c_str(), AT_FDCWD, second.c_str(), RENAME_EXCHANGE) == 0;
}

}  // namespace

OutputFile::~OutputFile() {
  if (!draft_.empty()) unlink(draft_.c_str());
}

Result<> OutputFile::open() {
  std::error_code ignored;
  target_ = numbered_path_ ? fs::absolute(path_, ignored) : follow_links(path_);
  if (const Result<> usable = check_target(); !usable) return usable;

  // With no name, the file vanishes however this process ends. It is named later through /proc.
  file_.reset(::open(target_.parent_path().c_str(), O_TMPFILE | O_RDWR | O_CLOEXEC, kPrivate));
  if (file_ && access(unnamed_path().c_str(), F_OK) == 0) return {};

  const fs::path draft = draft_name_beside(target_);
  file_.reset(::open(draft.c_str(), O_CREAT | O_EXCL | O_RDWR | O_CLOEXEC, kPrivate));
  if (!file_) return cannot_write(error_text());
  draft_ = draft;
  return {};
}

Result<> OutputFile::resize(std::uint64_t size) {
  if (size > std::uint64_t{std::numeric_limits<off_t>::max()}) {
    return cannot_write(error_text(EFBIG));
  }
  if (ftruncate(fd(), static_cast<off_t>(size)) != 0) return cannot_write(error_text());
  return {};
}

std::uint64_t OutputFile::size() const {
  struct stat status{};
  return fstat(fd(), &status) == 0 ? status.st_size : 0;
}

void OutputFile::start_writeback() const { sync_file_range(fd(), 0, 0, SYNC_FILE_RANGE_WRITE); }

Result<> OutputFile::seal(mode_t permissions) {
  // The wait for a sender may have been long.
  VERBENA_TRY(check_target());
  VERBENA_TRY(set_owner_and_mode(permissions));
  if (fsync(fd()) != 0) return cannot_write(error_text());
  return draft_.empty() ? give_draft_name() : Result<>();
}

Result<> OutputFile::set_owner_and_mode(mode_t permissions) {
  struct stat replaced{};
  const bool replaces = !numbered_path_ && stat(target_.c_str(), &replaced) == 0;
  if (!replaces && !numbered_path_ && errno != ENOENT) return cannot_write(error_text());
  // Neither call is possible for every user and file system, and the data is no worse for that.
  if (replaces && fchown(fd(), replaced.st_uid, replaced.st_gid) != 0 && !is_unsupported(errno)) {
    return cannot_write("setting its owner: " + error_text());
  }
  const mode_t mode = replaces ? replaced.st_mode & ACCESSPERMS : permissions & ~kUmask;
  if (fchmod(fd(), mode) != 0 && !is_unsupported(errno)) {
    return cannot_write("setting its permissions: " + error_text());
  }
  return {};
}

Result<> OutputFile::publish_as_new() {
  const auto take_name = [this] {
    const char* name = path_.c_str();
    if (renameat2(AT_FDCWD, draft_.c_str(), AT_FDCWD, name, RENAME_NOREPLACE) == 0) return true;
    // NFS lacks that flag.
    if (errno != EINVAL || link(draft_.c_str(), name) != 0) return false;
    unlink(draft_.c_str());
    return true;
  };
  for (unsigned number = 2; !take_name(); ++number) {
    if (errno != EEXIST) return cannot_write(error_text());
    path_ = numbered_path_(number);
  }
  if (sync_folder()) return draft_.clear(), Result<>();
  draft_ = path_;
  return cannot_write("syncing its folder: " + error_text());
}

Result<> OutputFile::publish() {
  if (numbered_path_) return publish_as_new();
  VERBENA_TRY(check_target());
  // An exchange keeps the old file, so that it can be put back. Not every file system has one.
  const bool is_new = access(target_.c_str(), F_OK) != 0 && errno == ENOENT;
  const bool has_exchanged = !is_new && exchange_names(draft_, target_);
  if (!has_exchanged && rename(draft_.c_str(), target_.c_str()) != 0) {
    return cannot_write(error_text());
  }
  if (!sync_folder()) {
    const std::string why = "syncing its folder: " + error_text();
    const bool is_undone = has_exchanged ? exchange_names(draft_, target_)
                                         : is_new && rename(target_.c_str(), draft_.c_str()) == 0;
    if (is_undone) return cannot_write(why);
    console::note(fmt::format("{} is whole, but may not survive a crash ({})", path_, why));
  }
  if (has_exchanged && unlink(draft_.c_str()) != 0) {
    const std::string why = error_text();
    console::note(fmt::format("Remove the old {}, now {} ({})", path_, draft_.string(), why));
  }
  draft_.clear();
  return {};
}

std::optional<std::string> OutputFile::keep_draft() {
  const fs::path draft = std::exchange(draft_, {});
  return access(draft.c_str(), F_OK) == 0 ? std::optional(draft.string()) : std::nullopt;
}

bool OutputFile::sync_folder() const {
  const UniqueFd folder(::open(target_.parent_path().c_str(), O_RDONLY | O_CLOEXEC));
  if (folder && fsync(folder.get()) == 0) return true;
  // A folder may be closed to reading, or on a file system that cannot sync one.
  return (!folder || is_unsupported(errno)) && syncfs(fd()) == 0;
}

Result<> OutputFile::check_target() const {
  if (numbered_path_) return {};
  if (!target_.has_filename()) return cannot_write("that is not the name of a file");
  struct stat existing{};
  if (stat(path_.c_str(), &existing) != 0) {
    return errno == ENOENT ? Result<>() : cannot_write(error_text());
  }
  if (S_ISDIR(existing.st_mode)) return cannot_write("it is a directory; name a file in it");
  if (!S_ISREG(existing.st_mode) || is_mount_point(target_)) {
    return cannot_write("only an ordinary file can be replaced whole; choose another path");
  }
  if (faccessat(AT_FDCWD, target_.c_str(), W_OK, AT_EACCESS) != 0) {
    return cannot_write(error_text());
  }
  if (sticky_folder_protects(target_, existing)) {
    return cannot_write("it belongs to another user; choose another path");
  }
  return {};
}

Result<> OutputFile::give_draft_name() {
  const fs::path draft = draft_name_beside(target_);
  if (linkat(AT_FDCWD, unnamed_path().c_str(), AT_FDCWD, draft.c_str(), AT_SYMLINK_FOLLOW) != 0) {
    return cannot_write(error_text());
  }
  draft_ = draft;
  return {};
}

std::string OutputFile::unnamed_path() const { return fmt::format("/proc/self/fd/{}", fd()); }

tl::unexpected<Error> OutputFile::cannot_write(std::string_view why) const {
  return fail(ErrorCode::kSystem, fmt::format("cannot write {}: {}", path_, why));
}

}  // namespace verbena::cli
