// `verbena keygen`: writes a new key.

#include <fcntl.h>
#include <sys/stat.h>

#include <csignal>

#include <fmt/format.h>

#include "base/system_error.hpp"
#include "base/try.hpp"
#include "base/unique_fd.hpp"
#include "cli/output/console.hpp"
#include "cli/settings.hpp"

namespace verbena::cli {
namespace {

// An old key is never replaced: other hosts may still depend on it.
Result<> write_new_key(const std::string& path) {
  const auto cannot_write = [&](int error) {
    return fail(ErrorCode::kSystem,
                fmt::format("cannot write {}: {}{}", path, error_text(error),
                            error == EEXIST ? "; remove it first, or give another name" : ""));
  };
  const std::string line = VERBENA_TRY(Key::generate()).text() + "\n";
  constexpr mode_t kPrivate = S_IRUSR | S_IWUSR;
  const UniqueFd file(open(path.c_str(), O_CREAT | O_EXCL | O_WRONLY | O_CLOEXEC, kPrivate));
  if (!file) return cannot_write(errno);
  fchmod(file.get(), kPrivate);  // Whatever the umask.
  // Only the write after a short one says why it was short.
  std::string_view rest = line;
  for (ssize_t written = 0; written >= 0 && !rest.empty();) {
    written = write(file.get(), rest.data(), rest.size());
    if (written > 0) rest.remove_prefix(written);
  }
  if (rest.empty() && fsync(file.get()) == 0) return {};
  const int error = errno;
  unlink(path.c_str());
  return cannot_write(error);
}

}  // namespace

ExitStatus execute(const KeygenCommand& command) {
  std::signal(SIGXFSZ, SIG_IGN);
  if (const Result<> written = write_new_key(command.file); !written) {
    console::error(written.error().message);
    return kExitFailed;
  }
  console::success(fmt::format("Wrote {}; copy it to the other host, and give both ends --key-file",
                               command.file));
  return kExitDone;
}

}  // namespace verbena::cli
