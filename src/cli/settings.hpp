#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <variant>
#include <vector>

#include "verbena/destination.hpp"

namespace verbena::cli {

enum ExitStatus : int {
  kExitDone = 0,
  kExitFailed = 1,
  kExitUsage = 2,
  kExitInDoubt = 3,
  // `run` answers as a shell does.
  kExitCannotExecute = 126,
  kExitNotFound = 127,
};

enum class ProgressStyle { kAuto, kJson, kNone };

// What the commands that migrate have in common.
struct MigrationSettings {
  SendOptions options{{.mode = Mode::kAuto}};
  std::string link;  // "auto", "tcp" or "roce"; empty leaves it to the environment.
  std::optional<std::string> key_file;
  ProgressStyle progress = ProgressStyle::kAuto;
  std::string report_file;
  bool json = false;
};

// Harm that the demo's destination does to one page on arrival, to show that the check can fail.
enum class Spoil { kNothing, kStale, kDamaged };

struct DemoCommand : MigrationSettings {
  std::uint64_t size = std::uint64_t{1} << 30;
  std::uint64_t mapping = 0;  // If more than `size`, the rest is never touched.
  std::uint64_t dirty_set = std::uint64_t{64} << 20;
  std::uint64_t dirty_rate = std::uint64_t{100} << 20;
  Tracking tracking = Tracking::kAuto;
  Spoil spoil = Spoil::kNothing;
  bool throttle = false;
  bool wait = false;
  bool is_destination = false;     // The demo starts itself again with this set.
  std::vector<std::string> words;  // The command line to start it with.
};

struct SendCommand : MigrationSettings {
  std::string file;
  std::string address;
  bool qemu = false;
  std::chrono::microseconds connect_wait{};
};

struct ReceiveCommand : MigrationSettings {
  std::string address;
  std::string output;  // One of these two is empty.
  std::string output_dir;
  std::uint64_t max_size = Destination().max_size;
};

struct TunnelCommand : MigrationSettings {
  std::string from;
  std::string to;
  std::uint16_t socket_mode = 0600;
};

struct RunCommand {
  std::string link;
  std::string address;
  std::optional<std::chrono::microseconds> rnr_grace;
  std::vector<std::string> faults;
  std::optional<std::uint64_t> seed;
  bool check = false;
  bool require_use = false;
  std::string trace;
  std::string pcap;
  std::vector<std::string> words;
};

struct KeygenCommand {
  std::string file;
};

struct InspectCommand {
  std::string file;
  bool json = false;
};

struct DoctorCommand {
  bool json = false;
};

// An ExitStatus stands for a command line that has been answered already: help, or a mistake.
using Command = std::variant<ExitStatus, DemoCommand, SendCommand, ReceiveCommand, TunnelCommand,
                             InspectCommand, RunCommand, DoctorCommand, KeygenCommand>;

Command parse_command_line(int argc, char** argv);

ExitStatus execute(const DemoCommand& command);
ExitStatus execute(const SendCommand& command);
ExitStatus execute(const ReceiveCommand& command);
ExitStatus execute(const TunnelCommand& command);
ExitStatus execute(const InspectCommand& command);
ExitStatus execute(const RunCommand& command);
ExitStatus execute(const DoctorCommand& command);
ExitStatus execute(const KeygenCommand& command);
inline ExitStatus execute(ExitStatus answered) { return answered; }

}  // namespace verbena::cli
