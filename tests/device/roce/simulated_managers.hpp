#pragma once

// Connection managers on a lossy wire, each with a program that notes what it hears.

#include <list>
#include <string>

#include "device/roce/lossy_wire.hpp"
#include "device/roce/protocol/manager.hpp"

namespace verbena::device::roce::test {

inline Data text_bytes(std::string_view text) {
  const Bytes bytes = std::as_bytes(std::span(text));
  return {bytes.begin(), bytes.end()};
}

class Host final : public Manager::Owner {
 public:
  // It closes its exchange when that has ended, as cm::Connection does.
  struct Program final : cm::ExchangeHandler {
    bool on_accept(const cm::ConnParams& its_peer, Bytes data) override {
      peer = its_peer;
      heard += "accept:" + std::string(reinterpret_cast<const char*>(data.data())) + " ";
      is_lookup ? close() : host->manager.confirm(id);
      return true;
    }
    bool on_reject(std::uint16_t reason, Bytes) override {
      return heard += "reject:" + std::to_string(reason) + " ", close(), true;
    }
    bool on_confirm() override { return heard += "up ", true; }
    bool on_disconnect() override { return heard += "notice ", true; }
    void on_ended(int error) override { heard += error == 0 ? "ended " : "failed ", close(); }
    void close() {
      if (std::exchange(is_open, false)) host->manager.close(id, host->wire.now);
    }

    Host* host = nullptr;
    Manager::Id id = 0;
    bool is_lookup = false;
    bool is_open = true;
    cm::ConnParams peer{};
    std::string heard;
  };

  Host(LossyWire& its_wire, const char* ip)
      : wire(its_wire), address(*SocketAddress::parse(ip, 7)) {}

  Program& connect(std::uint32_t queue_pair, std::uint8_t type = IBV_QPT_RC) {
    Program& program = programs.emplace_back();
    program.host = this;
    program.is_lookup = type == IBV_QPT_UD;
    const Data data = text_bytes("hello");
    program.id = manager.connect({0x106,
                                  address,
                                  other->address,
                                  {.queue_pair = queue_pair,
                                   .queue_pair_type = type,
                                   .initiator_depth = 3,
                                   .starting_psn = 77,
                                   .path_mtu = IBV_MTU_1024},
                                  data},
                                 program, wire.now);
    manager.set_deadline(program.id, wire.now + 20s);
    return program;
  }

  void accept(Program& program) {
    manager.accept(program.id, {.queue_pair = ++queue_pairs, .starting_psn = 88}, text_bytes("hi"),
                   wire.now);
    program.is_lookup ? program.close() : manager.set_deadline(program.id, wire.now + 20s);
  }

  void send(const Route& route, const Mad& mad) override {
    sent.push_back(mad.attribute);
    wire.send(encoded(mad), [to = other, route](const Packet& packet) {
      Mad arrived;
      if (decode(packet, arrived) != nullptr) std::abort();
      if (to->is_alive) to->manager.on_message({route.peer, route.own}, arrived, to->wire.now);
    });
  }
  Manager::Id random_id() override { return only_id.value_or(wire.random() | 1); }
  void on_request(Manager::Id id, const Route&, const cm::Request& request) override {
    if (!on_connection) return manager.reject(id, cm::kRejectNoListener, {}, wire.now);
    Program& program = programs.emplace_back();
    program.host = this;
    program.id = id;
    program.peer = request.params;
    program.is_lookup = request.params.queue_pair_type == IBV_QPT_UD;
    manager.open(id, program);
    on_connection(program);
  }

  [[nodiscard]] auto count(Attribute attribute) const {
    return std::ranges::count(sent, attribute);
  }

  LossyWire& wire;
  const SocketAddress address;
  Host* other = nullptr;
  Manager manager{*this};
  std::list<Program> programs;
  std::function<void(Program&)> on_connection;
  std::vector<Attribute> sent;
  std::uint32_t queue_pairs = 100;
  std::optional<Manager::Id> only_id;
  bool is_alive = true;
};

struct TwoHosts {
  explicit TwoHosts(unsigned seed = 1) : wire(seed) {
    client.other = &server;
    server.other = &client;
    server.on_connection = [this](Host::Program& program) { server.accept(program); };
  }

  void run(Duration time) {
    const Time end = wire.now + time;
    const auto alarm_of = [](const Host& host) {
      return host.is_alive ? host.manager.alarm() : Time::max();
    };
    while (wire.now < end) {
      wire.step(std::min({alarm_of(client), alarm_of(server), end}));
      for (Host* host : {&client, &server}) {
        if (host->is_alive) host->manager.on_timer(wire.now);
      }
    }
  }

  LossyWire wire;
  Host client{wire, "192.0.2.1"};
  Host server{wire, "192.0.2.2"};
};

}  // namespace verbena::device::roce::test
