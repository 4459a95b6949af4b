#include "device/stream/qpn_table.hpp"

#include "device/os/errors.hpp"
#include "device/os/sockets.hpp"
#include "device/stream/remote_queue_pair.hpp"
#include "device/verbs/device.hpp"

namespace verbena::device {
namespace {

std::uint16_t port_of(std::uint32_t number) { return static_cast<std::uint16_t>(number >> 8); }
std::uint8_t index_of(std::uint32_t number) { return static_cast<std::uint8_t>(number); }

std::string sibling_name(std::uint16_t port) { return concat(wire::kLocalPrefix, "xrc/", port); }

// Empty if it is taken, or not this host's.
PrivateFd try_bind(const SocketAddress& address) try {
  return bind_tcp(address);
} catch (const VerbsError& failure) {
  if (failure.error != EADDRINUSE && failure.error != EADDRNOTAVAIL) throw;
  return {};
}

std::shared_ptr<Link> with_hello(std::shared_ptr<Link> link, const wire::Hello& hello) {
  link->open(wire::Kind::kHello, wire::bytes_of(hello));
  return link;
}

bool accept_link(const std::shared_ptr<QueuePair>& queue_pair, const std::shared_ptr<Link>& link,
                 const wire::Hello& hello) {
  const QueuePair::Setup& setup = queue_pair->setup();
  if (hello.domain != wire::DomainId{}) {  // Only this user's processes can give one.
    return hello.domain == to_wire(setup.xrc_domain) && hello.queue_pair_type == IBV_QPT_XRC_RECV &&
           serve_remote_user(queue_pair, link);
  }
  const ibv_qp_type sender = setup.type == IBV_QPT_XRC_RECV ? IBV_QPT_XRC_SEND : setup.type;
  if (setup.type == IBV_QPT_XRC_SEND || hello.queue_pair_type != sender) return false;
  return with_stream(*queue_pair, [&](StreamTransport& to) {
    return queue_pair->state() != IBV_QPS_ERR &&
           to.accept_link(link, {hello.source.value(), hello.source_gid, hello.target_gid});
  });
}

}  // namespace

QpnTable::Blocks::iterator QpnTable::open_block() {
  const SocketAddress loopback = SocketAddress::loopback(AF_INET);
  const auto outside = Device::instance().settings().address;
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
    if (Device::instance().settings().allows_local_link) {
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
    const auto queue_pair = find_queue_pair(hello->target.value());
    return queue_pair ? accept_link(queue_pair, link, *hello) : accept_relay(link, *hello);
  };
}

// Another process's XRC receive queue pair wants to deliver to a receive queue of ours.
bool QpnTable::accept_relay(const std::shared_ptr<Link>& link, const wire::Hello& hello) {
  const auto queue = find_xrc_queue(hello.target.value());
  if (!queue || hello.domain != to_wire(queue->xrc_domain()) ||
      hello.queue_pair_type != IBV_QPT_XRC_SEND) {
    return false;
  }
  const auto proxy = QueuePair::make_proxy(hello.source.value(), queue->xrc_domain());
  with_stream(*proxy, [&link](StreamTransport& to) { to.accept_link(link, {}); });
  const std::scoped_lock lock(mutex_);
  Member* member = find(hello.target.value());
  if (member == nullptr || member->xrc_queue.lock() != queue) return false;  // Destroyed meanwhile.
  std::erase_if(member->proxies, [](const auto& known) { return known.expired(); });
  member->proxies.push_back(proxy);
  return true;
}

std::uint32_t QpnTable::add(const Member& member, bool is_in_xrc_domain) {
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
  while (!block.members.try_emplace(block.next_index, member).second) ++block.next_index;
  return port * kBlockSize + block.next_index++;
}

void QpnTable::release(std::uint32_t number) {
  Blocks::node_type emptied;  // Outlives the lock.
  std::unique_lock lock(mutex_);
  const auto block = blocks_.find(port_of(number));
  const auto member = block->second.members.extract(index_of(number));
  if (block->second.members.empty()) emptied = blocks_.extract(block);
  lock.unlock();
  for (const auto& known : member.mapped().proxies) {
    if (const auto proxy = known.lock()) proxy->shut_down();
  }
}

QpnTable::Member* QpnTable::find(std::uint32_t number) {
  const auto block = blocks_.find(port_of(number));
  if (number >> 24 != 0 || block == blocks_.end()) return nullptr;
  const auto member = block->second.members.find(index_of(number));
  return member == block->second.members.end() ? nullptr : &member->second;
}

std::shared_ptr<QueuePair> QpnTable::find_queue_pair(std::uint32_t number) {
  const std::scoped_lock lock(mutex_);
  const Member* member = find(number);
  return member != nullptr ? member->queue_pair.lock() : nullptr;
}

std::shared_ptr<SharedReceiveQueue> QpnTable::find_xrc_queue(std::uint32_t number) {
  const std::scoped_lock lock(mutex_);
  const Member* member = find(number);
  return member != nullptr ? member->xrc_queue.lock() : nullptr;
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
