#include <fcntl.h>
#include <unistd.h>

#include <exception>

#include "cli/output/console.hpp"
#include "cli/process.hpp"
#include "cli/settings.hpp"

namespace {

// With a standard stream closed, the next file opened would take its number, and our messages.
// What fills its place must not pass for an empty input or an output.
void fill_closed_streams() {
  for (const int stream : {STDIN_FILENO, STDOUT_FILENO, STDERR_FILENO}) {
    if (fcntl(stream, F_GETFD) < 0)
      open("/dev/null", (stream == STDIN_FILENO ? O_WRONLY : O_RDONLY) | O_CLOEXEC);
  }
}

}  // namespace

int main(int argc, char** argv) {
  namespace cli = verbena::cli;
  fill_closed_streams();
  try {
    return std::visit([](const auto& command) { return cli::execute(command); },
                      cli::parse_command_line(argc, argv));
  } catch (const std::exception& error) {
    cli::console::error(cli::shortage_behind(error).message);
    return cli::kExitFailed;
  }
}
