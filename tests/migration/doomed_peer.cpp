// doomed_peer HOOK SIGNAL ADDRESS: one end of a 4 MiB migration, which sends itself SIGNAL in HOOK.
// As a receiver it first prints its address.

#include <unistd.h>

#include <csignal>
#include <iostream>

#include "rdma/test_device.hpp"
#include "verbena/verbena.hpp"

int main(int count, char** words) {
  using namespace verbena;
  if (count != 4) return 2;
  const std::string_view fatal = words[1];
  const auto reach = [&](std::string_view hook) {
    if (hook == fatal) kill(getpid(), std::stoi(words[2]));
  };
  std::vector<std::byte> memory(4 << 20, std::byte{1});
  SendOptions options{test::usual_options()};

  if (fatal == "sending" || fatal == "save_state") {
    options.on_progress = [&](const Progress&) { reach("sending"); };
    options.max_bandwidth = fatal == "sending" ? 1 << 20 : 0;
    const Source source{.regions = {{"ram", memory}},
                        .save_state = [&] { return reach("save_state"), std::vector<std::byte>(); },
                        .tracking = Tracking::kNone};
    return send(source, words[3], options).error ? 1 : 0;
  }

  options.on_progress = [&](const Progress&) { reach("progress"); };
  Result<Receiver> receiver = Receiver::listen(words[3], static_cast<Options&>(options));
  if (!receiver) return 1;
  std::cout << receiver->address() << std::flush;
  const Destination destination{
      .place = [&](auto) { return reach("place"), std::vector<DestinationRegion>{{memory}}; },
      .load_state = [&](auto) { return reach("load_state"), Result<>(); },
      .resume = [&] { reach("resume"); }};
  return receiver->receive(destination).error ? 1 : 0;
}
