#include "device/stream/qpn_table.hpp"

#include "device/os/errors.hpp"
#include "device/os/settings.hpp"
#include "device/os/sockets.hpp"
#include "device/verbs/device.hpp"

namespace verbena::device {
namespace {

std::uint16_t port_of(std::uint32_t number) { return static_cast<std::uint16_t>(number >> 8); }
std::uint8_t index_of(std::uint32_t number) { return static_cast<std::uint8_t>(number); }

std::string sibling_name(std::uint16_t port) {
  return std::to_string(wire::kVersion) + "/xrc/" + std::to_string(port);
}

// Empty if it is taken, or not this host's.
PrivateFd try_bind(const SocketAddress& address) try {
  return bind_tcp(address);
} catch (const VerbsError& failure) {
  if (failure.error != EADDRINUSE && failure.error != EADDRNOTAVAIL) throw;
  return {};
}

std::shared_ptr<Link> with_hello(std::shared_ptr<Link> link, const wire::Hello& hello) {
  link->send(wire::Kind::kHello, wire::bytes_of(hello));
  return link;
}

}  // namespace

QpnTable::Blocks::iterator QpnTable::open_block() {
  const SocketAddress loopback = SocketAddress::loopback(AF_INET);
  const auto outside = settings::address();
  // The kernel picks a port for one address, which may be taken on the other.
  for (int attempt = 0; attempt < 64; ++attempt) {
    Block block;
    PrivateFd inner = try_bind(loopback);
    if (!inner) block.reservation = bind_tcp(SocketAddress::any(AF_INET));
    const auto port =
        SocketAddress::local_end_of((inner ? inner : block.reservation).get())->port();
    if (outside && !outside->is_loopback()) {
      if (!inner) block.reservation.reset();
      PrivateFd outer = try_bind(outside->with_port(port));
      if (!outer) continue;
      block.listeners.push_back(Listener::on_tcp(std::move(outer), acceptor(port, false)));
    }
    if (inner) block.listeners.push_back(Listener::on_tcp(std::move(inner), acceptor(port, false)));
    if (settings::allows_local_link()) {
      block.listeners.push_back(
          Listener::on_local(local_name(loopback.with_port(port)), acceptor(port, false)));
    }
    return blocks_.emplace(port, std::move(block)).first;
  }
  refuse(EADDRNOTAVAIL, "no TCP port is free on VERBENA_ADDRESS");
}

Listener::Acceptor QpnTable::acceptor(std::uint16_t port, bool is_for_siblings) {
  return [=, this](const std::shared_ptr<Link>& link, wire::Kind kind, Bytes body) {
    const auto hello = wire::take<wire::Hello>(body);
    if (kind != wire::Kind::kHello || !hello || port_of(hello->target.value()) != port)
      return false;
    if ((hello->domain != wire::DomainId{}) != is_for_siblings) return false;
    if (const int error = is_for_siblings ? reserve_shortage() : 0; error != 0) {
      refuse(error, "cannot keep the link from another process of the XRC domain");
    }
    const auto addressee = find_any(hello->target.value());
    return addressee && addressee->accept_link(link, *hello);
  };
}

std::uint32_t QpnTable::add(const std::shared_ptr<Addressee>& addressee, bool is_in_xrc_domain) {
  const std::scoped_lock lock(mutex_);
  auto found = std::ranges::find_if(
      blocks_, [](const auto& entry) { return entry.second.members.size() < kBlockSize; });
  if (found == blocks_.end()) found = open_block();
  auto& [port, block] = *found;
  if (is_in_xrc_domain && !block.sibling_listener) {
    try {
      block.sibling_listener = Listener::on_local(sibling_name(port), acceptor(port, true));
      require(block.sibling_listener != nullptr, EADDRINUSE,
              "cannot listen for the other processes of the XRC domain");
    } catch (...) {
      if (block.members.empty()) blocks_.erase(found);
      throw;
    }
  }
  while (!block.members.try_emplace(block.next_index, addressee).second) ++block.next_index;
  return port * kBlockSize + block.next_index++;
}

void QpnTable::release(std::uint32_t number) {
  Blocks::node_type emptied;  // Outlives the lock.
  const std::scoped_lock lock(mutex_);
  const auto block = blocks_.find(port_of(number));
  block->second.members.erase(index_of(number));
  if (block->second.members.empty()) emptied = blocks_.extract(block);
}

std::shared_ptr<Addressee> QpnTable::find_any(std::uint32_t number) {
  const std::scoped_lock lock(mutex_);
  const auto block = blocks_.find(port_of(number));
  if (number >> 24 != 0 || block == blocks_.end()) return nullptr;
  const auto member = block->second.members.find(index_of(number));
  return member == block->second.members.end() ? nullptr : member->second.lock();
}

std::shared_ptr<Link> QpnTable::dial_number(const wire::Hello& hello) {
  const PendingSetup setup;
  SocketAddress host = to_address(hello.target_gid);
  if (is_on_this_host(host)) host = SocketAddress::loopback(AF_INET);
  return with_hello(dial(host.with_port(port_of(hello.target.value()))), hello);
}

std::shared_ptr<Link> QpnTable::dial_sibling(const wire::Hello& hello) {
  const DescriptorReservation descriptor(1);
  PrivateFd socket = connect_locally(sibling_name(port_of(hello.target.value())));
  if (!socket) return nullptr;
  return with_hello(std::make_shared<Link>(dial_local_stream(std::move(socket))), hello);
}

}  // namespace verbena::device
