// The only file that sees CLI11, which is slow to compile.

#include <sys/stat.h>

#include <algorithm>
#include <charconv>
#include <filesystem>
#include <iostream>

#include <CLI/CLI.hpp>
#include <fmt/format.h>

#include "base/socket_address.hpp"
#include "base/units.hpp"
#include "cli/demo/destination_process.hpp"
#include "cli/output/console.hpp"
#include "cli/process.hpp"
#include "cli/settings.hpp"
#include "device/debug/fault_spec.hpp"

namespace verbena::cli {
namespace {

template <class T>
using Choices = std::vector<std::pair<std::string, T>>;

// An option whose text `parse` turns into a value that `target` can hold.
template <class T, class Parser>
CLI::Option* add_value(CLI::App& app, const std::string& name, T& target, const Parser& parse,
                       const std::string& type, const std::string& help) {
  const auto store = [name, parse = std::decay_t<Parser>(parse), &target](const std::string& text) {
    const auto value = parse(text);
    if (!value) throw CLI::ValidationError(name, value.error().message);
    target = *value;
  };
  return app.add_option_function<std::string>(name, store, help)->type_name(type);
}

template <class T>
void add_choice(CLI::App& app, const std::string& name, T& target, const Choices<T>& choices,
                const std::string& help) {
  std::string names;
  for (const auto& choice : choices) names += (names.empty() ? "" : "|") + choice.first;
  const auto parse = [choices, names](const std::string& text) -> Parsed<T> {
    for (const auto& [word, value] : choices) {
      if (word == text) return value;
    }
    return mistake(fmt::format("'{}' is not one of {}", text, names));
  };
  add_value(app, name, target, parse, names, help);
}

Parsed<std::string> parse_ip(const std::string& text) {
  const bool bracketed = text.starts_with('[') && text.ends_with(']');
  const auto address = SocketAddress::parse(bracketed ? text.substr(1, text.size() - 2) : text);
  if (address) return address->ip_text();
  return mistake(fmt::format("'{}' is no IPv4 or IPv6 address", text));
}

Parsed<std::chrono::milliseconds> parse_timeout(const std::string& text) {
  const Parsed<std::chrono::microseconds> time = parse_time(text);
  if (!time) return tl::unexpected(time.error());
  if (time->count() == 0) return mistake("must be more than 0");
  return std::chrono::ceil<std::chrono::milliseconds>(*time);
}

Parsed<std::chrono::microseconds> parse_grace(const std::string& text) {
  Parsed<std::chrono::microseconds> time = parse_time(text);
  if (time && *time > std::chrono::minutes(1)) {
    return mistake("must be at most 60s");
  }
  return time;
}

Parsed<std::uint16_t> parse_permissions(const std::string& text) {
  std::uint16_t mode = 0;
  const char* const end = text.data() + text.size();
  const auto [stop, error] = std::from_chars(text.data(), end, mode, 8);
  if (error == std::errc() && stop == end && mode <= ACCESSPERMS) return mode;
  return mistake(fmt::format("'{}' is not a mode in octal, such as 660", text));
}

void add_link(CLI::App& app, std::string& link) {
  add_choice(app, "--link", link, {{"auto", "auto"}, {"tcp", "tcp"}, {"roce", "roce"}},
             "tcp forbids the device's same-host path; roce speaks RoCE v2");
}

void add_json(CLI::App& app, bool& json) {
  app.add_flag("--json", json, "Print the result as one JSON object");
}

// What a tunnel has in common with a migration.
void add_session_options(CLI::App& app, MigrationSettings& settings) {
  SendOptions& options = settings.options;
  add_choice(app, "--device", options.device,
             {{"auto", Device::kAuto}, {"system", Device::kSystem}, {"soft", Device::kSoft}},
             "The system's RDMA stack or Verbena's; auto goes by the address");
  add_link(app, settings.link);
  app.get_option("--link")->each([&options](const std::string& link) {
    options.link = link == "roce" ? Link::kRoce : Link::kAuto;
  });
  add_value(app, "--timeout", options.timeout, parse_timeout, "TIME",
            "Give up after this long without progress or convergence (30s)");
  CLI::Option* key_file =
      app.add_option_function<std::string>(
             "--key-file", [&settings](const std::string& path) { settings.key_file = path; },
             "Authenticate and encrypt with this key")
          ->type_name("FILE");
  app.add_flag_callback(
         "--no-encryption", [&options] { options.encrypt_pages = false; },
         "With a key, let pages travel plain; both ends must say so")
      ->needs(key_file);
  app.add_flag("--insecure", options.insecure, "Go beyond loopback without a key");
  app.add_flag("--compress", options.compress,
               "Compress what shrinks, unless the link is faster; either end can ask");
  add_json(app, settings.json);
  add_choice(app, "--progress", settings.progress,
             {{"auto", ProgressStyle::kAuto},
              {"json", ProgressStyle::kJson},
              {"none", ProgressStyle::kNone}},
             "A bar on a terminal, or JSON lines, on standard error");
  app.add_option("--report", settings.report_file, "Write the migration's story as an HTML page")
      ->type_name("FILE");
}

void add_migration_options(CLI::App& app, MigrationSettings& settings) {
  add_choice(app, "--mode", settings.options.mode,
             {{"auto", Mode::kAuto}, {"precopy", Mode::kPrecopy}, {"postcopy", Mode::kPostcopy}},
             "auto is precopy while it gains, and then postcopy");
  app.add_flag("--pin-all", settings.options.pin_all, "Register all memory at the start");
  add_session_options(app, settings);
  app.get_option("--insecure")->excludes("--key-file");
}

// The page replaces what is at its path, when all else is done.
void check_report_is_apart(const MigrationSettings& settings, const std::string& data) {
  std::error_code ignored;
  const auto place_of = [&](const std::string& path) {
    return std::filesystem::weakly_canonical(std::filesystem::absolute(path, ignored), ignored);
  };
  for (const std::string& other : {data, settings.key_file.value_or("")}) {
    if (settings.report_file.empty() || other.empty()) continue;
    if (place_of(other) != place_of(settings.report_file)) continue;
    throw CLI::ValidationError("--report", "would replace " + other + "; give it another name");
  }
}

void load_key(MigrationSettings& settings) {
  if (!settings.key_file) return;
  const std::string& path = *settings.key_file;
  const Result<Key> key = Key::load(path);
  if (!key) throw CLI::ValidationError("--key-file", key.error().message);
  settings.options.key = *key;
  struct stat file{};
  if (stat(path.c_str(), &file) == 0 && S_ISREG(file.st_mode) && (file.st_mode & S_IROTH) != 0) {
    console::note(fmt::format("every user can read the key in {}; mend that with chmod 600", path));
  }
}

void add_sending_options(CLI::App& app, MigrationSettings& settings) {
  add_value(app, "--max-downtime", settings.options.max_downtime, parse_time, "TIME",
            "Pause once the rest can move in this time (30ms)");
  add_value(app, "--max-bandwidth", settings.options.max_bandwidth, parse_rate, "RATE",
            "Bytes a second, or bits as in 10Gbit; faults are exempt (no limit)");
  app.add_flag("--verify", settings.options.verify,
               "In the pause, compare all with what was sent, and send again what differs");
  add_migration_options(app, settings);
}

void add_address(CLI::App& app, std::string& address, const std::string& help) {
  app.add_option("ADDRESS", address, help)->type_name("")->required();
}

void describe(CLI::App& app, DemoCommand& command) {
  app.description("Move a running, self-checking workload to another process");
  app.footer("Example: verbena demo --size 2G --dirty-rate 500M --max-downtime 10ms");
  add_value(app, "--size", command.size, parse_size, "SIZE", "The workload's memory (1G)");
  add_value(app, "--mapping", command.mapping, parse_size, "SIZE",
            "Map this much, of which it touches only --size");
  const CLI::Option* dirty_set = add_value(app, "--dirty-set", command.dirty_set, parse_size,
                                           "SIZE", "The part that it rewrites; 0 is idle (64M)");
  add_value(app, "--dirty-rate", command.dirty_rate, parse_rate, "RATE",
            "How fast it rewrites (100M)");
  add_choice(app, "--tracker", command.tracking,
             {{"auto", Tracking::kAuto},
              {"async", Tracking::kAsynchronous},
              {"sync", Tracking::kSynchronous},
              {"bitmap", Tracking::kBitmap}},
             "How written pages are found");
  add_choice(app, "--spoil", command.spoil,
             {{"stale", Spoil::kStale}, {"damaged", Spoil::kDamaged}},
             "Spoil one page on arrival, to see the check fail");
  app.add_flag("--throttle", command.throttle, "Slow the workload until precopy converges");
  app.add_flag("--wait", command.wait, "Start the workload, then wait for Enter");
  app.add_flag(demo::kDestinationOption, command.is_destination)->group("");
  add_sending_options(app, command);

  app.parse_complete_callback([&command, dirty_set] {
    if (command.size == 0) throw CLI::ValidationError("--size", "must be more than 0");
    if (dirty_set->count() > 0 && command.dirty_set > command.size) {
      throw CLI::ValidationError("--dirty-set", "cannot be larger than --size");
    }
    if (command.spoil == Spoil::kStale && (command.dirty_set == 0 || command.dirty_rate == 0)) {
      throw CLI::ValidationError("--spoil", "an idle workload has no page that could be stale");
    }
    if (command.mapping != 0 && command.mapping < command.size) {
      throw CLI::ValidationError("--mapping", "cannot be smaller than --size");
    }
    check_report_is_apart(command, "");
    // The destination is handed the key instead: the file may have been a pipe.
    if (!command.is_destination) load_key(command);
  });
}

void describe(CLI::App& app, SendCommand& command) {
  app.description("Send a file or a pipe, or start a saved guest in a waiting QEMU");
  app.footer(
      "Examples: verbena send guest.mem rdma:host-b:4444 --key-file migration.key\n"
      "          verbena send --qemu --mode postcopy guest.state rdma:host-b:4444 --insecure");
  app.add_option("FILE", command.file, "The file to send, or - for standard input")
      ->type_name("")
      ->required();
  add_address(app, command.address, "rdma:HOST:PORT, where the receiver listens");
  app.add_flag("--qemu", command.qemu,
               "FILE is a saved guest, and ADDRESS a QEMU's, which may be unix:PATH");
  add_value(app, "--connect-wait", command.connect_wait, parse_time, "TIME",
            "Keep trying for this long until a receiver listens (0s)");
  add_sending_options(app, command);
  app.parse_complete_callback([&command] {
    if (!command.qemu && command.address.starts_with("unix:") &&
        command.address.find_first_not_of("0123456789", 5) != std::string::npos) {
      throw CLI::ValidationError("ADDRESS", "only --qemu sends to a unix socket");
    }
    if (command.qemu && command.options.compress) {
      throw CLI::ValidationError("--compress", "QEMU's protocol has none; send through a tunnel");
    }
    check_report_is_apart(command, command.file);
    load_key(command);
  });
}

void describe(CLI::App& app, ReceiveCommand& command) {
  app.description("Wait for one `verbena send` or one migrating QEMU, and store what it sends");
  app.footer(
      "Example: verbena receive rdma:0.0.0.0:4444 --output guest.mem --key-file migration.key");
  add_address(app, command.address, "rdma:HOST:PORT to listen on; port 0 takes a free one");
  CLI::Option* output =
      app.add_option("-o,--output", command.output,
                     "Appears whole and synced, or not at all; - is standard output")
          ->type_name("FILE");
  CLI::Option* folder = app.add_option("--output-dir", command.output_dir,
                                       "Keep serving, with a new file for each sender")
                            ->type_name("DIR")
                            ->excludes(output);
  add_value(app, "--max-size", command.max_size, parse_size, "SIZE",
            "Refuse a file or a guest that is larger (16T)");
  add_migration_options(app, command);
  folder->excludes("--report");
  app.parse_complete_callback([&command, output] {
    if (output->empty() && command.output_dir.empty())
      throw CLI::RequiredError("--output or --output-dir");
    if (command.output == "-" && command.json) {
      throw CLI::ValidationError("--json", "would mix with the data; use --progress json");
    }
    check_report_is_apart(command, command.output);
    load_key(command);
  });
}

void describe(CLI::App& app, TunnelCommand& command) {
  app.description("Carry a socket's connections over RDMA, encrypted and across broken links");
  app.footer(
      "Examples: verbena tunnel rdma:0.0.0.0:4444 unix:incoming.sock --key-file key   (on host-b)\n"
      "          verbena tunnel unix:outgoing.sock rdma:host-b:4444 --key-file key    (on host-a)");
  app.add_option("FROM", command.from,
                 "Where to listen: rdma:HOST:PORT, unix:PATH or tcp:HOST:PORT")
      ->type_name("")
      ->required();
  app.add_option("TO", command.to, "Where to connect; exactly one of the two is rdma:")
      ->type_name("")
      ->required();
  add_value(app, "--max-bandwidth", command.options.max_bandwidth, parse_rate, "RATE",
            "For all connections together, in bytes a second or as in 10Gbit (no limit)");
  add_value(app, "--socket-mode", command.socket_mode, parse_permissions, "MODE",
            "The permissions of a unix socket to listen on (600)");
  add_session_options(app, command);
  app.get_option("--timeout")->description("Close a connection after an outage this long (30s)");
  app.get_option("--json")->description("Print a JSON object for each connection that ends");
  app.get_option("--report")->description("Write an HTML page whenever the last connection ends");
  app.get_option("--insecure")->description("Go beyond loopback without a key, or with tcp:");
  app.parse_complete_callback([&command, &app] {
    if (app.count("--socket-mode") != 0 && !command.from.starts_with("unix:")) {
      throw CLI::ValidationError("--socket-mode", "is only for an end whose FROM is unix:PATH");
    }
    check_report_is_apart(command, "");
    load_key(command);
  });
}

void describe(CLI::App& app, InspectCommand& command) {
  app.description("Show what a saved guest is, and what QEMU must be started with");
  app.footer("Example: verbena inspect guest.state.zst");
  app.add_option("FILE", command.file, "Any file that `send --qemu` takes, or - for standard input")
      ->type_name("")
      ->required();
  add_json(app, command.json);
}

void describe(CLI::App& app, KeygenCommand& command) {
  app.description("Write a new key, for --key-file at both ends");
  app.footer("Example: verbena keygen migration.key");
  app.add_option("FILE", command.file, "It must not exist; only you can read it")
      ->type_name("")
      ->required();
}

void describe(CLI::App& app, DoctorCommand& command) {
  app.description("Show what this machine allows, and how to mend the rest");
  app.footer("Example: verbena doctor --json");
  add_json(app, command.json);
}

void describe(CLI::App& app, RunCommand& command) {
  app.description("Run any RDMA program on Verbena's device");
  app.footer("Example: verbena run -- rping -s -a 127.0.0.1");
  add_link(app, command.link);
  add_value(app, "--address", command.address, parse_ip, "IP",
            "This host's address, for queue pairs that other hosts connect by hand");
  add_value(app, "--rnr-grace", command.rnr_grace, parse_grace, "TIME",
            "Hold a SEND that finds no receive for this long (0)");
  const auto take_faults = [&command](const std::vector<std::string>& specs) {
    std::string all;
    for (const std::string& spec : specs) all += spec + ";";
    const auto faults = device::faults::parse_faults(all);
    if (!faults) throw CLI::ValidationError("--fault", faults.error().message);
    for (const auto& fault : *faults) command.faults.push_back(fault.text);
  };
  app.add_option_function<std::vector<std::string>>(
         "--fault", take_faults, "Such as cut,nth=10 or delay=5ms,on=send; see docs/faults.md")
      ->type_name("SPEC")
      ->allow_extra_args(false)
      ->take_all();
  add_value(app, "--seed", command.seed, device::faults::parse_seed, "N",
            "Repeat the faults' random choices of an earlier run");
  app.add_flag("--check", command.check, "Say why each request, call and connection fails");
  app.add_flag("--require-use", command.require_use, "Fail if no process opens the device");
  app.add_option("--trace", command.trace, "Write a timeline that Perfetto opens")
      ->type_name("FILE");
  app.add_option("--pcap", command.pcap, "With --link roce, write the packets for Wireshark")
      ->type_name("FILE");
  const auto ignore = [](const std::string&) {};
  app.add_option_function<std::string>("COMMAND", ignore, "The program and its arguments, after --")
      ->required();
}

// Where COMMAND starts in `verbena run ...`. CLI11 must not see its words: it would split "[a,b]".
std::size_t start_of_program(const CLI::App& run, const std::vector<std::string>& words) {
  std::size_t next = 2;
  while (next < words.size() && words[next].starts_with('-')) {
    if (words[next] == "--") return next + 1;
    const CLI::Option* option = run.get_option_no_throw(words[next]);
    next += option != nullptr && option->get_items_expected_min() > 0 ? 2 : 1;
  }
  return std::min(next, words.size());
}

// Makes `name` a subcommand that, when given, leaves its settings in `chosen`.
template <class Settings>
void add_command(CLI::App& app, const std::string& name, Settings& settings, Command& chosen) {
  CLI::App& command = *app.add_subcommand(name);
  describe(command, settings);
  command.final_callback([&] { chosen = settings; });
}

}  // namespace

Command parse_command_line(int argc, char** argv) {
  CLI::App app("Live migration over RDMA, and a software RDMA device.", "verbena");
  app.set_version_flag("--version", "verbena " VERBENA_VERSION);
  app.footer(
      "Examples: verbena demo\n"
      "          verbena run -- rping -s -a 127.0.0.1\n"
      "          verbena send --help");
  app.option_defaults()->take_last();
  app.require_subcommand(0, 1);
  app.get_formatter()->column_width(34);

  Command chosen = kExitUsage;
  std::vector<std::string> words(argv, argv + argc);
  DemoCommand demo{.words = words};
  SendCommand send;
  ReceiveCommand receive;
  TunnelCommand tunnel;
  InspectCommand inspect;
  RunCommand run;
  DoctorCommand doctor;
  KeygenCommand keygen;
  add_command(app, "demo", demo, chosen);
  add_command(app, "send", send, chosen);
  add_command(app, "receive", receive, chosen);
  add_command(app, "tunnel", tunnel, chosen);
  add_command(app, "inspect", inspect, chosen);
  add_command(app, "run", run, chosen);
  add_command(app, "doctor", doctor, chosen);
  add_command(app, "keygen", keygen, chosen);

  if (words.size() > 1 && words[1] == "run") {
    const std::size_t start = start_of_program(*app.get_subcommand("run"), words);
    run.words.assign(words.begin() + static_cast<std::ptrdiff_t>(start), words.end());
    words.resize(start);
    if (!run.words.empty()) words.emplace_back("COMMAND");
  }

  try {
    app.parse(static_cast<int>(words.size()), argument_vector(words).data());
    if (app.get_subcommands().empty()) std::cerr << app.help();
  } catch (const CLI::Success& request) {
    app.exit(request);
    return kExitDone;
  } catch (const CLI::ParseError& wrong) {
    const std::vector<CLI::App*> given = app.get_subcommands();
    console::error(fmt::format("{}; see verbena {}--help", wrong.what(),
                               given.empty() ? "" : given.front()->get_name() + " "));
  }
  return chosen;
}

}  // namespace verbena::cli
