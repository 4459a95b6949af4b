// The demo's second process: takes the workload, lets it run on, and checks it.

#include "verbena/destination.hpp"

#include <ifaddrs.h>
#include <sys/prctl.h>
#include <unistd.h>

#include <algorithm>
#include <csignal>

#include <fmt/format.h>

#include "base/socket_address.hpp"
#include "cli/commands/interrupt.hpp"
#include "cli/demo/destination_process.hpp"
#include "cli/demo/memory.hpp"
#include "cli/demo/roles.hpp"
#include "cli/demo/workload.hpp"
#include "cli/output/console.hpp"
#include "cli/process.hpp"

namespace verbena::cli::demo {
namespace {

// IPv4 comes first. Loopback belongs to no RDMA device.
std::vector<SocketAddress> network_addresses() {
  std::vector<SocketAddress> addresses;
  ifaddrs* interfaces = nullptr;
  if (getifaddrs(&interfaces) != 0) return addresses;
  for (const ifaddrs* entry = interfaces; entry != nullptr; entry = entry->ifa_next) {
    const std::optional<SocketAddress> address = SocketAddress::from(entry->ifa_addr);
    if (address && !address->is_loopback()) addresses.push_back(*address);
  }
  freeifaddrs(interfaces);
  std::ranges::sort(addresses, {}, &SocketAddress::family);
  return addresses;
}

Result<Receiver> listen_on_this_host(const Options& options) {
  if (options.device != Device::kSystem) return Receiver::listen("127.0.0.1:0", options);
  std::string cause = "this host has no network address";
  for (const SocketAddress& address : network_addresses()) {
    Result<Receiver> receiver = Receiver::listen(address.text(), options);
    if (receiver) return receiver;
    if (address.family() == AF_INET) cause = receiver.error().message;
  }
  return fail(ErrorCode::kUnsupported, "no address belongs to a system RDMA device: " + cause);
}

ExitStatus report_to_source(const Result<std::string>& result) {
  const bool heard = result ? tell_source(News::kVerified, *result)
                            : tell_source(News::kFailed, result.error().message);
  // A dying source may close its link a moment before its socket.
  if (!heard || wait_for_input(STDIN_FILENO, std::chrono::seconds(1))) {
    console::error("the demo's source process died, so its destination ends too" +
                   (result ? "" : ": " + result.error().message));
    return kExitFailed;
  }
  return result ? kExitDone : kExitFailed;
}

// Returns the text of News::kVerified.
Result<std::string> take_workload(const DemoCommand& command, const Options& options) {
  // Only addresses so far: the pages are allocated as they arrive, within the migration's time.
  const Result<Memory> memory = Memory::allocate(command.mapping);
  if (!memory) return tl::unexpected(memory.error());
  Workload workload(memory->bytes().first(command.size), command);

  Result<Receiver> receiver = listen_on_this_host(options);
  if (!receiver) return tl::unexpected(receiver.error());
  tell_source(News::kListening, receiver->address());

  std::uint64_t rewritten_before = 0;
  const Report report = receiver->receive({
      .place = [&](std::span<const RegionInfo> regions) -> Result<std::vector<DestinationRegion>> {
        if (regions.size() != 1 || regions[0].name != kRegionName ||
            regions[0].size != command.mapping) {
          return fail(ErrorCode::kRefused,
                      "the regions do not match: this receiver takes only its demo's workload");
        }
        return std::vector<DestinationRegion>{{.memory = memory->bytes(), .zeroed = true}};
      },
      .load_state =
          [&](std::span<const std::byte> state) {
            return workload.load(state).map([&] {
              workload.spoil(command.spoil);
              rewritten_before = workload.pages_rewritten();
            });
          },
      .resume = [&] { workload.resume(); },
      .touches_only_in_user_mode = true,
  });
  // The writers may be waiting for pages that will never come, and cannot be ended.
  if (report.status == Status::kIncomplete) _exit(report_to_source(tl::unexpected(*report.error)));
  if (report.error) return tl::unexpected(*report.error);

  const std::chrono::nanoseconds downtime = workload.downtime();
  std::this_thread::sleep_for(std::chrono::milliseconds(50));  // Its life here, in brief.
  workload.pause();
  return workload.check().map([&] {
    const Faults faults = workload.longest_touches(report.faults.count());
    std::string news =
        fmt::format("{} {} {}", downtime.count(), workload.pages_rewritten() - rewritten_before,
                    faults.blocked.count());
    for (const auto& [below, count] : faults.histogram) {
      news += fmt::format(" {} {}", below.count(), count);
    }
    return news;
  });
}

}  // namespace

ExitStatus be_destination(const DemoCommand& command) try {
  prctl(PR_SET_NAME, "verbena");  // It was started as /proc/self/exe.
  std::signal(SIGTTOU, SIG_IGN);  // It is not in the terminal's foreground, yet may have to write.
  // This comes first: while the key is unread, it looks like the source's end.
  const Result<std::optional<Key>> key = key_from_source();
  if (!key) return report_to_source(tl::unexpected(key.error()));
  const Interrupt interrupt(/*lifeline=*/STDIN_FILENO);
  Options options = command.options;
  options.cancel = interrupt.token();
  options.key = *key;
  // The source tells the story, but cannot know of this process's shortages.
  options.on_log = [](const std::string& line) {
    if (find_limit_in(line) != std::string::npos) console::note("at the destination: " + line);
  };

  return report_to_source(take_workload(command, options));
} catch (const std::exception& error) {
  return report_to_source(tl::unexpected(shortage_behind(error)));
}

}  // namespace verbena::cli::demo
