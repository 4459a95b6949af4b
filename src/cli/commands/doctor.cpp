// `verbena doctor`: what this machine allows, and how to mend the rest.

#include <unistd.h>

#include <algorithm>
#include <csignal>

#include <fmt/format.h>

#include "base/text.hpp"
#include "cli/commands/host_checks.hpp"
#include "cli/output/console.hpp"
#include "cli/output/json.hpp"
#include "cli/settings.hpp"

namespace verbena::cli {
namespace {

std::string verdict_on(const Finding& finding) {
  using console::Colour;
  if (finding.ok) return console::painted("ok     ", Colour::kGreen, STDOUT_FILENO);
  if (finding.essential) return console::painted("FAILED ", Colour::kRed, STDOUT_FILENO);
  return console::painted("limited", Colour::kYellow, STDOUT_FILENO);
}

std::string table_of(const std::vector<Finding>& findings, bool usable) {
  std::string table;
  for (const Finding& finding : findings) {
    table +=
        fmt::format("{}  {:16} {}\n", verdict_on(finding), finding.name, printable(finding.detail));
    if (!finding.ok) table += fmt::format("{:26}remedy: {}\n", "", finding.remedy);
  }
  return table + (usable ? "\nVerbena works here." : "\nVerbena cannot work here yet.");
}

}  // namespace

ExitStatus execute(const DoctorCommand& command) {
  std::signal(SIGXFSZ, SIG_IGN);  // The device's shared memory counts as a file.
  const std::vector<Finding> findings = examine_machine();
  const bool usable = std::ranges::all_of(
      findings, [](const Finding& finding) { return finding.ok || !finding.essential; });
  const bool printed =
      console::result(command.json ? json_text(findings, usable) : table_of(findings, usable));
  return usable && printed ? kExitDone : kExitFailed;
}

}  // namespace verbena::cli
