#include "device/os/identity.hpp"

#include <unistd.h>

#include <cerrno>
#include <charconv>

#include "base/concat.hpp"
#include "device/os/settings.hpp"
#include "device/os/threads.hpp"

namespace verbena::device {

std::optional<std::uint32_t> process_rank() {
  // A scheduler's number comes last: a launcher that it starts has one too, and passes it on.
  for (const char* variable : {"OMPI_COMM_WORLD_RANK", "PMI_RANK", "PMIX_RANK",
                               "MV2_COMM_WORLD_RANK", "RANK", "SLURM_PROCID"}) {
    const std::string_view text = environment(variable);
    std::uint32_t rank = 0;
    if (std::from_chars(text.begin(), text.end(), rank).ec == std::errc()) return rank;
  }
  return std::nullopt;
}

bool process_is_named(std::string_view name) {
  if (name == program_invocation_short_name) return true;
  // An interpreter's first argument, past its options, is its script.
  const std::string line = start_of_proc_file("/proc/self/cmdline");
  for (std::size_t end = line.find('\0'); end < line.size(); end = line.find('\0', end + 1)) {
    const std::string_view word = line.c_str() + end + 1;
    if (!word.starts_with('-')) return word.substr(word.rfind('/') + 1) == name;
  }
  return false;
}

std::string process_label() {
  const auto rank = process_rank();
  return concat(program_invocation_short_name, "[", getpid(), "]",
                rank ? concat(" rank ", *rank) : "");
}

}  // namespace verbena::device
