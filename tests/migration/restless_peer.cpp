// restless_peer send|receive MODE ADDRESS TIMEOUT_MS SEED [WORD...]
//
// One end of a live migration of a RestlessWorkload, which reports as live_peer does. A word is one
// of the workload's habits, `verify`, or a limit:
//
//   descriptors=N, threads=N, mib=N   it has only this much to spare
//   squeeze=MS                        once the workload has arrived, it has no descriptor for so
//   long

#include <sched.h>
#include <sys/prctl.h>
#include <sys/resource.h>

#include <filesystem>
#include <fstream>
#include <map>

#include "cli/output/json.hpp"
#include "migration/restless_workload.hpp"
#include "rdma/library.hpp"
#include "rdma/test_device.hpp"
#include "verbena/verbena.hpp"

using namespace verbena;

namespace {

using Limits = std::map<std::string, rlim_t>;

// Without iostreams, which give up for good when a signal interrupts them.
void tell(const std::string& text) { dprintf(STDERR_FILENO, "%s\n", text.c_str()); }

void tell_time(const char* event) {
  dprintf(STDERR_FILENO, "%s %ld\n", event,
          std::chrono::steady_clock::now().time_since_epoch().count());
}

rlim_t entries_in(const char* folder) {
  return std::distance(std::filesystem::directory_iterator(folder), {});
}

// Returns the limit as it was.
rlim_t set_limit(int resource, rlim_t value) {
  rlimit limit{};
  getrlimit(resource, &limit);
  std::swap(limit.rlim_cur, value);
  setrlimit(resource, &limit);
  return value;
}

// The limit on threads counts all of a user's, and root is exempt.
void become_a_user_alone() {
  std::ignore = rdma::soft_library();  // That user may not be able to read it.
  const bool has = getuid() == 0 ? setuid(100'000 + getpid()) == 0 : unshare(CLONE_NEWUSER) == 0;
  if (!has) tell("cannot count threads");
  prctl(PR_SET_DUMPABLE, 1);
}

// Returns what lifts them again.
std::function<void()> impose(const Limits& limits) {
  rlim_t mapped_pages = 0;
  std::ifstream("/proc/self/statm") >> mapped_pages;
  const std::map<std::string, std::tuple<int, rlim_t, rlim_t>> used{
      {"descriptors", {RLIMIT_NOFILE, entries_in("/proc/self/fd"), 1}},
      {"threads", {RLIMIT_NPROC, entries_in("/proc/self/task"), 1}},
      {"mib", {RLIMIT_AS, mapped_pages * getpagesize(), 1 << 20}}};
  std::map<int, rlim_t> before;
  for (const auto& [name, spare] : limits) {
    if (!used.contains(name)) continue;
    const auto [resource, now, unit] = used.at(name);
    before[resource] = set_limit(resource, now + spare * unit);
  }
  return [before] {
    for (const auto& [resource, value] : before) set_limit(resource, value);
  };
}

cli::Outcome depart(test::RestlessWorkload& workload, const char* address,
                    const SendOptions& options, const Limits& limits) {
  const auto resume = [&] { tell_time("runs"), workload.resume(); };
  const auto pause = [&] {
    workload.pause();
    workload.protect_some();
    tell_time("stops");
    return Result<>();
  };
  const Source source{
      .regions = {{"ram", workload.memory()}},
      .pause = pause,
      .save_state = [&] { return workload.save(); },
      .resume = resume,
      .collect_dirty = [&](auto, auto) { return workload.allow_protection(), Result<>(); }};
  resume();
  const auto lift = impose(limits);
  cli::Outcome outcome{send(source, address, options)};
  lift();
  workload.pause();
  outcome.source_intact = workload.is_right();
  return outcome;
}

cli::Outcome arrive(test::RestlessWorkload& workload, const char* address, const Options& options,
                    const Limits& limits) {
  const auto resume = [&] {
    tell_time("runs");
    // If pages are lost, a thread in the profiler's handler waits for ever. This one must report.
    sigset_t profiler;
    sigemptyset(&profiler);
    sigaddset(&profiler, SIGALRM);
    pthread_sigmask(SIG_BLOCK, &profiler, nullptr);
    workload.allow_protection();
    workload.resume();
    if (!limits.contains("squeeze")) return;
    const rlim_t before = set_limit(RLIMIT_NOFILE, 3);
    std::this_thread::sleep_for(std::chrono::milliseconds(limits.at("squeeze")));
    set_limit(RLIMIT_NOFILE, before);
  };
  const Destination destination{
      .place =
          [&](auto) {
            return tell("placing"), std::vector<DestinationRegion>{{workload.memory()}};
          },
      .load_state = [&](auto state) { return workload.load(state), Result<>(); },
      .resume = resume,
      .touches_only_in_user_mode = true};
  const auto lift = impose(limits);
  Result<Receiver> receiver = Receiver::listen(address, options);
  if (receiver) tell("listening on " + receiver->address());
  cli::Outcome outcome{receiver ? receiver->receive(destination)
                                : Report{.error = receiver.error()}};
  lift();
  if (outcome.report.status != Status::kCompleted) return outcome;
  workload.pause();
  outcome.verified = workload.is_right();
  return outcome;
}

}  // namespace

int main(int count, char** words) {
  if (count < 6) return 2;
  const std::set<std::string> habits(words + 6, words + count);
  Limits limits;
  for (const std::string& word : habits) {
    const std::size_t equals = word.find('=');
    if (equals != std::string::npos) limits[word.substr(0, equals)] = std::stoul(&word[equals + 1]);
  }
  const std::string_view mode = words[2];
  SendOptions options{test::usual_options()};
  options.timeout = std::chrono::milliseconds(std::stoul(words[4]));
  options.on_log = tell;
  if (mode != "precopy") options.mode = mode == "auto" ? Mode::kAuto : Mode::kPostcopy;
  if (mode == "auto") options.max_downtime = std::chrono::milliseconds(2);
  options.max_bandwidth = 64 << 20;
  options.verify = habits.contains("verify");

  const bool is_source = std::string_view(words[1]) == "send";
  test::RestlessWorkload workload(habits, std::stoull(words[5]));
  if (is_source) workload.fill();
  if (limits.contains("threads")) become_a_user_alone();
  workload.start_thread();
  const cli::Outcome outcome = is_source ? depart(workload, words[3], options, limits)
                                         : arrive(workload, words[3], options, limits);
  dprintf(STDOUT_FILENO, "%s\n", cli::json_text(outcome).c_str());
  // The workload may be waiting for pages that will never come, and cannot be ended.
  _exit(outcome.report.error ? 1 : 0);
}
