// RoCE's two parsers, and the state machines behind them.

#include "device/roce/protocol/icrc.hpp"
#include "device/roce/simulated_managers.hpp"
#include "device/roce/simulated_pair.hpp"
#include "fuzz/target.hpp"

namespace verbena::fuzz::roce_packets {
namespace {

namespace roce = device::roce;
using roce::test::encoded;

bool parse(View input) {
  roce::Envelope envelope{.destination = device::to_gid(SocketAddress::loopback(AF_INET))};
  std::ignore = check_icrc(envelope, input);
  roce::Packet packet;
  if (decode(input, packet) != nullptr) return false;
  const Bytes clean = encoded(packet, packet.bytes());
  require(decode(clean, packet) == nullptr && encoded(packet, packet.bytes()) == clean,
          "a packet keeps its meaning when it is encoded again");
  roce::Mad mad;
  if (decode(packet, mad) != nullptr) return true;
  const Bytes message = encoded(mad);
  require(decode(message, packet) == nullptr && decode(packet, mad) == nullptr &&
              encoded(mad) == message,
          "so does a management datagram");
  return true;
}

std::vector<Bytes> packets() {
  std::vector<Bytes> seeds;
  seeds.reserve(roce::kOpcodes.size());
  for (const roce::Opcode& opcode : roce::kOpcodes) seeds.push_back(encoded(roce::Packet{opcode}));
  for (int attribute = 0x10; attribute <= 0x18; ++attribute) {
    seeds.push_back(encoded(roce::Mad{static_cast<roce::Attribute>(attribute)}));
  }
  return seeds;
}

// A stranger on the path sends changed copies of the pair's own packets, to either end.
bool disturb_transport(View input) {
  Choices choices(input);
  roce::test::SimulatedPair pair(
      {.service = choices.one_of({roce::Service::kRc, roce::Service::kUc, roce::Service::kXrc}),
       .first_psn = 0xfffffa,
       .rnr_retry_count = 3});
  for (const auto opcode : {IBV_WR_SEND, IBV_WR_RDMA_READ, IBV_WR_ATOMIC_FETCH_AND_ADD,
                            IBV_WR_RDMA_WRITE_WITH_IMM, IBV_WR_RDMA_READ}) {
    if (pair.post(opcode, Bytes(9000)).request.fetches() &&
        pair.terms.service == roce::Service::kUc) {
      pair.posted.pop_back();
    }
  }
  while (choices.any_left()) {
    pair.wire.weather.loss = choices.flag();
    pair.run(choices.below(3) * roce::test::LossyWire::kDelay);
    const roce::Packet model = pair.wire.log[choices.below(pair.wire.log.size())].second;
    const Bytes forged = choices.spoiled(encoded(model, Bytes(model.payload_size)));
    roce::Packet packet;
    if (decode(forged, packet) != nullptr || packet.service != pair.terms.service) continue;
    packet.is_request() ? pair.responder.on_request(packet)
                        : pair.requester.on_response(packet, pair.wire.now);
  }
  pair.wire.weather.loss = 0;
  pair.run();
  require(pair.posted.back().status.has_value(), "every request ends");
  return pair.posted.back().status == IBV_WC_SUCCESS;
}

// The same for the connection manager, while its programs go on.
bool disturb_manager(View input) {
  Choices choices(input);
  roce::test::TwoHosts hosts;
  std::vector<Bytes> seen;
  hosts.wire.loses = [&](const roce::Packet& packet) {
    return seen.push_back(encoded(packet, packet.bytes())), false;
  };
  const auto& first = hosts.client.connect(1);
  for (int step = 0; step < 100 && choices.any_left(); ++step) {
    roce::test::Host& host = choices.flag() ? hosts.client : hosts.server;
    hosts.run(std::chrono::microseconds(choices.one_of({0, 50, 300'000})));
    const unsigned action = choices.below(8);
    if (action == 1) host.connect(choices.below(3), choices.flag() ? IBV_QPT_UD : IBV_QPT_RC);
    if (action == 2 && !host.programs.empty()) host.programs.back().close();
    const Bytes forged = choices.spoiled(seen[choices.below(seen.size())]);
    roce::Packet packet;
    if (roce::Mad mad; decode(forged, packet) == nullptr && decode(packet, mad) == nullptr) {
      host.manager.on_message({device::to_gid(host.address), device::to_gid(host.other->address)},
                              mad, hosts.wire.now);
    }
  }
  hosts.run(std::chrono::minutes(1));
  require(std::min(hosts.client.manager.alarm(), hosts.server.manager.alarm()) == roce::Time::max(),
          "nothing is repeated for ever");
  return first.heard.starts_with("accept");
}

std::vector<Bytes> scripts() { return {bytes_from({0, 0, 1, 0, 0, 0, 2, 3})}; }

const bool is_added = add_target("roce_packets", {parse, packets}) &&
                      add_target("roce_transport", {disturb_transport, scripts}) &&
                      add_target("roce_manager", {disturb_manager, scripts});

}  // namespace
}  // namespace verbena::fuzz::roce_packets
