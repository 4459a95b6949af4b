// `verbena run`: becomes another program, with the device preloaded.

#include <fcntl.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <cstdlib>
#include <filesystem>

#include <fmt/format.h>

#include "base/system_error.hpp"
#include "base/try.hpp"
#include "base/unique_fd.hpp"
#include "cli/commands/supervisor.hpp"
#include "cli/output/console.hpp"
#include "cli/process.hpp"
#include "cli/settings.hpp"
#include "rdma/library.hpp"

namespace verbena::cli {
namespace {

namespace fs = std::filesystem;

// What other software needs in order to run on the device. docs/recipes.md gives the reasons.
constexpr std::array<std::pair<const char*, const char*>, 7> kStackSettings{{
    {"UCX_FENCE_MODE", "weak"},
    {"UCX_WARN_UNUSED_ENV_VARS", "n"},
    {"OMPI_MCA_btl", "^ofi,openib,uct"},
    {"OMPI_MCA_pml_ucx_tls", "any"},
    {"OMPI_MCA_pml_ucx_devices", "any"},
    {"OMPI_MCA_opal_common_ucx_tls", "any"},
    {"OMPI_MCA_opal_common_ucx_devices", "any"},
}};

// What was there stays in front: a sanitizer's runtime, for one, must be loaded first.
void append_to_list(const char* variable, const std::string& item) {
  const char* value = std::getenv(variable);
  const std::string list = value != nullptr ? value : "";
  if ((":" + list + ":").find(":" + item + ":") != std::string::npos) return;
  setenv(variable, (list.empty() ? item : list + ":" + item).c_str(), 1);
}

bool everyone_can_enter(const fs::path& folder) {
  std::error_code ignored;
  if ((fs::status(folder, ignored).permissions() & fs::perms::others_exec) == fs::perms::none) {
    return false;
  }
  return !folder.has_relative_path() || everyone_can_enter(folder.parent_path());
}

// A second name for `folder`, which lasts as long as the descriptor is inherited.
Result<std::string> name_by_descriptor(const fs::path& folder) {
  constexpr long kOutOfTheWay = 200;  // Shell scripts reuse low numbers.
  const UniqueFd opened(open(folder.c_str(), O_PATH | O_DIRECTORY | O_CLOEXEC));
  // Or as high as the limit on descriptors allows.
  const auto lowest = static_cast<int>(std::min(kOutOfTheWay, sysconf(_SC_OPEN_MAX) - 1));
  const int inherited = opened ? fcntl(opened.get(), F_DUPFD, lowest) : -1;
  if (inherited < 0) {
    return fail(ErrorCode::kSystem,
                fmt::format("cannot keep {} open: {}", folder.string(), error_text()));
  }
  return fmt::format("/proc/self/fd/{}", inherited);
}

Result<std::vector<fs::path>> libraries_for(const fs::path& device) {
  std::vector libraries{device};
  const char* setting = std::getenv("VERBENA_DISCOVERY");
  const fs::path discovery = device.parent_path() / "libverbena-discovery.so";
  // VERBENA_DEVICE_LIBRARY may name a device that stands alone.
  std::error_code ignored;
  if ((setting == nullptr || std::string_view(setting) != "off") &&
      fs::exists(discovery, ignored)) {
    libraries.push_back(discovery);
  }
  for (const fs::path& library : libraries) {
    if (access(library.c_str(), R_OK) == 0) continue;
    return fail(ErrorCode::kUnsupported, fmt::format("cannot read {}: {}; let this user read it",
                                                     library.string(), error_text()));
  }
  return libraries;
}

// The loader has no quoting, and a command that root starts may become a user to whom the path is
// closed. In both cases the device is preloaded by name, and found on the search path.
Result<> preload(const fs::path& device) {
  const std::vector<fs::path> libraries = VERBENA_TRY(libraries_for(device));
  const std::string folder = device.parent_path();
  const bool is_searchable = folder.find_first_of(":;$") == std::string::npos;
  const bool stays_open = geteuid() != 0 || everyone_can_enter(folder);
  if (is_searchable && stays_open && folder.find(' ') == std::string::npos) {
    for (const fs::path& library : libraries) append_to_list("LD_PRELOAD", library);
    return {};
  }
  for (const fs::path& library : libraries) append_to_list("LD_PRELOAD", library.filename());
  if (is_searchable) append_to_list("LD_LIBRARY_PATH", folder);
  if (is_searchable && stays_open) return {};
  return name_by_descriptor(folder).map(
      [](const std::string& name) { append_to_list("LD_LIBRARY_PATH", name); });
}

Result<> check_options_suit_link(const RunCommand& command) {
  const char* link = std::getenv("VERBENA_LINK");
  if (link != nullptr && std::string_view(link) == "roce") {
    if (command.rnr_grace.value_or(std::chrono::microseconds()).count() == 0) return {};
    return fail(ErrorCode::kInvalidArgument, "--rnr-grace: the RoCE link cannot hold a SEND");
  }
  if (!command.pcap.empty()) {
    return fail(ErrorCode::kInvalidArgument, "--pcap: only --link roce has packets to capture");
  }
  return {};
}

// The device's processes append to it.
Result<> begin_capture(const std::string& path) {
  if (path.empty()) return {};
  const UniqueFd file(open(path.c_str(), O_WRONLY | O_CREAT | O_TRUNC | O_CLOEXEC, 0666));
  if (!file)
    return fail(ErrorCode::kSystem, fmt::format("cannot write {}: {}", path, error_text()));
  std::error_code ignored;
  setenv("VERBENA_PCAP", fs::absolute(path, ignored).c_str(), 1);
  return {};
}

ExitStatus become(const std::vector<std::string>& command) {
  const std::vector<char*> words = argument_vector(command);
  execvp(words.front(), words.data());
  const int error = errno;
  console::error(fmt::format("cannot run '{}': {}", words.front(), error_text(error)));
  return error == ENOENT ? kExitNotFound : kExitCannotExecute;
}

}  // namespace

ExitStatus execute(const RunCommand& command) {
  if (const Result<> preloaded = rdma::soft_library_path().and_then(preload); !preloaded) {
    console::error(preloaded.error().message);
    return kExitFailed;
  }
  // A program built with AddressSanitizer refuses any preload, lest it replace malloc. Ours does
  // not.
  append_to_list("ASAN_OPTIONS", "verify_asan_link_order=0");
  for (const auto& [name, value] : kStackSettings) setenv(name, value, 0);
  choose_link(command.link);
  if (const Result<> begun =
          check_options_suit_link(command).and_then([&] { return begin_capture(command.pcap); });
      !begun) {
    console::error(begun.error().message);
    return begun.error().code == ErrorCode::kInvalidArgument ? kExitUsage : kExitFailed;
  }
  if (!command.address.empty()) setenv("VERBENA_ADDRESS", command.address.c_str(), 1);
  if (command.rnr_grace) {
    setenv("VERBENA_RNR_GRACE_US", std::to_string(command.rnr_grace->count()).c_str(), 1);
  }
  if (command.check) setenv("VERBENA_CHECK", "1", 1);
  if (command.seed) setenv("VERBENA_SEED", std::to_string(*command.seed).c_str(), 1);
  if (command.faults.empty() && command.trace.empty() && !command.check && !command.require_use) {
    return become(command.words);
  }
  return supervise(command, [&] { return become(command.words); });
}

}  // namespace verbena::cli
