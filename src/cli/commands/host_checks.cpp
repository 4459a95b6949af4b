#include "cli/commands/host_checks.hpp"

#include <sys/resource.h>
#include <sys/uio.h>
#include <sys/wait.h>
#include <unistd.h>

#include <fstream>
#include <sstream>

#include <fmt/format.h>

#include "base/system_error.hpp"
#include "base/text.hpp"
#include "base/thread.hpp"
#include "base/unique_fd.hpp"
#include "cli/process.hpp"
#include "errors/guarded.hpp"
#include "memory/features.hpp"
#include "memory/userfault.hpp"
#include "rdma/connection_manager.hpp"
#include "verbena/verbena.hpp"

namespace verbena::cli {
namespace {

Finding found(std::string name, std::string detail) {
  return {.name = std::move(name), .ok = true, .detail = std::move(detail)};
}

Finding missing(std::string name, std::string detail, std::string remedy) {
  return {.name = std::move(name), .detail = std::move(detail), .remedy = std::move(remedy)};
}

// An error that names a limit has its remedy with it. For any other, `usual` holds.
Finding blame_limit(const Error& error, Finding usual) {
  const std::size_t cause_ends = find_limit_in(error.message);
  if (cause_ends == std::string::npos) return usual;
  const std::string rest = error.message.substr(cause_ends + 2);
  return missing(usual.name, error.message.substr(0, cause_ends), rest.substr(0, rest.find(';')));
}

// The probe does not say why it found no userfaultfd.
Finding unless_short_of_userfaultfd(Finding usual) {
  const Expected<memory::Userfault> trial = memory::Userfault::open(0);
  return trial ? usual : blame_limit(trial.error(), std::move(usual));
}

Finding essential(Finding finding) {
  finding.essential = true;
  return finding;
}

Finding soft_device() {
  constexpr const char* kName = "software device";
  const Result<const rdma::Library*> library = rdma::soft_library();
  if (!library) {
    return blame_limit(
        library.error(),
        missing(kName, library.error().message,
                "keep bin/verbena and lib/verbena/ in one tree, readable by this user"));
  }
  return found(kName, fmt::format("{}, from {}", fmt::join(rdma::device_names(**library), ", "),
                                  *rdma::soft_library_path()));
}

Finding system_devices() {
  constexpr const char* kName = "system devices";
  if (rdma::is_soft_device_preloaded()) {
    return missing(kName, "hidden by the preloaded software device",
                   "to use an adapter, do without `verbena run`");
  }
  const Result<const rdma::Library*> library = rdma::system_library();
  if (!library) {
    return blame_limit(library.error(),
                       missing(kName, "rdma-core is not installed, so the software device is used",
                               "to use an adapter: apt-get install librdmacm1 ibverbs-providers"));
  }
  const std::vector<std::string> names = rdma::device_names(**library);
  if (names.empty()) {
    return missing(kName, "none, so the software device is used",
                   "to use an adapter, load its driver and rdma_ucm, and allow /dev/infiniband");
  }
  return found(kName, fmt::format("{}", fmt::join(names, ", ")));
}

// The errno of a child's attempt to read its parent. Yama's usual setting allows only the reverse,
// so this is the test of whether unrelated processes can.
Result<int> direct_copy_error() {
  char original = 1;
  char copy = 0;
  const pid_t parent = getpid();
  const pid_t child = fork();
  if (child < 0) return cannot_start_process();
  if (child == 0) {
    const iovec to{&copy, 1};
    const iovec from{&original, 1};
    _exit(process_vm_readv(parent, &to, 1, &from, 1, 0) == 1 ? 0 : errno);
  }
  int status = 0;
  if (waitpid(child, &status, 0) < 0) return errno;
  return WIFEXITED(status) ? WEXITSTATUS(status) : EPERM;
}

Finding direct_copy() {
  constexpr const char* kName = "direct copy";
  const Result<int> tried = direct_copy_error();
  if (!tried) {
    return blame_limit(tried.error(),
                       missing(kName, tried.error().message, "allow fork, for this check"));
  }
  const int error = *tried;
  if (error == 0) return found(kName, "processes on this host exchange data in one copy");
  int yama_scope = 0;
  std::ifstream("/proc/sys/kernel/yama/ptrace_scope") >> yama_scope;
  return missing(
      kName, fmt::format("process_vm_readv: {}; data is copied twice", error_text(error)),
      yama_scope > 0
          ? "sysctl kernel.yama.ptrace_scope=0, which lets a user's processes trace each other"
          : "allow process_vm_readv and process_vm_writev in the seccomp profile");
}

Finding dirty_tracking(const memory::Features& features) {
  constexpr const char* kName = "dirty tracking";
  if (features.asynchronous_protection) return found(kName, "asynchronous write protection");
  if (features.synchronous_protection) {
    return missing(kName, "only synchronous write protection, which slows the workload more",
                   "use Linux 6.7 or later (6.10 on arm64)");
  }
  return missing(kName, "no write protection; the application must supply a bitmap",
                 features.userfaultfd
                     ? "use Linux 6.7 or later (6.10 on arm64), with CONFIG_PTE_MARKER_UFFD_WP"
                     : "allow userfaultfd");
}

Finding userfaultfd(const memory::Features& features) {
  constexpr const char* kName = "userfaultfd";
  if (features.kernel_faults && features.userfaultfd) {
    return found(kName, "sees faults in user and kernel mode");
  }
  if (features.userfaultfd) {
    return missing(kName, "sees faults in user mode only, not in system calls or KVM",
                   "grant CAP_SYS_PTRACE, or sysctl vm.unprivileged_userfaultfd=1");
  }
  return missing(kName, "forbidden or absent",
                 "allow userfaultfd in the seccomp profile, on a kernel with CONFIG_USERFAULTFD");
}

Finding huge_pages(const memory::Features& features) {
  constexpr const char* kName = "huge pages";
  if (features.transparent_huge_pages != "never") {
    return found(kName, "transparent, in mode " + features.transparent_huge_pages);
  }
  return missing(kName, "switched off, so a destination fills its memory more slowly",
                 "echo madvise >/sys/kernel/mm/transparent_hugepage/enabled");
}

Finding locked_memory(bool has_adapter) {
  constexpr const char* kName = "locked memory";
  rlimit limit{};
  getrlimit(RLIMIT_MEMLOCK, &limit);
  if (limit.rlim_cur == RLIM_INFINITY) return found(kName, "unlimited");
  const std::string size = size_text(std::uint64_t{limit.rlim_cur});
  if (!has_adapter) return found(kName, size + "; the software device locks none");
  return missing(kName, size + ", and an adapter locks what is registered",
                 "ulimit -l unlimited, or grant CAP_IPC_LOCK");
}

// Of one that has RoCE's port on any address. Listening there would be no harmless way to find out.
std::optional<uid_t> other_user_of_roce_port() {
  for (const char* path : {"/proc/net/udp", "/proc/net/udp6"}) {
    std::ifstream table(path);
    for (std::string line; std::getline(table, line);) {
      std::istringstream fields(line);
      std::string local;
      std::string skipped;
      uid_t user = 0;
      fields >> skipped >> local >> skipped >> skipped >> skipped >> skipped >> skipped >> user;
      if (fields && local.ends_with(":12B7") && user != geteuid()) return user;
    }
  }
  return std::nullopt;
}

Finding roce_port() {
  constexpr const char* kName = "RoCE port";
  if (const std::optional<uid_t> user = other_user_of_roce_port()) {
    return missing(
        kName,
        fmt::format("user {} has UDP port 4791 on an address, where the RoCE link fails", *user),
        std::string(rdma::kRemedyForRocePort));
  }
  const Result<Receiver> receiver = Receiver::listen("127.0.0.1:0", {.link = Link::kRoce});
  if (receiver) return found(kName, "UDP port 4791 of 127.0.0.1 can be used for the RoCE link");
  return blame_limit(
      receiver.error(),
      missing(kName, "UDP port 4791 of 127.0.0.1 cannot be used, so the RoCE link fails",
              std::string(rdma::kRemedyForRocePort)));
}

Finding udp_buffers() {
  constexpr const char* kName = "UDP buffers";
  constexpr int kWanted = 4 << 20;  // As the RoCE link asks. Linux grants twice what it allows.
  const UniqueFd probe(socket(AF_INET, SOCK_DGRAM | SOCK_CLOEXEC, 0));
  int least = kWanted;
  for (const int buffer : {SO_RCVBUF, SO_SNDBUF}) {
    int granted = 0;
    socklen_t size = sizeof granted;
    setsockopt(probe.get(), SOL_SOCKET, buffer, &kWanted, sizeof kWanted);
    getsockopt(probe.get(), SOL_SOCKET, buffer, &granted, &size);
    least = std::min(least, granted / 2);
  }
  if (least == kWanted) return found(kName, "4 MiB or more");
  return missing(kName,
                 size_text(static_cast<std::uint64_t>(least)) + ", which slows the RoCE link",
                 fmt::format("sysctl net.core.rmem_max={0} net.core.wmem_max={0}", kWanted));
}

// Moves a little memory between two threads.
Result<Report> migrate_over_loopback() {
  std::vector<std::byte> original(std::size_t{1} << 20, std::byte{0x5a});
  std::vector<std::byte> copy(original.size());
  std::stop_source sent;
  SendOptions options;
  options.device = Device::kSoft;
  options.timeout = std::chrono::seconds(5);
  options.cancel = sent.get_token();

  std::string shortage;  // For which the receiver turned the sender away.
  Options receivers = options;
  receivers.on_log = [&](const std::string& line) {
    if (find_limit_in(line) != std::string::npos) shortage = line;
  };

  Result<Receiver> receiver = Receiver::listen("127.0.0.1:0", receivers);
  if (!receiver) return tl::unexpected(receiver.error());
  const std::string address = receiver->address();
  const auto place = [&](auto) { return std::vector<DestinationRegion>{{.memory = copy}}; };
  const Source source{.regions = {{"trial", original}}, .tracking = Tracking::kNone};
  Report received;
  std::jthread receiving =
      start_thread("trial-receiver", [&] { received = receiver->receive({.place = place}); });
  Report report = send(source, address, options);
  sent.request_stop();
  receiving.join();

  // The sender may have seen only the effect.
  if (received.error && received.error->code == ErrorCode::kSystem)
    return tl::unexpected(*received.error);
  if (report.error && !shortage.empty()) return fail(ErrorCode::kSystem, shortage);
  if (report.error) return tl::unexpected(*report.error);
  if (copy != original) return fail(ErrorCode::kSystem, "the memory arrived damaged");
  return report;
}

Finding trial_migration() {
  constexpr const char* kName = "trial migration";
  const Result<Report> report = guarded(migrate_over_loopback);
  if (report) return found(kName, fmt::format("1 MiB arrived whole, {} link", report->link));
  return blame_limit(report.error(),
                     missing(kName, report.error().message,
                             "allow sockets on 127.0.0.1; in a new network namespace: ip link set "
                             "lo up; or raise a low ulimit -n or -v"));
}

}  // namespace

std::vector<Finding> examine_machine() {
  const Finding copying = direct_copy();  // It forks, so it goes before the device starts threads.
  const Finding device = essential(soft_device());
  const Finding adapters = system_devices();
  const memory::Features features = memory::probe_features();
  std::vector<Finding> findings{device,
                                adapters,
                                copying,
                                unless_short_of_userfaultfd(userfaultfd(features)),
                                unless_short_of_userfaultfd(dirty_tracking(features)),
                                huge_pages(features),
                                found("zero detection", features.vector_instructions),
                                locked_memory(adapters.ok),
                                udp_buffers()};
  if (device.ok) findings.insert(findings.end(), {roce_port(), essential(trial_migration())});
  return findings;
}

}  // namespace verbena::cli
