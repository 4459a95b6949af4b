// The only file that sees CLI11, which is slow to compile.

#include <algorithm>

#include <CLI/CLI.hpp>
#include <fmt/format.h>

#include "base/socket_address.hpp"
#include "cli/commands.hpp"
#include "cli/console.hpp"
#include "cli/process.hpp"
#include "cli/units.hpp"

namespace verbena::cli {
namespace {

template <class T>
using Choices = std::vector<std::pair<std::string, T>>;

// An option whose text `parse` turns into a Result that `target` can hold.
template <class T, class Parser>
CLI::Option* add_value(CLI::App& app, const std::string& name, T& target, Parser parse,
                       const std::string& type, const std::string& help) {
  const auto store = [name, parse, &target](const std::string& text) {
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
  const auto parse = [choices, names](const std::string& text) -> Result<T> {
    for (const auto& [word, value] : choices) {
      if (word == text) return value;
    }
    return fail(ErrorCode::kInvalidArgument, fmt::format("'{}' is not one of {}", text, names));
  };
  add_value(app, name, target, parse, names, help);
}

Result<std::string> parse_ip(const std::string& text) {
  const bool bracketed = text.starts_with('[') && text.ends_with(']');
  const auto address = SocketAddress::parse(bracketed ? text.substr(1, text.size() - 2) : text);
  if (address) return address->ip_text();
  return fail(ErrorCode::kInvalidArgument, fmt::format("'{}' is no IPv4 or IPv6 address", text));
}

void add_link(CLI::App& app, std::string& link) {
  add_choice(app, "--link", link, {{"auto", "auto"}, {"tcp", "tcp"}},
             "tcp forbids the device's same-host path");
}

void describe(CLI::App& app, RunCommand& command) {
  app.description("Run any RDMA program on Verbena's device");
  app.footer("Example: verbena run -- rping -s -a 127.0.0.1");
  add_link(app, command.link);
  add_value(app, "--address", command.address, parse_ip, "IP",
            "This host's address, for queue pairs that other hosts connect by hand");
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
  app.option_defaults()->take_last();
  app.require_subcommand(0, 1);
  app.get_formatter()->column_width(34);

  Command chosen = kExitUsage;
  RunCommand run;
  add_command(app, "run", run, chosen);

  std::vector<std::string> words(argv, argv + argc);
  if (words.size() > 1 && words[1] == "run") {
    const std::size_t start = start_of_program(*app.get_subcommand("run"), words);
    run.words.assign(words.begin() + static_cast<std::ptrdiff_t>(start), words.end());
    words.resize(start);
    if (!run.words.empty()) words.emplace_back("COMMAND");
  }

  try {
    app.parse(static_cast<int>(words.size()), argument_vector(words).data());
    if (app.get_subcommands().empty()) console::write_all(STDERR_FILENO, app.help());
  } catch (const CLI::Success& request) {
    app.exit(request);
    return kExitDone;
  } catch (const CLI::ParseError& mistake) {
    const std::vector<CLI::App*> given = app.get_subcommands();
    console::error(fmt::format("{}; see verbena {}--help", mistake.what(),
                               given.empty() ? "" : given.front()->get_name() + " "));
  }
  return chosen;
}

}  // namespace verbena::cli
