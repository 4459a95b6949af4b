#pragma once

// One sender of `verbena receive`: a file, a pipe or a QEMU.

#include "cli/output/output_file.hpp"
#include "cli/output/results.hpp"
#include "cli/settings.hpp"
#include "migration/protocol/introduction.hpp"
#include "session/acceptor.hpp"
#include "tunnel/messages.hpp"

namespace verbena::cli {

// Lets in a file and a pipe alike.
struct FileIntroduction {
  bool takes_only_streams = false;
  migration::Introduction file;
  std::optional<tunnel::Introduction> pipe;

  Expected<bool> operator()(std::span<const std::byte> message);
};

// What the sender calls its data. It is the peer's text.
std::string name_given_by(const session::Sender& sender);

struct Transfer {
  session::Acceptor& acceptor;
  const rdma::Waiter& waiter;
  std::uint64_t max_size;
  OutputFile* output;  // It has been opened. Null for standard output.
  std::function<void()> turn_others_away;
};

// `sender` was awaited with a FileIntroduction. Nothing if it left without beginning.
std::optional<Outcome> receive_file(const Transfer& transfer, session::Sender sender);

}  // namespace verbena::cli
