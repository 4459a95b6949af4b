// `verbena inspect`: what a saved guest is, and what QEMU must be started with.

#include <algorithm>

#include <fmt/format.h>

#include "base/text.hpp"
#include "base/try.hpp"
#include "cli/commands/interrupt.hpp"
#include "cli/output/console.hpp"
#include "cli/output/json.hpp"
#include "cli/settings.hpp"
#include "cli/unpack/guest_file.hpp"

namespace verbena::cli {
namespace {

constexpr std::string_view kObjectPrefix = "/objects/";

// In the value of one of QEMU's options, a single comma would begin another setting.
std::string option_value(std::string_view text) {
  std::string value;
  for (const char letter : text) value.append(letter == ',' ? 2 : 1, letter);
  return value;
}

std::string option_size(std::uint64_t size) {
  return size % (1 << 20) == 0 ? fmt::format("{}M", size >> 20) : fmt::format("{}K", size >> 10);
}

// Machines call their own RAM pc.ram, mach-virt.ram and the like.
bool is_main_ram(std::string_view name) {
  return name.ends_with(".ram") && name.find('/') == std::string_view::npos;
}

// A memory backend's block has its id for a name. Devices' and firmware's have a dot or a slash.
std::optional<std::string_view> backend_of(std::string_view name, bool is_ram) {
  if (name.starts_with(kObjectPrefix)) return name.substr(kObjectPrefix.size());
  return name.find_first_of(is_ram ? "/" : "./") == std::string_view::npos ? std::optional(name)
                                                                           : std::nullopt;
}

std::vector<std::string> options_for(const GuestSummary& guest, bool is_described) {
  std::vector<std::string> words;
  const auto add = [&](const char* option, const std::string& value) {
    words.insert(words.end(), {option, value});
  };
  if (!guest.machine.empty()) {
    add("-machine", option_value(guest.machine) + (is_described ? "" : ",suppress-vmdesc=on"));
  }
  // A backend's id may have a dot too, but a guest's RAM is its largest block.
  const auto largest = std::ranges::max_element(guest.blocks, {}, &GuestSummary::Block::size);
  std::uint64_t main_size = 0;
  std::uint64_t backends_size = 0;
  for (const GuestSummary::Block& block : guest.blocks) {
    if (is_main_ram(block.name)) {
      main_size = std::max(main_size, block.size);
    } else if (const auto id = backend_of(block.name, &block == &*largest)) {
      add("-object", fmt::format("memory-backend-ram,id={},size={}", option_value(*id),
                                 option_size(block.size)));
      backends_size += block.size;
    }
  }
  if (const std::uint64_t size = main_size != 0 ? main_size : backends_size; size != 0) {
    add("-m", option_size(size));
  }
  const auto cpus = std::ranges::find(guest.devices, "cpu_common", &GuestSummary::Device::name);
  if (cpus != guest.devices.end()) add("-smp", std::to_string(cpus->count));
  return words;
}

Expected<GuestSummary> examine_guest(const std::string& path) {
  const Interrupt interrupt;
  const auto waiter = VERBENA_TRY(rdma::Waiter::create(interrupt.token()));
  GuestFile file = VERBENA_TRY(GuestFile::open(path));
  const qemu::SavedGuest& guest = *VERBENA_TRY(file.load(*waiter));
  const qemu::Outline& outline = guest.outline();
  GuestSummary summary{.format = file.wrappers(),
                       .file_size = file.size(),
                       .machine = outline.machine,
                       .page_size = outline.page_size,
                       .ram_size = outline.total_size(),
                       .device_state_size = guest.devices().size(),
                       .devices = described_devices(qemu::text_of(guest.description()))};
  summary.format.emplace_back(outline.is_mapped ? "mapped-ram" : "stream");
  for (std::size_t block = 0; block < outline.blocks.size(); ++block) {
    const auto& [name, size] = outline.blocks[block];
    summary.blocks.push_back({name, size, size - guest.pages_with_data(block) * outline.page_size});
    summary.zero_size += summary.blocks.back().zero_size;
  }
  summary.qemu_options = options_for(summary, !guest.description().empty());
  return summary;
}

// The words come from the file, and may be pasted into a shell.
std::string shell_word(std::string_view word) {
  const auto is_plain = [](unsigned char letter) {
    return std::isalnum(letter) != 0 ||
           std::string_view("-_.,=/:").find(static_cast<char>(letter)) != std::string_view::npos;
  };
  if (std::ranges::all_of(word, is_plain)) return std::string(word);
  std::string quoted = "'";
  for (const char letter : printable(word)) {
    quoted += letter == '\'' ? std::string("'\\''") : std::string(1, letter);
  }
  return quoted + "'";
}

std::string text_of(const GuestSummary& guest) {
  const auto zeros = [](std::uint64_t part, std::uint64_t whole) {
    return fmt::format("{:.1f}% zeros",
                       100 * static_cast<double>(part) / static_cast<double>(whole));
  };
  std::string text = fmt::format(
      "file     {}: {}\nmachine  {}\nRAM      {} in pages of {} KiB, {}\n",
      size_text(guest.file_size), fmt::join(guest.format, ", "),
      guest.machine.empty() ? "not recorded" : printable(guest.machine), size_text(guest.ram_size),
      guest.page_size >> 10, zeros(guest.zero_size, guest.ram_size));
  for (const auto& [name, size, zero_size] : guest.blocks) {
    text += fmt::format("  {:>10}  {:>12}  {}\n", size_text(size), zeros(zero_size, size),
                        printable(name));
  }
  text += fmt::format("devices  {} of state", size_text(guest.device_state_size));
  const char* separator = ": ";
  for (const auto& [name, count] : guest.devices) {
    text += std::exchange(separator, ", ") + printable(name);
    if (count > 1) text += fmt::format(" ({})", count);
  }
  text += "\noptions ";
  for (const std::string& word : guest.qemu_options) text += " " + shell_word(word);
  return text +
         "\n\nQEMU also needs the -cpu, devices and disks that the guest was saved with.\n"
         "Each -object needs what used it: -machine memory-backend=, a NUMA node or a DIMM.\n"
         "A DIMM's size counts towards the maxmem of -m, and not towards its size.";
}

}  // namespace

ExitStatus execute(const InspectCommand& command) {
  const Expected<GuestSummary> guest = examine_guest(command.file);
  if (!guest) {
    const Failure& error = guest.error();
    console::error(
        fmt::format("cannot inspect {}: {}", command.file == "-" ? "standard input" : command.file,
                    error.code == ErrorCode::kCancelled ? "interrupted" : error.message));
    return error.code == ErrorCode::kInvalidArgument ? kExitUsage : kExitFailed;
  }
  return console::result(command.json ? json_text(*guest) : text_of(*guest)) ? kExitDone
                                                                             : kExitFailed;
}

}  // namespace verbena::cli
