#pragma once

// A simulated clock, and a wire that carries encoded packets between two ends.

#include <functional>
#include <map>
#include <random>
#include <vector>

#include "device/roce/protocol/congestion.hpp"
#include "device/roce/protocol/wire.hpp"

namespace verbena::device::roce::test {

using namespace std::chrono_literals;
using Data = std::vector<std::byte>;

struct Weather {
  double loss = 0;
  double duplication = 0;
  double reordering = 0;
};

inline Data encoded(Packet packet, Bytes payload = {}) {
  packet.payload_size = static_cast<std::uint32_t>(payload.size());
  Data bytes(kMaxOverhead + payload.size() + 12);
  const Encoded made = encode(packet, bytes);
  std::ranges::copy(payload, made.payload.begin());
  bytes.resize(made.whole.size());
  return bytes;
}

inline Data encoded(const Mad& mad) {
  Data payload(kMadSize);
  encode(mad, payload);
  return encoded(management_packet(), payload);
}

class LossyWire {
 public:
  using Deliver = std::function<void(const Packet&)>;
  static constexpr Duration kDelay = 50us;

  explicit LossyWire(unsigned seed = 1) : random(seed) {}

  void send(const Data& bytes, const Deliver& deliver) {
    Packet packet;
    if (const Drop drop = decode(bytes, packet)) throw std::logic_error(drop);
    const bool is_lost = loses && loses(packet);
    packet.payload = nullptr;
    log.emplace_back(now, packet);
    for (int copies = happens(weather.duplication) ? 2 : 1; copies != 0 && !is_lost; --copies) {
      if (happens(weather.loss)) continue;
      const Duration extra =
          happens(weather.reordering) ? static_cast<long>(random() % 2000) * 1us : 0us;
      in_flight_.emplace(now + kDelay + extra, std::pair(bytes, deliver));
    }
  }

  // Goes on to the next arrivals, or to the alarm if that is sooner. False if there is neither.
  bool step(Time alarm) {
    const Time next = std::min(alarm, in_flight_.empty() ? Time::max() : in_flight_.begin()->first);
    if (next == Time::max()) return false;
    now = std::max(now, next);
    while (!in_flight_.empty() && in_flight_.begin()->first <= now) {
      const auto [bytes, deliver] = in_flight_.extract(in_flight_.begin()).mapped();
      Packet packet;
      decode(bytes, packet);
      deliver(packet);
    }
    return true;
  }

  bool happens(double chance) { return static_cast<double>(random() % 10'000) < chance * 10'000; }

  Time now = Time() + 1h;
  std::mt19937 random;
  Weather weather;
  std::function<bool(const Packet&)> loses;
  std::vector<std::pair<Time, Packet>> log;  // Of all that was sent.

 private:
  std::multimap<Time, std::pair<Data, Deliver>> in_flight_;
};

}  // namespace verbena::device::roce::test
