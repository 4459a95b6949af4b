// restore_guest FILE ADDRESS: a lazy restore by the library, with a short time-out.

#include <fcntl.h>

#include <iostream>

#include "verbena/qemu.hpp"

int main(int count, char** words) {
  if (count != 3) return 2;
  verbena::SendOptions options;
  options.mode = verbena::Mode::kPostcopy;
  options.timeout = std::chrono::seconds(3);
  options.on_log = [](const std::string& line) { std::cerr << line + '\n'; };
  const verbena::Report report =
      verbena::send_to_qemu(open(words[1], O_RDONLY | O_CLOEXEC), words[2], options);
  if (report.error) std::cerr << "verbena: " + report.error->message + '\n';
  return report.error ? 1 : 0;
}
